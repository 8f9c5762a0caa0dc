"""Runs one lane, block by block. Row `g` of a run is row `g // K` of lane `g % K`."""

import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Documents, Rows, join
from streamdata.core.cursor import Counts, add_counts
from streamdata.core.dense import Dense
from streamdata.core.ragged import Indices
from streamdata.core.stage import State
from streamdata.insertion.overwrite import Written
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

_UNLABELLED = {"decision_label": IGNORED_LABEL, "tool_name_label": -1}


@dataclass(frozen=True)
class LaneState:
    """A lane before its `row`-th row. It serves for any later row too, by discarding the rows between."""

    row: int = 0
    state: State = None
    delivered: Counts = field(default_factory=dict)


@dataclass(frozen=True)
class Position:
    """A place in a run: all rows before `row` have been handed out."""

    epoch: int = 0
    row: int = 0
    lanes: dict[int, LaneState] = field(default_factory=dict)


def rows_before(row: int, lane: int, lanes: int) -> int:
    """How many of the run's first `row` rows are this lane's."""
    return (row - lane + lanes - 1) // lanes


class Deliveries(NamedTuple):
    """What some rows of a lane hold, an entry for each piece of a document."""

    rows: Indices
    sources: np.ndarray
    tokens: Indices
    begins: np.ndarray

    @classmethod
    def of(cls, chunk: Any, first: int) -> "Deliveries":
        items, rows = chunk, first + np.arange(len(chunk))
        if isinstance(chunk, Rows):
            items, rows = chunk.pieces, np.repeat(rows, np.diff(chunk.bounds))
        sources = items.tags["source"].copy()
        if isinstance(items, Documents):
            return cls(rows, sources, items.lengths, ~items.continues)
        return cls(rows, sources, np.zeros_like(rows), np.ones(len(rows), dtype=bool))

    def added_to(self, counts: Counts, before_row: int | None = None) -> Counts:
        stop = len(self.rows) if before_row is None else np.searchsorted(self.rows, before_row)
        totals = dict(counts)
        for what, amounts in (("delivered", self.begins), ("tokens", self.tokens)):
            sums = np.bincount(self.sources[:stop], amounts[:stop]).tolist()
            add_counts(totals, {f"{source}:{what}": int(amount) for source, amount in enumerate(sums) if amount})
        return totals


class Block(NamedTuple):
    """One lane's part of one round."""

    lane: int
    start: LaneState
    marks: list[tuple[int, State]]  # the lane's state before some of the later rows
    numbers: Indices  # of the rank's rows in it
    content: Any  # those rows, as `Dense`, `Documents` or `Records`; None if there are none
    written: list[Written]
    deliveries: Deliveries | None
    counts: Counts

    def delivered_before(self, row: int) -> Counts:
        return self.deliveries.added_to(self.start.delivered, row) if self.deliveries else self.start.delivered

    def state_for(self, row: int) -> LaneState:
        """The latest state from which the lane can reach this row of its own."""
        marked = next((mark for mark in reversed(self.marks) if mark[0] <= row), None)
        return self.start if marked is None else LaneState(*marked, self.delivered_before(marked[0]))


Round = list[Block]


class LaneRunner:
    def __init__(self, run: Run, lane: int, position: Position, stopped: threading.Event | None = None) -> None:
        self._run, self._lane, self._epoch = run, lane, position.epoch
        saved = position.lanes.get(lane, LaneState())
        self.row, self._delivered = saved.row, saved.delivered
        self._cursor = run.open(lane, position.epoch, saved.state, stopped)
        self._marks: list[tuple[int, State]] = []
        self.ended = False

    def state(self) -> LaneState:
        return LaneState(self.row, self._cursor.state(), self._delivered)

    def totals(self) -> Counts:
        return self._cursor.totals()

    def read(self, rows: int) -> Any:
        """The lane's next rows, as they come from its last stage."""
        parts, self._marks, taken = [], [], 0
        while taken < rows and (ahead := self._cursor.peek()) is not None:
            self._marks.append((self.row + taken, self._cursor.state()))
            parts.append(self._cursor.advance(min(rows - taken, len(ahead))))
            taken += len(parts[-1])
        self.ended = taken < rows
        return join(parts) if parts else None

    def passed(self, chunk: Any) -> Deliveries:
        deliveries = Deliveries.of(chunk, self.row)
        self.row, self._delivered = self.row + len(chunk), deliveries.added_to(self._delivered)
        return deliveries

    def skip_to(self, row: int) -> Iterator[int]:
        """Discard the lane's rows before the run's `row`, yielding how many at each turn."""
        target = rows_before(row, self._lane, self._run.lanes)
        while self.row < target and (chunk := self._cursor.next(target - self.row)) is not None:
            self.passed(chunk)
            yield len(chunk)

    def block(self, first: int, stop: int, shard: Shard) -> Block:
        """This lane's part of the run's rows `first:stop`, where `first` is rank 0's."""
        lanes, world = self._run.lanes, shard.world_size
        for _ in self.skip_to(first):
            pass
        start, dropped = self.state(), {}
        chunk = self.read(max(0, rows_before(stop, self._lane, lanes) - self.row))
        short = -len(chunk) % world if chunk is not None and self.ended else 0  # rows that the last round lacks
        if short and shard.tail == "drop":
            kept = len(chunk) + short - world
            lost = Deliveries.of(chunk.slice(kept, len(chunk)), 0).added_to({})
            dropped = {key.replace("delivered", "drop:tail"): n for key, n in lost.items() if "delivered" in key}
            chunk, short = chunk.slice(0, kept) if kept else None, 0
        if self.ended and self._run.experiments:
            self._run.warn_of_insertions_from(self.row + (0 if chunk is None else len(chunk)))
        if chunk is None:
            return Block(self._lane, start, [], np.zeros(0, np.int64), None, [], None, self.totals() | dropped)
        numbers = (self.row + np.arange(len(chunk) + short)) * lanes + self._lane
        own = np.flatnonzero((numbers - first) % world == shard.rank)
        real = own[own < len(chunk)]
        parts = []
        written: list[Written] = []
        if len(real):
            content = chunk if len(real) == len(chunk) else chunk.pick(real)
            if isinstance(content, Rows):
                content, written = self._run.finish(content, numbers[real])
            parts.append(content)
        deliveries = self.passed(chunk)
        if len(real) < len(own):
            parts.append(self._filler(chunk, int(own[-1]) - len(chunk), shard))
        content = join(parts) if parts else None
        return Block(
            self._lane, start, self._marks, numbers[own], content, written, deliveries, self.totals() | dropped
        )

    def _filler(self, last: Any, index: int, shard: Shard) -> Any:
        """The `index`-th row past the end of a finite stream."""
        if shard.tail == "repeat":
            index %= self.row
            with closing(self._run.open(0, self._epoch)) as again:
                repeated = again.read(index + 1).slice(index, index + 1)
            # Without its insertions, which must be trained on exactly as often as the ledger says.
            return self._run.padded(repeated) if isinstance(repeated, Rows) else repeated
        if (packing := self._run.packing) is not None:
            return Dense.blank(np.zeros(1, np.int64), packing.length, self._run.padding_id, isolate=packing.isolate)
        return _unlabelled(last.excerpts(np.array([0]), np.array([0]), np.array([1])), self._run.padding_id)

    def close(self) -> None:
        self._cursor.close()


def _unlabelled(one_token: Documents, padding_id: int) -> Documents:
    tokens = {name: np.full(1, IGNORED_LABEL if name == "labels" else 0, np.int32) for name in one_token.tokens}
    values = {name: np.full_like(array, _UNLABELLED.get(name, 0)) for name, array in one_token.values.items()}
    return Documents(
        one_token.tags, one_token.offsets, tokens | {"input_ids": np.full(1, padding_id, np.int32)}, values
    )
