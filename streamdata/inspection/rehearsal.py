"""`rehearse`: runs every lane without a model, and reports what the run will meet."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from streamdata.core.counts import summed
from streamdata.core.lane import MOST_LISTED
from streamdata.runtime.bookmarks import Notes
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.lanes.replay import replay
from streamdata.runtime.loading.stats import by_source
from streamdata.runtime.program.length import Epochs
from streamdata.runtime.rehearsal.rehearse import Task, rehearse
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.log import Progress
from streamdata.support.redaction import redact
from streamdata.support.task_pool import own_part

T = TypeVar("T")


def tasks_of(run: Run, part: int, parts: int) -> Sequence[Task]:
    """Each epoch and lane of the run that falls to this part."""
    epochs = math.ceil(run.length.epochs) if isinstance(run.length, Epochs) else 1
    if run.program.epochs_go_on:  # a lane's epochs can only be run in turn
        return [(epoch, lane) for epoch in range(epochs) for lane in own_part(range(run.lanes), part, parts)]
    return own_part([(epoch, lane) for epoch in range(epochs) for lane in range(run.lanes)], part, parts)


def rehearsal(run: Run, part: int, parts: int, progress: Progress) -> dict[str, Any]:
    if parts > 1 and run.bookmarks.folder is None:
        raise ConfigError("rehearse: parts meet in a folder. Set training.bookmarks, or give --bookmarks.")
    run.list_files()
    found = rehearse(run, tasks, progress, go_on=True) if (tasks := tasks_of(run, part, parts)) else []
    faults = list(dict.fromkeys(fault for notes in found for fault in notes.faults))
    limits = [source.max_skipped for source in run.program.sources]
    stopping = [fault.source is None or limits[fault.source] is None for fault in faults]
    too_many = sorted({message for notes in found for message in _beyond_limits(run, notes)})
    report: dict[str, Any] = {"ok": not any(stopping) and not too_many, "lanes_run": len(tasks)}
    counts = summed(*(part for one in found if one.reached for part in (one.counts, one.reached.delivered)))
    if report["ok"] and parts == 1 and (rows := run.timeline.rows):
        counts = replay(run, list(range(run.lanes)), [Position()], rows).counts()  # without what is skipped or left out
        report |= {"steps": run.timeline.step_of(rows) - run.timeline.first_step, "rows": rows}
        report |= {"steps_per_epoch": steps} if (steps := run.timeline.steps_per_epoch) else {}
    return report | {
        "sources": by_source(run, counts, run.lanes),
        "faults": [{"message": f.message, "stops_the_run": stops} for f, stops in zip(faults, stopping, strict=True)]
        + [{"message": message, "stops_the_run": True} for message in too_many],
        "all_faults_listed": all(len(notes.faults) < MOST_LISTED for notes in found),
        "bookmarks": run.bookmarks.folder and redact(run.bookmarks.folder),
    }


def _beyond_limits(run: Run, notes: Notes) -> list[str]:
    skipped = {run.program.sources[n]: len(bad) for n, bad in (notes.reached.skipped if notes.reached else {}).items()}
    return [
        f"{source.label}: lane {notes.lane} meets {count} bad records. Mend them, or raise max_errors to that."
        for source, count in skipped.items()
        if source.max_skipped is not None and count > source.max_skipped
    ]
