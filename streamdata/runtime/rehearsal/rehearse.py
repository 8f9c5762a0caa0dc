"""Runs lanes to their end, or to the run's, and notes what it finds."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby

from streamdata.core.keyed import make_key
from streamdata.core.lane import Faults
from streamdata.runtime.bookmarks import Notes
from streamdata.runtime.runner import LaneRunner, LaneState
from streamdata.runtime.setup import Setup
from streamdata.sources.catalog import FileCatalog
from streamdata.support.errors import DataError, StorageError
from streamdata.support.log import Progress
from streamdata.support.task_pool import spread
from streamdata.support.threads import Flag

Task = tuple[int, int]  # an epoch and a lane

SAVE_SECONDS = 30.0
_TOKENS_AT_ONCE = 1 << 17
_ITEMS_AT_ONCE = 256
_LIGHT_BYTES = 1 << 21


def rows_at_a_time(run: Setup) -> int:
    """Also the least distance between two bookmarks."""
    return max(1, _TOKENS_AT_ONCE // run.program.rows.length) if run.program.rows else _ITEMS_AT_ONCE


def rehearse(run: Setup, tasks: Sequence[Task], progress: Progress, *, go_on: bool) -> list[Notes]:
    """Does what the bookmarks lack. With `go_on`, faults are noted and passed over instead of raised."""
    if not run.program.epochs_go_on:
        return _side_by_side(run, tasks, progress, go_on=go_on)
    notes: list[Notes] = []
    for _, of_epoch in groupby(tasks, key=lambda task: task[0]):  # each needs the end of the one before it
        notes.extend(_side_by_side(run, list(of_epoch), lambda n, _: progress(len(notes) + n, len(tasks)), go_on=go_on))
    return notes


def _side_by_side(run: Setup, tasks: Sequence[Task], progress: Progress, *, go_on: bool) -> list[Notes]:
    catalogs = [source.location.catalog for source in run.program.sources]
    size = sum(int(catalog.sizes.sum()) * (1 if isinstance(catalog, FileCatalog) else 1000) for catalog in catalogs)
    heavy = go_on or size * len(tasks) > _LIGHT_BYTES * run.lanes
    limits = [source.max_skipped for source in run.program.sources]
    name = f"rehearsal/{make_key(run.stream_key, tasks, _end_of(run, 0), go_on, limits, run.bookmarks.folder)}"
    packed = spread(name, partial(_rehearse_lane, run, go_on), tasks, progress, heavy=heavy)
    return [run.bookmarks.hold(data) for data in packed]


def first_state(run: Setup, epoch: int, lane: int) -> LaneState:
    """Where the lane begins an epoch. If that is where the one before ended, the epochs that are not known are run."""
    if not epoch or not run.program.epochs_go_on:
        return LaneState(lane)
    known = next((n for n in reversed(range(epoch)) if run.bookmarks.read(n, lane).next_epoch), -1)
    for earlier in range(known + 1, epoch):
        run.bookmarks.hold(_rehearse_lane(run, False, (earlier, lane), lambda _: None, threading.Event()))
    state = run.bookmarks.read(epoch - 1, lane).next_epoch
    assert state is not None
    return state


def _end_of(run: Setup, lane: int) -> int | None:
    timeline = run.program.timeline
    return None if timeline.rows is None else timeline.lane_row(timeline.rows, lane)


def _rehearse_lane(run: Setup, go_on: bool, task: Task, report: Callable[[float], None], stopped: Flag) -> bytes:
    notes, end = run.bookmarks.read(*task), _end_of(run, task[1])
    if notes.ended or (end is not None and notes.rows >= end):
        return notes.packed()
    faults, step = Faults(notes.faults, go_on=go_on), rows_at_a_time(run)
    lane = replace(run.lane(task[1], task[0], stopped), faults=faults)
    spacing, last, saved_at = 0, notes.rows, time.monotonic()

    def keep() -> None:
        notes.faults = list(faults.found)
        # After a file that could not be read, the rows are not those that the mended stream will have.
        if notes.reached and all(fault.source is not None for fault in faults.found):
            run.bookmarks.write(notes)

    try:
        with closing(LaneRunner(run.program.root, lane, notes.reached or first_state(run, *task))) as runner:
            for trail in runner.skip_to(end, step):
                if runner.state.row - last >= spacing:
                    notes.add(runner.tidy_state())
                    last = runner.state.row
                    spacing = notes.thin_out(run.lanes) if len(notes.places) % 32 == 0 else spacing
                notes.reached, notes.counts = runner.state, tuple(trail.counts.items())
                report(runner.state.row / end if end else float(trail.deliveries.tags["due"][-1]))
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    keep()
                    saved_at = time.monotonic()
            counts = runner.measure().counts if end is None else dict(notes.counts)
            notes.reached, notes.counts, notes.ended = runner.tidy_state(), tuple(counts.items()), end is None
            notes.next_epoch = runner.start_of_next_epoch()
    except (DataError, StorageError) as error:
        if not go_on:
            raise
        faults.add(None, str(error))
    finally:
        keep()
    notes.thin_out(run.lanes)
    return notes.packed()
