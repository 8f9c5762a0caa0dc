"""Puts the lanes' blocks back in order, and knows at every row where each lane stands."""

from collections.abc import Generator
from typing import Any

import numpy as np

from streamdata.core.chunks import join
from streamdata.core.cursor import Counts, add_counts
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes import Block, Position, Round, rows_before
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard


class Feed:
    """One rank's rows from a position on."""

    def __init__(self, run: Run, shard: Shard, start: Position, rounds: Generator[Round, None, None]) -> None:
        self._run, self._shard, self._start, self._rounds = run, shard, start, rounds
        self._row = start.row
        self._blocks: Round = []
        self._content: Any = ()
        self._used = 0
        self._written: dict[int, list[Written]] = {}  # by the index of their row in the content
        self.written: list[Written] = []  # into the rows last taken

    def take(self, count: int) -> Any:
        """The next `count` rows, fewer at the end, and then None."""
        parts, taken, self.written = [], 0, []
        while taken < count and (self._used < len(self._content) or self._load()):
            stop = min(len(self._content), self._used + count - taken)
            parts.append(self._content.slice(self._used, stop))
            if self._written:
                self.written += [one for index in range(self._used, stop) for one in self._written.get(index, ())]
            taken, self._used = taken + stop - self._used, stop
        self._row += taken * self._shard.world_size
        return join(parts) if parts else None

    def _load(self) -> bool:
        for blocks in self._rounds:
            self._blocks = blocks
            if filled := [block for block in blocks if block.content is not None]:
                self._content, self._used = join([block.content for block in filled]), 0
                numbers = np.concatenate([block.numbers for block in filled])
                if len(filled) > 1:
                    self._content = self._content.pick(np.argsort(numbers))
                self._written, first = {}, int(numbers.min()) + self._run.first_row
                for one in (one for block in filled for one in block.written):
                    self._written.setdefault((one.row - first) // self._shard.world_size, []).append(one)
                return True
        return False

    def position(self) -> Position:
        """As of the last row taken. Until the run moves on, the lanes of other ranks are carried along."""
        if self._row == self._start.row:
            return self._start
        lanes = {block.lane: block.state_for(self._taken_from(block)) for block in self._blocks}
        return Position(self._start.epoch, self._row, lanes)

    def _taken_from(self, block: Block) -> int:
        return rows_before(self._row, block.lane, self._run.lanes)

    def counts(self) -> Counts:
        """Deliveries as of the last row taken; the rest as far as the lanes had read for it."""
        totals: Counts = {}
        for block in self._blocks:
            add_counts(totals, block.counts)
            add_counts(totals, block.delivered_before(self._taken_from(block)))
        return totals

    def close(self) -> None:
        self._rounds.close()
