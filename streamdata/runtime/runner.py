"""Runs one lane, and knows its state before each row that it has given."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from streamdata.continuation.marks import Marked, still_needed, with_marks
from streamdata.core.chunks import TAG, Chunk, Documents, Items, Rows, Tags, join, join_tags
from streamdata.core.counts import Count, Counts, FrozenCounts, summed
from streamdata.core.cursor import START, Cursor, Saved
from streamdata.core.lane import Lane
from streamdata.core.ragged import Indices
from streamdata.core.reach import Reach
from streamdata.core.stage import Stage, State
from streamdata.runtime.replay_check import ReplayCheck, changed_rows_error, content_digests, origin_digest
from streamdata.support.errors import DataError
from streamdata.transforms.mixing.epoch import starting_at

_READS_BETWEEN_TIDYING = 8


class LaneState(State, frozen=True):
    """A lane before its `row`-th row. It serves for any later row too, by discarding the rows between."""

    index: int
    row: int = 0
    saved: Saved = START
    delivered: FrozenCounts = ()
    skipped: dict[int, tuple[int, ...]] = {}  # noqa: RUF012 - msgspec copies these
    marked: Marked = {}  # noqa: RUF012
    unmarked: bool = False  # it comes from format 1, which had no marks; running it brings them back
    reaches: tuple[Reach, ...] = ()  # set by `tidied`
    check: ReplayCheck | None = None

    def tidied(self, root: Stage, lane: Lane) -> "LaneState":
        """With what the anchors say of each source, and only the marks that lie beyond them."""
        reaches = self.reaches or tuple(self.saved.reaches(root, lane))
        return structs.replace(self, reaches=reaches, marked=still_needed(self.marked, reaches))


class Deliveries(NamedTuple):
    """What some rows hold, an entry for each piece of a document."""

    rows: Indices  # counted from the first
    tags: Tags
    tokens: Indices

    @classmethod
    def of(cls, chunk: Chunk | None) -> "Deliveries":
        rows = np.arange(0 if chunk is None else len(chunk))
        if isinstance(chunk, Rows):
            rows, chunk = np.repeat(rows, np.diff(chunk.bounds)), chunk.pieces
        tags = chunk.tags if isinstance(chunk, Items) else np.zeros(0, TAG)
        return cls(rows, tags, chunk.lengths if isinstance(chunk, Documents) else np.zeros_like(rows))

    def between(self, first: int, stop: int) -> "Deliveries":
        part = slice(*np.searchsorted(self.rows, [first, stop]))
        return Deliveries(self.rows[part], self.tags[part], self.tokens[part])

    def origin_of(self, row: int) -> int:
        pieces = self.between(row, row + 1)
        return origin_digest(pieces.tags, pieces.tokens)

    def counts(self) -> Counts:
        sources = self.tags["source"]
        documents, tokens = (np.bincount(sources, n).tolist() for n in (self.tags["part"] == 0, self.tokens))
        delivered = {Count(source, "delivered"): n for source, n in enumerate(documents) if n}
        return delivered | {Count(source, "tokens"): n for source, n in enumerate(tokens) if n}


def as_dropped(delivered: Counts, reason: str) -> Counts:
    return {Count(key.source, "drop", reason): n for key, n in delivered.items() if key.what == "delivered" and n}


class Trail(NamedTuple):
    """Some consecutive rows of a lane, without their content."""

    start: LaneState
    rows: int
    anchors: list[tuple[int, Saved, list[int]]]  # what the cursor would save before some, and the digests from there
    deliveries: Deliveries
    counts: Counts  # as far as the lane had read for them
    skipped: dict[int, tuple[int, ...]]

    def delivered_after(self, rows: int) -> Counts:
        return summed(self.start.delivered, self.deliveries.between(0, rows).counts().items())

    def after(self, rows: int) -> LaneState:
        if (rows := min(rows, self.rows)) <= 0:
            return self.start
        # The anchor of the last row given, not of the next: that one is known however the rounds were cut.
        start, (row, saved, digests) = self.start, next(anchor for anchor in reversed(self.anchors) if anchor[0] < rows)
        marked = with_marks(start.marked, self.deliveries.between(0, rows).tags)
        delivered = tuple(sorted(self.delivered_after(rows).items()))
        check = ReplayCheck(rows - row, digests[: rows - row][-1], self.deliveries.origin_of(rows - 1))
        saved = saved.later(rows - row)
        return LaneState(start.index, start.row + rows, saved, delivered, self.skipped, marked, check=check)


class LaneRunner:
    def __init__(self, root: Stage, lane: Lane, state: LaneState | None = None) -> None:
        self.state, self._root, self._reads = state or LaneState(lane.index), root, 0
        skipped = {source: set(known) for source, known in self.state.skipped.items()}
        signatures = {(key[0], marks.file): marks.signature for key, marks in self.state.marked.items()}
        discarded: list[Chunk] | None = [] if self.state.unmarked else None
        self._lane = replace(lane, skipped=skipped, discarded=discarded, signatures=signatures, handed_over=[])
        self._unchecked = self.state.check
        self._cursor = Cursor(root, self._lane, self.state.saved.later(-self._unchecked.rows if self._unchecked else 0))

    def check_replay(self) -> None:
        """Make the rows before the state's place again, and refuse the state if they are others now."""
        if (check := self._unchecked) is None:
            return
        parts: list[Chunk] = []
        while (lacking := check.rows - sum(map(len, parts))) and (ahead := self._cursor.peek()) is not None:
            parts.append(self._cursor.advance(min(lacking, len(ahead))))
        if lacking:
            raise changed_rows_error()
        replayed = join(parts)
        if check != ReplayCheck(
            check.rows, content_digests(replayed)[-1], Deliveries.of(replayed).origin_of(check.rows - 1)
        ):
            raise changed_rows_error()
        self._unchecked = None

    def _peek(self) -> Chunk | None:
        self.check_replay()
        ahead: Chunk | None = self._cursor.peek()
        return ahead

    def start_of_next_epoch(self) -> LaneState | None:
        """Once the lane has ended, if its next epoch goes on from there."""
        if not self._lane.handed_over:
            return None
        saved = starting_at(self._root, self._lane.handed_over[-1])
        state = LaneState(self.state.index, 0, saved, (), self.state.skipped, self.state.marked)
        return structs.replace(state.tidied(self._root, self._lane), reaches=())

    def read(self, rows: int) -> tuple[Chunk | None, Trail]:
        """The lane's next rows as they come from its last stage; fewer at its end."""
        parts, anchors, taken = [], [], 0
        while taken < rows and (ahead := self._peek()) is not None:
            saved = self._cursor.saved()
            parts.append(self._cursor.advance(min(rows - taken, len(ahead))))
            anchors.append((taken, saved, content_digests(parts[-1])))
            taken += len(parts[-1])
        if taken and (discarded := self._lane.discarded):
            tags = join_tags([Deliveries.of(chunk).tags for chunk in discarded])
            self.state = structs.replace(self.state, marked=with_marks(self.state.marked, tags))
            discarded.clear()
        chunk = join(parts) if parts else None
        skipped = {source: tuple(known) for source, known in self._lane.skipped.items()}
        trail = Trail(self.state, taken, anchors, Deliveries.of(chunk), self._cursor.totals(), skipped)
        self.state, self._reads = trail.after(taken), self._reads + 1
        if self._reads % _READS_BETWEEN_TIDYING == 0:
            self.state = self.tidy_state()
        return chunk, trail

    def tidy_state(self) -> LaneState:
        return structs.replace(self.state.tidied(self._root, self._lane), reaches=())

    def skip_to(self, row: int | None, most: int = 256) -> Iterator[Trail]:
        """Discard the lane's rows before this one, or all of them, `most` at a time."""
        while (row is None or self.state.row < row) and self._peek() is not None:
            yield self.read(most if row is None else min(row - self.state.row, most))[1]

    def measure(self) -> Trail:
        """No rows, but the counts of all that was read for the earlier ones."""
        with suppress(DataError):  # a bad record ahead is for the next batch to report
            self._peek()
        return self.read(0)[1]

    def close(self) -> None:
        self._cursor.close()
