"""Foresees the rows of later epochs from the count of one. They hold the same shares, each in another lane."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from streamdata.core.counts import FrozenCounts
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.runtime.setup import Setup

# A span passes over the rows that its lane hands on, and an epoch that was not run has no bookmarks to help with that.
_MOST_SURPLUS, _FEW_ROWS = 1 / 8, 256


class Counted(NamedTuple):
    """One lane in one epoch."""

    rows: int
    read: FrozenCounts
    delivered: FrozenCounts


def first_like_the_rest(run: Setup) -> int | None:
    """The first epoch that all later ones are like; None if the order or a new draw may change a count."""
    rows, root = run.program.rows, run.program.root
    if root.redrawn or run.root.holds_weighted_mix or run.program.epochs_go_on or (rows and rows.rows_ahead):
        return None
    return run.levels_left_over if run.edition.spans_keep_lanes else None


def foreseen(run: Setup, model: list[Counted], epochs: range) -> list[list[Counted]] | None:
    """The epochs that follow the one that was counted as `model`. None if they must be counted too."""
    lanes = range(run.lanes)
    by_share = {
        (source, share): (_of_source(model[lane].read, source), _of_source(model[lane].delivered, source))
        for lane in lanes
        for source, share in enumerate(_shares(run.program.root, run.lane(lane, epochs[0] - 1)))
    }

    def lane_in(epoch: int, lane: int) -> Counted:
        parts = [by_share[key] for key in enumerate(_shares(run.program.root, run.lane(lane, epoch)))]
        read, given = (tuple(chain.from_iterable(counts)) for counts in zip(*parts, strict=True))
        return Counted(_rows_of(run, given), read, given)

    later = []
    for epoch in epochs:
        counted = [lane_in(epoch, lane) for lane in lanes]
        rows = [lane.rows for lane in counted]
        if max(rows) > sum(rows) / run.lanes * (1 + _MOST_SURPLUS) + _FEW_ROWS:
            return None
        later.append(counted)
    return later


def _of_source(counts: FrozenCounts, source: int) -> FrozenCounts:
    return tuple((key, amount) for key, amount in counts if key.source == source)


def _shares(stage: Stage, lane: Lane) -> Iterator[int]:
    """The share that the lane reads of each source first, which decides the others. A selection is shared as one."""
    if stage.selects or not stage.inputs:
        yield from (lane.share for inner in stage.walk() if not inner.inputs)
        return
    for name, inner in stage.inputs.items():
        yield from _shares(inner, stage.lane_for(name, lane, None))


def _rows_of(run: Setup, delivered: FrozenCounts) -> int:
    rows = run.program.rows
    if rows and rows.strategy == "concat":
        return -(-int(sum(amount for key, amount in delivered if key.what == "tokens")) // rows.length)
    return int(sum(amount for key, amount in delivered if key.what == "delivered"))
