"""Puts the lanes' blocks back in order, and knows at every row where each lane stands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import join, pool
from streamdata.core.cursor import Counts, add_counts
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes import Position, Round, rows_before
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard


class Place(NamedTuple):
    """How far a rank has come since `start`. It is cheap to make, and is worked out only when someone asks."""

    start: Position
    row: int
    blocks: Round  # of the round that `row` lies in or ends

    @classmethod
    def at(cls, start: Position) -> "Place":
        return cls(start, start.row, [])

    def position(self, lanes: int) -> Position:
        """Until the run moves on, the lanes of other ranks are carried along."""
        if self.row == self.start.row:
            return self.start
        states = {block.lane: block.state_for(rows_before(self.row, block.lane, lanes)) for block in self.blocks}
        return Position(self.start.epoch, self.row, states)

    def counts(self, lanes: int) -> Counts:
        """Deliveries up to this place; the rest as far as the lanes had read for it."""
        totals: Counts = {}
        for block in self.blocks:
            add_counts(totals, block.counts)
            add_counts(totals, block.delivered_before(rows_before(self.row, block.lane, lanes)))
        return totals


class Feed:
    """One rank's rows from a position on."""

    def __init__(self, run: Run, shard: Shard, start: Position, rounds: Iterator[Round]) -> None:
        self._run, self._shard, self._start, self._rounds = run, shard, start, rounds
        self._row = start.row
        self._blocks: Round = []
        self._rows: Any = None  # of the round in hand, lane after lane
        self._order = np.zeros(0, dtype=np.int64)
        self._used = 0
        self._written: dict[int, list[Written]] = {}  # by the index of their row in the round
        self.written: list[Written] = []  # into the rows last taken

    @property
    def place(self) -> Place:
        """After the last row taken."""
        return Place(self._start, self._row, self._blocks)

    @property
    def in_hand(self) -> int:
        """How many rows can be taken without waiting for another round."""
        return len(self._order) - self._used

    def take(self, count: int) -> Any:
        """The next `count` rows, fewer at the end, and then None."""
        parts, taken, self.written = [], 0, []
        while taken < count and (self.in_hand or self._load()):
            stop = min(len(self._order), self._used + count - taken)
            parts.append(self._rows.pick(self._order[self._used : stop]))
            if self._written:
                self.written += [one for index in range(self._used, stop) for one in self._written.get(index, ())]
            taken, self._used = taken + stop - self._used, stop
        self._row += taken * self._shard.world_size
        return join(parts) if parts else None

    def take_from_one_round(self, most: int) -> Any:
        return self.take(min(most, self.in_hand)) if self.in_hand or self._load() else None

    def _load(self) -> bool:
        for blocks in self._rounds:
            self._blocks = [block._replace(content=None) for block in blocks]
            if filled := [block for block in blocks if block.content is not None]:
                numbers = np.concatenate([block.numbers for block in filled])
                self._rows, self._order, self._used = pool([block.content for block in filled]), np.argsort(numbers), 0
                self._written, first = {}, int(numbers.min()) + self._run.first_row
                for one in (one for block in filled for one in block.written):
                    self._written.setdefault((one.row - first) // self._shard.world_size, []).append(one)
                return True
        return False
