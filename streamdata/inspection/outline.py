"""`check`: a run's stages and sizes, and what a world size would cost."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from streamdata.core.stage import Stage
from streamdata.inspection.statistics import statistics
from streamdata.inspection.world_size import prediction
from streamdata.runtime.program.length import Epochs, Steps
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
    sizes = np.zeros(0)
    if read:
        with closing(LaneRunner(run.program.root, run.lane(0))) as runner:
            sizes = runner.read(1)[1].deliveries.tags["size"]
    report: dict[str, Any] = {
        "seed": run.seed,
        "pipeline": _branch(run.tree, iter(run.program.sources)),
        "first_row_read": read,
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
    if read and isinstance(run.length, Steps) and run.program.mix is None:
        with suppress(DataError):  # a bad record further on is for `rehearse` to find
            sample = statistics(run, _SAMPLED_DOCUMENTS, lambda *_: None, _SAMPLED_LANES, compares_lanes=True)
            report["lanes"] = sample["lanes"]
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
