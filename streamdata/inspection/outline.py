"""`check`: a run's stages and sizes, and what a world size would cost."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from streamdata.core.stage import Stage
from streamdata.inspection import budget
from streamdata.inspection.measuring import measure_lanes, measure_sources
from streamdata.inspection.projection import project
from streamdata.inspection.statistics import has_uneven_lanes, lane_lengths
from streamdata.inspection.world_size import prediction
from streamdata.runtime.program.length import Epochs
from streamdata.runtime.run import Run
from streamdata.runtime.runner import LaneRunner
from streamdata.sources.catalog import FileCatalog
from streamdata.sources.source import Source
from streamdata.support.errors import DataError
from streamdata.support.log import warn

_SAMPLED_DOCUMENTS, _SAMPLED_LANES = 4096, 8
_USUAL_RECORD_BYTES = 4096


def outline(run: Run, world_size: int | None, *, read: bool) -> dict[str, Any]:
    counted = read or not isinstance(run.length, Epochs)
    run.prepare() if counted else run.list_files()
    estimates: dict[str, Any] = {}
    fault: DataError | None = None
    try:
        estimates = _estimates(run) if read else {}
    except DataError as error:
        fault = error
    if largest := estimates.get("largest_budget"):
        read = largest["barely_fills"]  # or the first row might stop with a rougher figure
    sizes = np.zeros(0)
    if read:
        with closing(LaneRunner(run.program.root, run.lane(0))) as runner:
            sizes = runner.read(1)[1].deliveries.tags["size"]
    if fault:  # it lies beyond the first row, where the run may never come
        warn(f"There is no estimate of the run, as a sample met bad data. {fault}")
    report: dict[str, Any] = {
        "seed": run.seed,
        "pipeline": _branch(run.tree, iter(run.program.sources)),
        "first_row_read": read,
        **estimates,
    }
    if tokenizer := run.program.tokenizer:
        report["tokenizer"] = {"name": tokenizer.name, "vocab_size": tokenizer.vocab_size, "engine": tokenizer.engine()}
    if run.root.kind == "documents" and run.root.collator.packs:
        warn("The stream ends in whole documents, not in rows for a language model. For those, add pack or pad.")
    if run.length and not counted:
        report["run"] = run.length.model_dump(mode="json")
    elif run.length and (rows := run.timeline.rows):
        tokens = {"tokens": rows * run.program.rows.length} if run.program.rows else {}
        report["run"] = {**run.length.model_dump(mode="json"), "rows": rows, **tokens}
        report["run"]["num_steps"] = run.timeline.step_of(rows) - run.timeline.first_step
        report["run"] |= {"steps_per_epoch": steps} if (steps := run.timeline.steps_per_epoch) else {}
    if run.carried_over:
        report["continues"] = run.carried_over
    if run.experiments and counted:
        counts = np.bincount(run.plan.experiment_of[run.plan.items], minlength=len(run.experiments)).tolist()
        report["experiments"] = [
            {"name": one.name, "mode": one.options.mode, "insertions": count}
            for one, count in zip(run.experiments, counts, strict=True)
        ]
    if world_size is not None:
        report["layout"] = prediction(run, world_size, float(sizes.mean()) if len(sizes) else _USUAL_RECORD_BYTES)
    return report


def _estimates(run: Run) -> dict[str, Any]:
    measure = measure_sources(run, range(len(run.program.sources)), lambda *_: None)
    projection = project(run, measure)
    estimates = {
        "estimated": measure.estimated,
        "sources": budget.in_the_run(measure, projection),
        "largest_budget": budget.largest_budget(run, measure, projection),
    }
    if has_uneven_lanes(run):
        sample = measure_lanes(run, _SAMPLED_DOCUMENTS, _SAMPLED_LANES, lambda *_: None, compares_lanes=True)
        estimates["lanes"] = lane_lengths(run, sample)
    return estimates


def _branch(stage: Stage, sources: Iterator[Source]) -> dict[str, Any]:
    """A source or a mix, and the transforms that follow it."""
    transforms: list[str] = []
    while stage.name not in {"source", "interleave"}:
        transforms[:0] = filter(None, [stage.summary()])
        stage = stage.inputs["input"]
    branch: dict[str, Any] = {"stage": stage.summary(), "transforms": transforms}
    if stage.inputs:
        return branch | {"inputs": {name: _branch(inner, sources) for name, inner in stage.inputs.items()}}
    location = next(sources).location
    if isinstance(catalog := location.catalog, FileCatalog):
        branch |= {"files": len(catalog.sizes), "bytes": int(catalog.sizes.sum())}
    return branch | ({"commits": location.commits} if location.commits else {})
