"""A lane's rows for one rank, a round at a time. Row `g` of a run comes from lane `g % lanes`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import Chunk, Documents, Rows, join
from streamdata.core.counts import Counts, summed
from streamdata.core.ragged import Indices
from streamdata.core.timeline import Timeline
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.runner import LaneRunner, LaneState, Trail
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.run import Run


class Block(NamedTuple):
    """One lane's part of one round."""

    lane: int
    trail: Trail
    numbers: Indices = np.zeros(0, np.int64)  # of the rank's rows in it
    content: Chunk | None = None  # those rows, as `Dense`, `Documents` or `Records`
    written: Sequence[Written] = ()


Round = list[Block]


@dataclass(frozen=True)
class Position:
    """A place in a run: all rows before `row` have been handed out. It is cheap to make."""

    epoch: int = 0
    row: int = 0
    given: dict[int, LaneState] = field(default_factory=dict)
    blocks: Sequence[Block] = ()  # of the round that `row` lies in or ends, to work out the states from

    def states(self, timeline: Timeline) -> dict[int, LaneState]:
        return self.given or {
            lane: trail.after(timeline.lane_row(self.row, lane) - trail.start.row) for lane, trail, *_ in self.blocks
        }

    def counts(self, timeline: Timeline) -> Counts:
        """Deliveries up to this place; the rest as far as the lanes had read for it."""
        states = Position(self.epoch, self.row, {}, self.blocks).states(timeline).values()
        return summed(*(block.trail.counts.items() for block in self.blocks), *(state.delivered for state in states))


class BlockMaker:
    def __init__(self, run: Run, lane: int, start: Position, stopped: threading.Event | None = None) -> None:
        self._run, self._lane, self._epoch = run, lane, start.epoch
        state = start.states(run.timeline).get(lane)
        self.runner = LaneRunner(run.program.root, run.lane(lane, start.epoch, stopped), state)
        self.ended = False

    def skip_to(self, row: int) -> Iterator[int]:
        return self.runner.skip_to(self._run.timeline.lane_row(row, self._lane))

    def block(self, first: int, stop: int, shard: Shard) -> Block:
        """This lane's part of the run's rows `first:stop`, where `first` is rank 0's."""
        run, world = self._run, shard.world_size
        sum(self.skip_to(first))
        wanted = max(0, run.timeline.lane_row(stop, self._lane) - self.runner.state.row)
        chunk, trail = self.runner.read(wanted)
        self.ended, rows = trail.rows < wanted, trail.rows
        short = -rows % world if self.ended else 0  # rows that the last round lacks
        if short and shard.tail == "drop":
            rows, short = rows + short - world, 0
            lost = trail.deliveries.between(rows, trail.rows).dropped("tail")
            trail = trail._replace(counts=trail.counts | lost)
        if self.ended and run.experiments:
            self._warn_of_insertions_from(trail.start.row + rows)
        numbers = (trail.start.row + np.arange(rows + short)) * run.lanes + self._lane
        own = np.flatnonzero((numbers - first) % world == shard.rank)
        if chunk is None or not len(own):
            return Block(self._lane, trail)
        parts: list[Any] = []
        written: list[Written] = []
        if len(real := own[own < rows]):
            parts.append(chunk if len(real) == len(chunk) else chunk.pick(real))
            if isinstance(chunk, Rows):
                parts[0], written = run.finish(parts[0], numbers[real])
        if len(real) < len(own):
            # Without insertions, which must be trained on exactly as often as the ledger says.
            filler = self._filler(chunk, int(own[-1]) - rows, shard)
            parts.append(run.require_rows("pad").padded(filler) if isinstance(filler, Rows) else filler)
        return Block(self._lane, trail, numbers[own], join(parts), written)

    def _warn_of_insertions_from(self, row: int) -> None:
        """A stream without a length learns it only at its end."""
        if lost := self._run.plan.count_reaching_past(end := self._run.timeline.token_of(row)):
            message = f"The stream ends at token {end}, so {lost} insertion(s) will never be trained on whole."
            self._run.notices.warn(message)

    def _filler(self, last: Chunk, index: int, shard: Shard) -> Chunk:
        """The `index`-th row past the end of a finite stream."""
        program = self._run.program
        if shard.tail == "repeat":
            with closing(LaneRunner(program.root, self._run.lane(0, self._epoch))) as again:
                sum(again.skip_to(index % self.runner.state.row))
                return again.read(1)[0] or last
        if isinstance(last, Documents):
            return program.root.collator.blank(last, program.padding_id)
        assert isinstance(last, Rows)
        return Rows(last.pieces.slice(0, 0), np.zeros(2, np.int64))

    def close(self) -> None:
        self.runner.close()
