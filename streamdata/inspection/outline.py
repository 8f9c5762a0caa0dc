"""`check`: a run's stages and sizes, and what a world size would cost."""

import math
from contextlib import closing
from typing import Any

import numpy as np

from streamdata.core.log import warn
from streamdata.core.stage import Stage
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard, check_batch, repeated_work
from streamdata.sources.catalog import FileCatalog
from streamdata.sources.source import Source
from streamdata.transforms.fit import Fit
from streamdata.transforms.interleave import Interleave
from streamdata.transforms.tool_calls import ToolCalls


def outline(run: Run, world_size: int | None, *, read: bool) -> dict[str, Any]:
    run.prepare()
    if read:
        with closing(run.open(0, 0)) as cursor:
            cursor.next(1)
    report: dict[str, Any] = {"seed": run.seed, "pipeline": _branch(run.described), "first_row_read": read}
    if tokenizer := run.tokenizer:
        report["tokenizer"] = {"name": tokenizer.name, "vocab_size": tokenizer.vocab_size, "engine": tokenizer.engine()}
    if run.root.kind == "documents" and not any(isinstance(stage, ToolCalls) for stage in run.root.walk()):
        warn("The stream ends in whole documents, not in rows for a language model. For those, add pack or pad.")
    if steps := run.steps:
        tokens = {"tokens": steps.rows * run.packing.length} if run.packing else {}
        report["run"] = {**steps.model_dump(), "rows": steps.rows, **tokens}
    if run.experiments:
        counts = np.bincount(run.plan.experiment_of[run.plan.items], minlength=len(run.experiments)).tolist()
        report["experiments"] = [
            {"name": one.name, "mode": one.options.mode, "insertions": count}
            for one, count in zip(run.experiments, counts, strict=True)
        ]
    if world_size is not None:
        check_batch(run, world_size)
        report["layout"] = {
            "world_size": world_size,
            "lanes_per_rank": len(Shard(world_size=world_size).lanes(run.lanes)),
            "times_read": repeated_work(run.lanes, world_size),
            "lanes_without_repeats": math.lcm(run.lanes, world_size) if run.steps else None,
        }
    return report


def _branch(stage: Stage) -> dict[str, Any]:
    """A source or a mix, and the transforms that follow it."""
    transforms: list[str] = []
    while not isinstance(stage, Source | Interleave):
        transforms[:0] = [] if isinstance(stage, Fit) else [stage.summary()]
        stage = stage.inputs[0]
    branch: dict[str, Any] = {"stage": stage.summary(), "transforms": transforms}
    if isinstance(stage, Interleave):
        return branch | {"inputs": dict(zip(stage.names, map(_branch, stage.inputs), strict=True))}
    catalog = stage.location.catalog
    if isinstance(catalog, FileCatalog):
        branch |= {"files": len(catalog.sizes), "bytes": int(catalog.sizes.sum())}
    return branch | ({"commits": stage.location.commits} if stage.location.commits else {})
