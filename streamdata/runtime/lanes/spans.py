"""A span supplies every `lanes`-th row of a run. Under `steps` it is one lane; for `epochs` see `epochs.py`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec import structs

from streamdata.continuation.marks import without_marks
from streamdata.core.chunks import Chunk
from streamdata.core.counts import Counts, FrozenCounts, summed
from streamdata.core.cursor import START
from streamdata.core.stage import State
from streamdata.runtime.rehearsal.rehearse import first_state
from streamdata.runtime.run import Run
from streamdata.runtime.runner import LaneRunner, LaneState, Trail, as_dropped
from streamdata.support.errors import StateError
from streamdata.support.threads import Flag


class SpanState(State, frozen=True):
    """Where a span stands. This is what a state holds under each of its `lanes`."""

    pieces: tuple[LaneState, ...] = ()  # where each stands
    starts: tuple[LaneState, ...] = ()  # under `epochs`, where each began
    epoch: int = 0  # under `epochs`
    settled: FrozenCounts = ()  # of earlier epochs, and of rows that were skipped
    idle: LaneState | None = None  # what the span's own lane has used, if it has no row in an epoch that goes on
    homes: tuple[int, ...] = ()  # in the first span of a saved state, where its rank found each source
    counts: FrozenCounts | None = None  # in a saved state, all that the span has counted; older formats lack it
    earlier_epochs: FrozenCounts = ()  # in a saved state, as in `Position`


class SpanTrail(NamedTuple):
    """What it takes to work out a span's state and counts after any of some consecutive rows."""

    start: SpanState
    rows: range  # their numbers in the run
    trails: Sequence[Trail]  # one for each piece
    read: Counts
    order: np.ndarray | None = None  # which piece each row is from, if there are several
    then: tuple[int, SpanState] | None = None  # the row at which the epoch ends, and the state from there on

    def _taken(self, row: int) -> list[int]:
        count = len(range(self.rows.start, min(row, self.rows.stop), self.rows.step))
        return [count] if self.order is None else np.bincount(self.order[:count], minlength=len(self.trails)).tolist()

    def state_at(self, row: int) -> SpanState:
        if self.then and row >= self.then[0]:
            return self.then[1]
        pieces = tuple(trail.after(count) for trail, count in zip(self.trails, self._taken(row), strict=False))
        return structs.replace(self.start, pieces=pieces, starts=self.starts_at(row))

    def starts_at(self, row: int) -> tuple[LaneState, ...]:
        return tuple(map(less_shared, self.start.starts, self.trails, self._taken(row)))

    def counts_at(self, row: int) -> Counts:
        """Deliveries up to this row; the rest as far as the lanes had read for it."""
        if self.then and row >= self.then[0]:
            return dict(self.then[1].settled)
        delivered = (trail.delivered_after(n).items() for trail, n in zip(self.trails, self._taken(row), strict=False))
        before = (negative(dict(start.delivered)).items() for start in self.start.starts)
        return summed(self.start.settled, self.read.items(), *delivered, *before)


def less_shared(start: LaneState, trail: Trail, rows: int) -> LaneState:
    """A record that a piece shares with the rows before its start is the piece's once it delivers its part."""
    return structs.replace(start, marked=without_marks(start.marked, trail.deliveries.between(0, rows).tags))


def negative(counts: Counts) -> Counts:
    return {key: -amount for key, amount in counts.items()}


class Piece:
    """A lane that goes to any later row by the shortest way."""

    def __init__(self, run: Run, index: int, epoch: int, stopped: Flag | None, state: LaneState | None) -> None:
        self._run, self._epoch, self._lane = run, epoch, run.lane(index, epoch, stopped)
        self._state = state or first_state(run, epoch, index)
        self._runner: LaneRunner | None = None

    @property
    def state(self) -> LaneState:
        return self._runner.state if self._runner else self._state

    @property
    def runner(self) -> LaneRunner:
        self._runner = self._runner or LaneRunner(self._run.program.root, self._lane, self._state)
        return self._runner

    def usage(self) -> LaneState:
        """What it has used, without what it would need to go on."""
        return structs.replace(
            self.state.tidied(self._run.program.root, self._lane), saved=START, skipped={}, check=None
        )

    def go_to(self, row: int) -> Iterator[int]:
        """Yields how many rows it has passed at each turn."""
        if (behind := self.state.row) >= row:
            return
        bookmark = self._run.bookmarks.read(self._epoch, self._lane.index).before(row)
        if bookmark and bookmark.row > behind and (runner := self._runner_from(bookmark)):
            self.close()
            self._runner = runner
            yield bookmark.row - behind
        if self.state.row < row:
            yield from (trail.rows for trail in self.runner.skip_to(row))

    def _runner_from(self, bookmark: LaneState) -> LaneRunner | None:
        """None if the bookmark proves to be stale."""
        runner = LaneRunner(self._run.program.root, self._lane, bookmark)
        with suppress(StateError):
            runner.check_replay()
            return runner
        runner.close()
        return None

    def close(self) -> None:
        if self._runner:
            self._runner.close()


class LaneSpan:
    """The span of a stream with `steps` or without a length: one lane, less the rows that `skip` leaves out."""

    def __init__(self, run: Run, lane: int, epoch: int, state: SpanState, stopped: Flag | None) -> None:
        self._timeline, self._lane, self._settled = run.timeline, lane, state.settled
        self._piece = Piece(run, lane, epoch, stopped, next(iter(state.pieces), None))

    def go_to(self, row: int, *, skipping: bool = False) -> Iterator[int]:
        """To where all rows before this one are handed out; with `skipping`, past what is skipped there too."""
        for before, count in self._timeline.lane_skips.items():
            start = self._timeline.lane_row(before, self._lane)
            if before < row + skipping and self._piece.state.row <= start:
                yield from self._piece.go_to(start)
                earlier = negative(dict(self._piece.state.delivered))
                yield from self._piece.go_to(start + count)
                thrown = summed(self._piece.state.delivered, earlier.items())
                self._settled = tuple(
                    summed(self._settled, negative(thrown).items(), as_dropped(thrown, "skip").items()).items()
                )
        yield from self._piece.go_to(self._timeline.lane_row(row, self._lane))

    def read(self, first: int, stop: int) -> tuple[Chunk | None, SpanTrail]:
        """Its rows among the run's `first:stop`, which hold no break; fewer at the end of a finite stream."""
        sum(self.go_to(first, skipping=stop > first))
        rows = self._timeline.rows_of_lane(self._lane, first, stop)
        chunk, trail = self._piece.runner.read(len(rows)) if stop > first else (None, self._piece.runner.measure())
        return chunk, SpanTrail(SpanState(settled=self._settled), rows[: trail.rows], [trail], trail.counts)

    def close(self) -> None:
        self._piece.close()
