"""`stats`: measures one pass over the data, or a sample of it, and projects the run from that."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from streamdata.inspection import budget
from streamdata.inspection.measuring import Measure, histogram, measure_lanes, measure_sources
from streamdata.inspection.projection import project
from streamdata.inspection.step_mixing import beginnings, step_mixing
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.support.log import Progress

_LEAST_SAMPLE = 256  # documents of a source; one with fewer in the common sample is measured on its own


def statistics(run: Run, limit: int | None, progress: Progress, most_lanes: int) -> dict[str, Any]:
    """`limit` is how many documents to look at, in at most `most_lanes` lanes, before estimating the rest."""
    run.list_files()
    measure = _with_small_sources(run, measure_lanes(run, limit, most_lanes, progress), progress)
    projection, timeline, rows = project(run, measure), run.program.timeline, math.ceil(round(measure.rows, 6))
    in_run = budget.in_the_run(measure, projection)
    sources = {name: counted | in_run[name] for name, counted in measure.sources.items()}
    lengths = Counter[int]()
    for (_, bits), documents in measure.lengths.items():
        lengths[bits] += documents
    padded = run.program.rows and rows
    report: dict[str, Any] = {
        "estimated": measure.estimated,
        "sampled_documents": measure.sampled.total(),
        "sources": sources,
        "phases": budget.phases(run, measure, projection),
        "projection": budget.curves(measure, projection),
        "largest_budget": budget.largest_budget(run, measure, projection),
        "lengths": {"unit": "tokens" if measure.total("tokens") else "characters", "histogram": histogram(lengths)},
        "rows_per_epoch": rows,
        "padding": round(1 - measure.total("tokens") / (rows * timeline.row_length), 6) if padded else None,
    }
    if run.length:
        batch_size = timeline.batch_size(timeline.first_step)
        report["steps_per_epoch"] = round(measure.rows / batch_size, 2)
        if timeline.rows and run.tree.holds_weighted_mix:
            for source, epochs in zip(sources.values(), projection.epochs[-1].tolist(), strict=True):
                if source["passes"]:
                    source["steps_per_epoch"] = round(timeline.rows / batch_size / epochs, 1)
        if has_uneven_lanes(run):
            report["lanes"] = lane_lengths(run, measure)
        if rows and projection.fills:
            report["mixing"] = step_mixing(run, sources, most_lanes)
        report["beginnings"] = beginnings(run, sources)
    return report | ({"labels": _label_statistics(run, measure)} if measure.labels else {})


def _with_small_sources(run: Run, measure: Measure, progress: Progress) -> Measure:
    rare = {number for number in range(len(measure.sources)) if measure.sampled[number] < _LEAST_SAMPLE}
    if not (rare and measure.estimated and len(measure.sources) > 1):
        return measure
    mended = replace(measure, sources=measure.sources | measure_sources(run, rare, progress).sources)
    filling = "tokens" if run.program.rows and run.program.rows.strategy != "pad" else "delivered"
    return replace(mended, rows=measure.rows * mended.total(filling) / (measure.total(filling) or 1))


def has_uneven_lanes(run: Run) -> bool:
    """Whether a lane with a short share starts over before the others."""
    return isinstance(run.length, Steps) and run.program.mix is None


def lane_lengths(run: Run, measure: Measure) -> dict[str, int]:
    ends = [run.program.timeline.step_of(int(rows * run.lanes)) for rows in measure.lane_rows]
    return {
        "count": run.lanes,
        "first_repeat_step": min(ends),
        "all_seen_step": max(ends),
        "fewest_rows": round(min(measure.lane_rows)),
        "most_rows": round(max(measure.lane_rows)),
    }


def _label_statistics(run: Run, measure: Measure) -> dict[str, Any]:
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
