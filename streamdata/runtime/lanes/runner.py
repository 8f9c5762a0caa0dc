"""Runs one lane, and knows its state before each row that it has given."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamdata.core.chunks import TAG, Chunk, Documents, Items, Rows, Tags, join
from streamdata.core.counts import Count, Counts, FrozenCounts, summed
from streamdata.core.cursor import CHUNK_ITEMS, START, Cursor, Saved
from streamdata.core.errors import DataError
from streamdata.core.lane import Lane
from streamdata.core.ragged import Indices
from streamdata.core.stage import Stage, State


class LaneState(State, frozen=True):
    """A lane before its `row`-th row. It serves for any later row too, by discarding the rows between."""

    row: int = 0
    saved: Saved = START
    delivered: FrozenCounts = ()
    skipped: dict[int, tuple[int, ...]] = {}  # noqa: RUF012 - msgspec copies it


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

    def counts(self) -> Counts:
        documents, tokens = (
            np.bincount(self.tags["source"], n).tolist() for n in (self.tags["part"] == 0, self.tokens)
        )
        delivered = {Count(source, "delivered"): n for source, n in enumerate(documents) if n}
        return delivered | {Count(source, "tokens"): n for source, n in enumerate(tokens) if n}

    def dropped(self, reason: str) -> Counts:
        return {Count(key.source, "drop", reason): n for key, n in self.counts().items() if key.what == "delivered"}


class Trail(NamedTuple):
    """Some consecutive rows of a lane, without their content."""

    start: LaneState
    rows: int
    anchors: list[tuple[int, Saved]]  # what the cursor would save before some of them
    deliveries: Deliveries
    counts: Counts  # as far as the lane had read for them
    skipped: dict[int, tuple[int, ...]]

    def after(self, rows: int) -> LaneState:
        if (rows := min(rows, self.rows)) <= 0:
            return self.start
        # The anchor of the last row given, not of the next: that one is known however the rounds were cut.
        row, saved = next(anchor for anchor in reversed(self.anchors) if anchor[0] < rows)
        delivered = summed(self.start.delivered, self.deliveries.between(0, rows).counts().items())
        return LaneState(self.start.row + rows, saved.later(rows - row), tuple(delivered.items()), self.skipped)


class LaneRunner:
    def __init__(self, root: Stage, lane: Lane, state: LaneState | None = None) -> None:
        self.state = state or LaneState()
        self._lane = replace(lane, skipped={source: set(known) for source, known in self.state.skipped.items()})
        self._cursor = Cursor(root, self._lane, self.state.saved)

    def read(self, rows: int) -> tuple[Chunk | None, Trail]:
        """The lane's next rows as they come from its last stage; fewer at its end."""
        parts, anchors, taken = [], [], 0
        while taken < rows and (ahead := self._cursor.peek()) is not None:
            anchors.append((taken, self._cursor.saved()))
            parts.append(self._cursor.advance(min(rows - taken, len(ahead))))
            taken += len(parts[-1])
        chunk = join(parts) if parts else None
        skipped = {source: tuple(known) for source, known in self._lane.skipped.items()}
        trail = Trail(self.state, taken, anchors, Deliveries.of(chunk), self._cursor.totals(), skipped)
        self.state = trail.after(taken)
        return chunk, trail

    def skip_to(self, row: int) -> Iterator[int]:
        """Discard the lane's rows before this one, yielding how many at each turn."""
        while self.state.row < row and self._cursor.peek() is not None:
            yield self.read(min(row - self.state.row, CHUNK_ITEMS, len(self._cursor.ahead)))[1].rows

    def measure(self) -> Trail:
        """No rows, but the counts of all that was read for the earlier ones."""
        with suppress(DataError):  # a bad record ahead is for the next batch to report
            self._cursor.peek()
        return self.read(0)[1]

    def close(self) -> None:
        self._cursor.close()
