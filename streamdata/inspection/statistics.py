"""`stats`: measures one pass over the data, or a sample of it, and projects the run from that."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from streamdata.core.chunks import Documents, Records, Rows
from streamdata.core.counts import Count, Counts, kept, summed
from streamdata.core.cursor import Cursor
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.runtime.loading.stats import by_source
from streamdata.runtime.program import variants
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.runtime.runner import Deliveries
from streamdata.support.log import Progress
from streamdata.transforms.mixing.weighted import weighted_mix


@dataclass
class _Measure:
    read: Counts = field(default_factory=dict)
    delivered: Counts = field(default_factory=dict)  # scaled up to the whole pass
    lane_rows: list[float] = field(default_factory=list)
    lengths: Counter[int] = field(default_factory=Counter)  # by their number of bits
    labels: Counter[tuple[int, int]] = field(default_factory=Counter)
    sampled: int = 0
    scale: float = 1
    estimated: bool = False

    def stand_for(self, lanes: int) -> None:
        """Scale what some lanes gave up to all of them."""
        self.scale = lanes / len(self.lane_rows)
        self.estimated |= self.scale > 1
        self.read = {key: amount * self.scale for key, amount in self.read.items()}
        self.delivered = {key: amount * self.scale for key, amount in self.delivered.items()}


def _within(progress: Progress, done: int, count: int, share: float) -> None:
    progress(done + share, count)


def _sampled_lanes(lanes: int, count: int) -> list[int]:
    """One of each group of neighbours, each at another place in its group: lanes at equal distances read alike."""
    return [(2 * group * (count + 1) + 1) * lanes // (2 * count**2) for group in range(count)]


class _ComparedLane(Lane):
    """It draws as the first lane does, so that two lanes with alike shares give alike samples."""

    def key(self, *purpose: object) -> int:
        return Lane.key(replace(self, index=0), *purpose)


def statistics(
    run: Run, limit: int | None, progress: Progress, most_lanes: int = 32, *, compares_lanes: bool = False
) -> dict[str, Any]:
    """`limit` is how many documents to look at, in at most `most_lanes` lanes, before estimating the rest."""
    run.list_files()
    measure, timeline, cycles = _Measure(), run.program.timeline, isinstance(run.length, Steps)
    root = run.of_tree(variants.to_measure(run.tree, without_weights=cycles)).program.root
    count = run.lanes if limit is None else min(run.lanes, most_lanes)
    for done, index in enumerate(_sampled_lanes(run.lanes, count)):
        lane = _ComparedLane(**vars(run.lane(index))) if compares_lanes else run.lane(index)
        _measure_lane(run, root, lane, limit and -(-limit // count), measure, partial(_within, progress, done, count))
    measure.stand_for(run.lanes)
    sources = by_source(run, _scaled_counts(run, measure), run.lanes)
    sizes = np.array([[one["delivered"], one["tokens"]] for one in sources.values()], dtype=float)
    rows = sum(measure.lane_rows) * measure.scale
    length = run.program.rows.length if run.program.rows else None
    padding = 1 - sizes[:, 1].sum() / (math.ceil(rows) * length) if length and rows else None

    # How many passes over what each source delivers make up one epoch, and then the run.
    repeats = _repeats(run.root, sizes, timeline, itertools.count()) if cycles else np.ones(len(sizes))
    unit = 1 if sizes[:, 1].any() else 0
    amounts, row_unit = repeats * sizes[:, unit], int(_concatenates(run))
    epoch_rows = rows * (repeats @ sizes[:, row_unit]) / (sizes[:, row_unit].sum() or 1)
    epochs = timeline.rows / epoch_rows if timeline.rows and epoch_rows else getattr(run.length, "epochs", 1.0)
    for source, amount, times in zip(sources.values(), amounts, repeats, strict=True):
        source["share"] = round(amount / (amounts.sum() or 1), 6)
        source["passes"] = float(f"{source['passes'] * times * epochs:.4g}")

    report: dict[str, Any] = {
        "estimated": measure.estimated,
        "sampled_documents": measure.sampled,
        "sources": sources,
        "lengths": {"unit": "tokens" if unit else "characters", "histogram": _histogram(measure.lengths)},
        "rows_per_epoch": math.ceil(epoch_rows),
        "padding": None if padding is None else round(padding, 6),
    }
    if run.length:
        report["steps_per_epoch"] = round(epoch_rows / timeline.batch_size(timeline.first_step), 2)
        if cycles and any(map(weighted_mix, run.root.walk())):
            for source, times in zip(sources.values(), repeats.tolist(), strict=True):
                source |= {"steps_per_epoch": round(report["steps_per_epoch"] / times, 1)} if times else {}
        if cycles and run.program.mix is None:
            ends = [timeline.step_of(int(n * run.lanes)) for n in measure.lane_rows]
            report["lanes"] = {"count": run.lanes, "first_repeat_step": min(ends), "all_seen_step": max(ends)}
            report["lanes"] |= {
                "fewest_rows": round(min(measure.lane_rows)),
                "most_rows": round(max(measure.lane_rows)),
            }
    return report | ({"labels": _label_statistics(run, measure)} if measure.labels else {})


def _concatenates(run: Run) -> bool:
    return run.program.rows is not None and run.program.rows.strategy == "concat"


def _measure_lane(
    run: Run, root: Stage, lane: Lane, limit: int | None, measure: _Measure, progress: Callable[[float], None]
) -> None:
    scattered = not root.has("take") and limit is not None
    delivered: Counts = {}
    documents = rows = 0
    reached = 0.0
    with closing(Cursor(root, replace(lane, levels_left_over=0, open_units=4 * scattered))) as cursor:
        while (chunk := cursor.next()) is not None:
            if limit is not None and documents >= limit:
                measure.estimated = True
                break
            items = chunk.pieces if isinstance(chunk, Rows) else chunk
            delivered = summed(delivered.items(), Deliveries.of(chunk).counts().items())
            documents, rows = documents + len(items), rows + len(chunk)
            reached = max(reached, float(items.tags["due"].max()))
            _tally(items, measure)
            progress(min(1, max(reached, documents / limit if limit else 0)))
        measure.read = summed(measure.read.items(), cursor.totals().items())
    scale = 1 / reached if chunk is not None and root.paced and reached else 1
    measure.delivered = summed(measure.delivered.items(), ((key, n * scale) for key, n in delivered.items()))
    if _concatenates(run):
        tokens = sum(amount for key, amount in delivered.items() if key.what == "tokens")
        measure.lane_rows.append(tokens * scale / run.timeline.row_length)
    else:
        measure.lane_rows.append(rows * scale)
    measure.sampled += documents


def _tally(items: Records | Documents, measure: _Measure) -> None:
    if isinstance(items, Records):
        lengths = [len(text) for record in items.records if isinstance(text := record.get("text"), str)]
    else:
        lengths = items.lengths.tolist()
        if "decision_label" in items.values:
            decisions, tools = (items.values[name].tolist() for name in ("decision_label", "tool_name_label"))
            measure.labels.update(zip(map(int, decisions), tools, strict=True))
    measure.lengths.update(length.bit_length() for length in lengths)


def _scaled_counts(run: Run, measure: _Measure) -> Counts:
    """What was read, scaled for each source as its deliveries were."""
    counts = {key: float(round(amount)) for key, amount in measure.delivered.items()}
    for source in run.program.sources:
        due = kept(source.number, measure.read)
        scale = max(1, counts.get(Count(source.number, "delivered"), 0) / due) if measure.estimated and due > 0 else 1
        for key, amount in measure.read.items():
            if key.source == source.number:
                counts[key] = amount * scale if key.what == "passes" else round(amount * scale)
    return counts


def _repeats(stage: Stage, sizes: np.ndarray, timeline: Timeline, numbers: Iterator[int]) -> np.ndarray:
    """For each source, how often one epoch of `stage` goes through its documents."""
    if not stage.inputs:
        return np.asarray(np.arange(len(sizes)) == next(numbers), dtype=float)
    inputs = np.array([_repeats(inner, sizes, timeline, numbers) for inner in stage.inputs.values()])
    if (mix := weighted_mix(stage)) is None:
        return np.asarray(inputs.sum(axis=0))
    starts, weights = zip(*mix.options.phases(), strict=True)
    edges = np.clip([*map(timeline.row_of, starts), np.inf], 0, timeline.rows)
    shares = np.diff(edges) @ np.array([np.array(phase) / sum(phase) for phase in weights]) / edges[-1]
    amounts = inputs @ sizes[:, int(mix.options.by == "tokens")]
    # An epoch of a weighted mix is as much data as its inputs hold.
    return np.asarray((shares * amounts.sum() / np.maximum(amounts, 1)) @ inputs)


def _histogram(by_bits: Counter[int]) -> list[dict[str, int]]:
    bits = range(min(by_bits), max(by_bits) + 1) if by_bits else ()
    return [{"from": (1 << b) >> 1, "to": (1 << b) - 1, "documents": by_bits[b]} for b in bits]


def _label_statistics(run: Run, measure: _Measure) -> dict[str, Any]:
    names: list[str] = next(stage.tool_names for stage in run.root.walk() if hasattr(stage, "tool_names"))
    total, calls = measure.labels.total(), sum(n for (decision, _), n in measure.labels.items() if decision)
    return {
        "total_samples": total,
        "tool_call": calls,
        "direct_answer": total - calls,
        "tool_call_ratio": calls / total,
        "num_tools": len(names),
        "tool_names": names,
        "calls_by_tool": {name: measure.labels[1, tool] for tool, name in enumerate(names)},
    }
