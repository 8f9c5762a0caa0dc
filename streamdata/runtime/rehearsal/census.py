"""The length of a run of epochs, from the rows that each lane has in each."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from streamdata.core.counts import summed
from streamdata.core.timeline import Timeline
from streamdata.runtime.program.length import Epochs
from streamdata.runtime.rehearsal.later_epochs import Counted, first_like_the_rest, foreseen
from streamdata.runtime.rehearsal.rehearse import rehearse
from streamdata.runtime.setup import Setup
from streamdata.support.errors import ConfigError, DataError
from streamdata.support.log import progress_bar


class Census(NamedTuple):
    timeline: Timeline
    lanes: list[list[Counted]]  # for each epoch
    first: int  # how many epochs of a continued run were passed over, as nothing was left for them


def take_census(run: Setup, length: Epochs) -> Census:
    count, first, drops = math.ceil(length.epochs), 0, length.tail == "drop"
    run.list_files()
    epochs, timeline = _all_epochs(run, count), run.program.timeline
    while not _rows(epochs[0]) and first < run.levels_left_over:
        epochs, first = [*epochs[1:], *_count(run, range(first + count, first + count + 1))], first + 1
    for lanes in epochs:
        timeline = timeline.with_epoch_of(_rows(lanes), whole_steps_only=drops)
        if timeline.epoch_starts[-1] == timeline.epoch_starts[-2]:
            raise DataError(_why_empty(lanes))
        if run.validates and "tail" not in length.model_fields_set and run.root.kind == "records":
            _refuse_fillers(timeline, _rows(lanes))
    start, stop = timeline.epoch_starts[-2:]
    last_part = Fraction(str(length.epochs)) - (count - 1)
    return Census(replace(timeline, end_step=start + math.ceil(last_part * (stop - start))), epochs, first)


def _all_epochs(run: Setup, count: int) -> list[list[Counted]]:
    """Counts only as many as it takes to foresee the others."""
    model = first_like_the_rest(run)
    epochs = _count(run, range(count if model is None else min(count, model + 1)))
    later = range(len(epochs), count)
    return epochs + ((foreseen(run, epochs[-1], later) or _count(run, later)) if later else [])


def _refuse_fillers(timeline: Timeline, rows: int) -> None:
    first, stop = timeline.rows_of_epoch(len(timeline.epoch_starts) - 2)
    if stop - first != rows:
        raise ConfigError(
            f"validation: its {rows} records do not fill whole steps, and only tokens can be padded, so some would "
            "count twice. Tokenize the stream, or leave out epochs, or choose a global_batch_size that divides them."
        )


def _rows(lanes: list[Counted]) -> int:
    return sum(lane.rows for lane in lanes)


def _count(run: Setup, epochs: range) -> list[list[Counted]]:
    with progress_bar("Counting lanes") as progress:
        rehearsed = rehearse(
            run, [(epoch, lane) for epoch in epochs for lane in range(run.lanes)], progress, go_on=False
        )
    for fault in (fault for notes in rehearsed for fault in notes.faults):  # which a rehearsal passed over
        if fault.source is None or run.program.sources[fault.source].max_skipped is None:
            raise DataError(f"{fault.message} To count and pass over bad records, set on_error: skip.")
    lanes = [Counted(notes.rows, notes.counts, notes.reached.delivered if notes.reached else ()) for notes in rehearsed]
    return [lanes[start : start + run.lanes] for start in range(0, len(lanes), run.lanes)]


def _why_empty(lanes: list[Counted]) -> str:
    if rows := _rows(lanes):
        return (
            f"An epoch has {rows} row(s), less than one step, and tail='drop' leaves those out. "
            "Lower global_batch_size, or use tail='repeat'."
        )
    drops = [
        f"{key.reason} ({n:.0f})" for key, n in summed(*(lane.read for lane in lanes)).items() if key.what == "drop"
    ]
    cause = f"every record was dropped: {', '.join(drops)}" if drops else "no record comes"
    return f"An epoch has no rows, as {cause}. Check the files, filters and lengths."
