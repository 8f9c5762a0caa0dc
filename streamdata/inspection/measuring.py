"""Measures what one pass over the sources delivers, by reading all of it or a sample."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from streamdata.core.chunks import Documents, Items, Records, Rows
from streamdata.core.counts import Count, Counts, holding_back, kept, summed
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.lane import Lane
from streamdata.core.stage import PerItem, Stage
from streamdata.inspection.parts import is_indivisible, parts_of
from streamdata.runtime.loading.stats import by_source
from streamdata.runtime.run import Run
from streamdata.runtime.runner import Deliveries
from streamdata.sources.source import Source
from streamdata.support.log import Progress
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.shuffle import Shuffle, ShuffleOptions
from streamdata.transforms.rows.pack import BestFit, Pack

_OPEN_UNITS, _OPEN_UNITS_IN_ALL = 4, 64  # of a source in each lane, or more if those are few
_OPEN_UNITS_ALONE, _DOCUMENTS_ALONE = 16, 2048  # of a source that is sampled on its own
_SAMPLE_WINDOW = ShuffleOptions(buffer=1 << 8)


@dataclass
class Measure:
    """Counts are scaled up to the whole pass. Lengths and labels are those of the sample."""

    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # as `loader.stats()` has them, and more
    lane_rows: list[float] = field(default_factory=list)  # of the lanes that were read
    rows: float = 0
    lengths: Counter[tuple[int, int]] = field(default_factory=Counter)  # by source and number of bits
    labels: Counter[tuple[int, int]] = field(default_factory=Counter)
    sampled: Counter[int] = field(default_factory=Counter)  # documents, by source
    estimated: bool = False

    def total(self, what: str) -> int:
        return sum(source[what] for source in self.sources.values())


class _ComparedLane(Lane):
    """It draws as the first lane does, so that two lanes with alike shares give alike samples."""

    def key(self, *purpose: object) -> int:
        return Lane.key(replace(self, index=0), *purpose)


@dataclass(frozen=True, eq=False)
class _WithoutReadAhead(PerItem[Items, Items]):
    """Leaves out of a source's counts what its readers still hold, or a sample would seem to lose less to filters."""

    name = "sampled"

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return later

    def apply(self, chunk: Items, scope: Scope) -> Items:
        scope.count_each(chunk.tags, "given")
        scope.read_ahead = {}
        given = {key.source: amount for key, amount in scope.counts.items()}
        for key, amount in holding_back(scope.totals(), given).items():
            scope.read_ahead |= {Count(key.source, "records"): -amount} if key.what == "held" else {key: amount}
        return chunk


def sampled_lanes(lanes: int, most: int) -> list[int]:
    """One of each group of neighbours, each at another place in its group: lanes at equal distances read alike."""
    count = min(lanes, most)
    return [(2 * group * (count + 1) + 1) * lanes // (2 * count**2) for group in range(count)]


def measure_lanes(
    run: Run, limit: int | None, most_lanes: int, progress: Progress, *, compares_lanes: bool = False
) -> Measure:
    """`limit` is how many documents to look at, in at most `most_lanes` lanes, before estimating the rest."""
    indices = sampled_lanes(run.lanes, run.lanes if limit is None else most_lanes)
    lanes = [replace(run.lane(index), levels_left_over=0) for index in indices]
    lanes = [_ComparedLane(**vars(lane)) for lane in lanes] if compares_lanes else lanes
    units = max(_OPEN_UNITS, _OPEN_UNITS_IN_ALL // len(lanes) // len(run.program.sources))
    return _measure(run, run, run.of_tree(_measured_tree(run)).program.root, lanes, units, limit, progress)


def measure_sources(run: Run, wanted: Collection[int], progress: Progress) -> Measure:
    """A quick estimate of the sources with these numbers. Each is read on its own, so that a small one is exact."""
    parts = [part for part in parts_of(run, _measured_tree(run)) if any(number in wanted for number in part.sources)]
    whole, many = Measure(), max(1, len(parts) // 16)
    for done, part in enumerate(parts):
        alone = run.of_tree(part.tree)
        lane, units = replace(alone.lane(0), breadth=16), max(_OPEN_UNITS, _OPEN_UNITS_ALONE // many)
        limit = max(256, _DOCUMENTS_ALONE // many)
        measure = _measure(run, alone, alone.program.root, [lane], units, limit, lambda *_: None)
        labels = (run.program.sources[number].label for number in part.sources)
        whole.sources.update(zip(labels, measure.sources.values(), strict=True))
        whole.rows += measure.rows
        whole.estimated |= measure.estimated
        progress(done + 1, len(parts))
    return whole


def histogram(by_bits: Counter[int]) -> list[dict[str, int]]:
    bits = range(min(by_bits), max(by_bits) + 1) if by_bits else ()
    return [{"from": (1 << b) >> 1, "to": (1 << b) - 1, "documents": by_bits[b]} for b in bits]


def _measured_tree(run: Run) -> Stage:
    """One pass over every source. What the weights make of those is for the projection to say."""

    def plain(stage: Stage) -> Stage:
        if is_indivisible(stage, run):
            return stage if stage.inputs else _WithoutReadAhead(stage)
        inputs = tuple(map(plain, stage.inputs.values()))
        if stage.mixes:
            return Interleave(tuple(stage.inputs), inputs)
        # Units in seeded order make a fair sample; a window would only read further ahead.
        return inputs[0] if isinstance(stage, Shuffle) else stage.with_inputs(*inputs)

    tree = plain(run.tree.input if isinstance(run.tree, Pack) else run.tree)
    shuffle = next((stage for stage in run.tree.walk() if isinstance(stage, Shuffle)), None)
    if shuffle and isinstance(tree, BestFit):  # whose padding depends on the order
        return tree.with_inputs(replace(shuffle, options=_SAMPLE_WINDOW).with_inputs(tree.input))
    return tree


def _measure(
    run: Run, measured: Run, root: Stage, lanes: list[Lane], open_units: int, limit: int | None, progress: Progress
) -> Measure:
    """`measured` is the run, or a part of it, whose sources `root` reads."""
    scale = measured.lanes / len(lanes)
    measure, sized = Measure(estimated=scale > 1), True
    read: Counts = {}
    delivered: Counts = {}
    for done, lane in enumerate(lanes):
        lane = replace(lane, open_units=open_units if limit is not None and not root.has("take") else 0)
        lane_limit, within = limit and -(-limit // len(lanes)), partial(_within, progress, done, len(lanes))
        with closing(Cursor(root, lane)) as cursor:
            counts, rows, reached = _read_lane(cursor, lane_limit, measure, within)
            read = summed(read.items(), ((key, amount * scale) for key, amount in cursor.totals().items()))
        sized &= reached is None or root.paced
        part = reached if reached and root.paced else 1
        delivered = summed(delivered.items(), ((key, amount * scale / part) for key, amount in counts.items()))
        if run.program.rows and run.program.rows.strategy == "concat":
            rows = sum(amount for key, amount in counts.items() if key.what == "tokens") / run.program.rows.length
        measure.lane_rows.append(rows / part)
    measure.rows = sum(measure.lane_rows) * scale
    measure.sources = by_source(
        measured, _scaled_counts(root, read, delivered, estimated=measure.estimated), measured.lanes
    )
    for source, counted in zip(measured.program.sources, measure.sources.values(), strict=True):
        lengths = Counter({bits: n for (number, bits), n in measure.lengths.items() if number == source.number})
        counted |= {"size_known": sized or source.paced, "lengths": histogram(lengths)}
    return measure


def _within(progress: Progress, done: int, count: int, share: float) -> None:
    progress(done + share, count)


def _read_lane(
    cursor: Cursor[Any], limit: int | None, measure: Measure, progress: Callable[[float], None]
) -> tuple[Counts, float, float | None]:
    """What it delivered, in how many rows, and how far through the pass that was, unless it was all."""
    delivered: Counts = {}
    documents = rows = 0
    reached = 0.0
    while (chunk := cursor.next()) is not None:
        if limit is not None and documents >= limit:
            measure.estimated = True
            return delivered, rows, reached
        items = chunk.pieces if isinstance(chunk, Rows) else chunk
        delivered = summed(delivered.items(), Deliveries.of(chunk).counts().items())
        documents, rows = documents + len(items), rows + len(chunk)
        reached = max(reached, float(items.tags["due"].max()))
        _tally(items, measure)
        progress(min(1, max(reached, documents / limit if limit else 0)))
    return delivered, rows, None


def _tally(items: Records | Documents, measure: Measure) -> None:
    sources = items.tags["source"].tolist()
    measure.sampled.update(sources)
    if isinstance(items, Records):
        texts = zip(sources, (record.get("text") for record in items.records), strict=True)
        measure.lengths.update((source, len(text).bit_length()) for source, text in texts if isinstance(text, str))
        return
    measure.lengths.update(zip(sources, map(int.bit_length, items.lengths.tolist()), strict=True))
    if "decision_label" in items.values:
        decisions, tools = (items.values[name].tolist() for name in ("decision_label", "tool_name_label"))
        measure.labels.update(zip(map(int, decisions), tools, strict=True))


def _scaled_counts(root: Stage, read: Counts, delivered: Counts, *, estimated: bool) -> Counts:
    """What was read, scaled for each source as its deliveries were."""
    counts = {key: float(round(amount)) for key, amount in delivered.items()}
    selections = (stage for stage in root.walk() if stage.selects)
    selected = {leaf.number for stage in selections for leaf in stage.walk() if isinstance(leaf, Source)}
    scales = {}
    for source in {key.source for key in read}:
        due, whole = kept(source, read), counts.get(Count(source, "delivered"), 0)
        if source in selected:  # all that it was chosen from has been read, however little of it comes
            scales[source] = max(1, whole / due) if estimated and due > 0 else 1
        else:  # a shuffle or a weighted mix reads ahead of what it delivers
            due += read.get(Count(source, "held"), 0)
            scales[source] = whole / due if due > 0 else 1
    for key, amount in read.items():
        counts[key] = amount * scales[key.source] if key.what == "passes" else round(amount * scales[key.source])
    return counts
