"""How well a run's first step is mixed, and whether the run sees only the beginnings of some files."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from streamdata.core.chunks import Tags, join_tags
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.inspection.measuring import sampled_lanes
from streamdata.runtime.run import Run
from streamdata.runtime.runner import LaneRunner
from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.sources.formats.lines import UNIT_BYTES
from streamdata.sources.formats.names import COMPRESSED
from streamdata.sources.source import Source
from streamdata.transforms.mixing.shuffle import Shuffle

_FILES_OPENED = 4  # of a source, to tell how large its units are
_MOST_READERS = 512  # sources times lanes: each lane must fill every source's shuffle
_ENOUGH_FILES = 64
_DEEP_ENOUGH = 0.75  # of a file


def step_mixing(run: Run, sources: dict[str, dict[str, Any]], most_lanes: int) -> dict[str, Any]:
    """The files and units that the first step draws on, beside those of as many documents drawn at random."""
    timeline = run.program.timeline
    size = timeline.batch_size(timeline.first_step)
    most_lanes = min(most_lanes, max(2, _MOST_READERS // len(sources)))
    lanes, parts = sampled_lanes(min(run.lanes, size), most_lanes), []
    for lane in lanes:
        with closing(LaneRunner(run.program.root, run.lane(lane))) as runner:
            parts.append(runner.read(len(timeline.rows_of_lane(lane, 0, size)))[1].deliveries.tags)
    tags = join_tags(parts)
    tags = tags[tags["part"] == 0]
    shuffled = np.zeros(2)
    for source, counted in zip(run.program.sources, sources.values(), strict=True):
        if len(drawn := tags[tags["source"] == source.number]):
            shuffled += _drawn_at_random(source.location.catalog, drawn, counted["delivered"])
    return {
        "step": timeline.first_step,
        "lanes": len(lanes),
        "all_lanes": len(lanes) == min(run.lanes, size),
        "documents": len(tags),
        "files": len(set(tags[["source", "file"]].tolist())),
        "units": len(set(tags[["source", "file", "unit"]].tolist())),
        "true_shuffle": {"files": round(shuffled[0]), "units": round(shuffled[1])},
        "shuffled": run.tree.has("shuffle"),
    }


def _drawn_at_random(catalog: Catalog, drawn: Tags, documents: int) -> np.ndarray:
    """How many files, and how many units, so many of the source's documents would be expected to lie in."""
    opened = np.unique(drawn["file"])[:_FILES_OPENED].tolist()
    counts = [np.count_nonzero(catalog.open(file).weights) for file in opened]
    sizes = catalog.sizes.astype(float)
    units = np.maximum(1, np.round(sizes * sum(counts) / sizes[opened].sum())) if max(counts) > 1 else sizes * 0 + 1
    count, documents = len(drawn), max(len(drawn), documents)

    def chance_of_a_draw(share: np.ndarray) -> np.ndarray:
        """Of two bounds on the hypergeometric chance, the closer."""
        return np.asarray(1 - np.minimum((1 - share) ** count, (1 - count / documents) ** (share * documents)))

    shares = sizes / sizes.sum()
    return np.asarray(np.minimum([chance_of_a_draw(shares).sum(), units @ chance_of_a_draw(shares / units)], count))


def beginnings(run: Run, sources: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """The sources of a few files that cannot be entered in the middle, of which the run reads only a part."""
    reports = []
    for source, lane, window in _as_read(run.program.root, run.lane(0), (0, 0)):
        counted, catalog = sources[source.label], source.location.catalog
        passes, files = (counted["passes"] or 0) + counted["passes_before"], len(catalog.sizes)
        if not (counted["passes"] and isinstance(catalog, FileCatalog) and files < max(_ENOUGH_FILES, 2 * run.lanes)):
            continue
        # A shuffle draws from all over each window that the run begins.
        in_window = run.lanes * min(window[0] / max(1, counted["delivered"]), window[1] / _text_bytes(catalog))
        reached = math.ceil(passes / in_window) * in_window if in_window else passes
        depth = reached * files / min(files, run.lanes * max(1, lane.open_units))
        largest = int(catalog.sizes.argmax())
        compressed = bool(COMPRESSED.search(catalog.name(largest)))
        large = compressed or catalog.sizes[largest] > UNIT_BYTES
        if depth < _DEEP_ENOUGH and large and len(catalog.open(largest).weights) == 1:
            facts = {"files": files, "compressed": compressed, "depth": round(depth, 6), "shuffled": any(window)}
            reports.append({"source": source.label, **facts, "enough_files": max(_ENOUGH_FILES, 4 * run.lanes)})
    return reports


def _text_bytes(catalog: FileCatalog) -> float:
    """Roughly: text packs to about a third."""
    return max(1.0, catalog.nbytes * (3 if COMPRESSED.search(catalog.name(0)) else 1))


def _as_read(stage: Stage, lane: Lane, window: tuple[int, int]) -> Iterator[tuple[Source, Lane, tuple[int, int]]]:
    """Each source with its lane and its shuffle's window, but for those of which a selection is made."""
    if isinstance(stage, Source):
        yield stage, lane, window
    elif not stage.selects:
        window = max(window, stage.window(lane)) if isinstance(stage, Shuffle) else window
        for name, inner in stage.inputs.items():
            yield from _as_read(inner, stage.lane_for(name, lane, None), window)
