"""Puts the lanes' blocks back in order, and knows at every row where each lane stands."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import Chunk, join, pool
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.lanes.rounds import Job, threaded_rounds
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.lanes.workers import worker_rounds
from streamdata.runtime.loading.kept_rounds import KeptRounds
from streamdata.runtime.loading.origins import with_source_ids
from streamdata.runtime.loading.passed_places import BookmarkKeeper
from streamdata.runtime.program.length import Steps
from streamdata.runtime.rehearsal.rehearse import first_state
from streamdata.runtime.run import Run


class Feed:
    """One rank's rows from a position on."""

    def __init__(self, job: Job, rounds: Iterator[Round]) -> None:
        self._world_size = job.shards[0].world_size
        self._job, self._rounds, self._row = job, rounds, job.start.row
        self._blocks: Round = []
        self._rows: Any = None  # of the round in hand, lane after lane
        self._order = np.zeros(0, dtype=np.int64)
        self._used = 0
        self._written: dict[int, list[Written]] = {}  # by the index of their row in the round
        self.written: list[Written] = []  # into the rows last taken
        self.blocks: Round = []  # that those rows are from
        self.stage_seconds = np.zeros(len(list(job.run.program.root.walk())))  # of all rounds so far

    @property
    def position(self) -> Position:
        """After the last row taken. Until the run moves on, the lanes of other ranks are carried along."""
        start = self._job.start
        given = start.given if self._row == start.row else {}
        return Position(start.epoch, self._row, given, self._blocks, start.earlier_epochs)

    @property
    def in_hand(self) -> int:
        """How many rows can be taken without waiting for another round."""
        return len(self._order) - self._used

    def take(self, count: int) -> Chunk | None:
        """The next `count` rows, fewer at the end, and then None."""
        parts: list[Chunk] = []
        taken, self.written, self.blocks = 0, [], []
        while taken < count and (self.in_hand or self._load()):
            stop = min(len(self._order), self._used + count - taken)
            parts.append(self._rows.pick(self._order[self._used : stop]))
            self.blocks = self.blocks + self._blocks if self.blocks else self._blocks
            if self._written:
                self.written += [
                    written for index in range(self._used, stop) for written in self._written.get(index, ())
                ]
            taken, self._used = taken + stop - self._used, stop
        self._row += taken * self._world_size
        return join(parts) if parts else None

    def take_from_one_round(self, most: int) -> Chunk | None:
        return self.take(min(most, self.in_hand)) if self.in_hand or self._load() else None

    def _load(self) -> bool:
        for blocks in self._rounds:
            self._blocks = [block._replace(content=None) for block in blocks]
            self.stage_seconds = sum((block.stage_seconds for block in blocks), self.stage_seconds)
            if filled := [block for block in blocks if block.content is not None]:
                numbers = np.concatenate([block.numbers for block in filled])
                self._rows, self._order, self._used = pool([block.content for block in filled]), np.argsort(numbers), 0
                self._written, first = {}, int(numbers.min()) + self._job.run.timeline.first_row
                for written in (written for block in filled for written in block.written):
                    self._written.setdefault((written.row - first) // self._world_size, []).append(written)
                return True
        return False


class Supply(NamedTuple):
    """How a rank comes by its rows."""

    workers: int = 0  # processes; 0 runs the lanes on threads
    depth: int = 2  # how many rounds to keep ready
    context: Any = None  # of multiprocessing
    relay: bool = False
    group: Any = None
    source_ids: bool = False
    keeps_bookmarks: bool = False
    memory: KeptRounds | None = None  # for a stream that is validated on


@contextmanager
def open_feed(run: Run, shard: Shard, start: Position, supply: Supply = Supply()) -> Iterator[Feed]:  # noqa: B008
    """Starts the rank's lanes. Leaving the block stops them."""
    run.prepare()
    if not run.length and not start.states():
        first_state(run, start.epoch, 0)  # here, so that it is kept when the workers are gone
    hosted = job = Job(run, [shard], start, shard.lanes(run.lanes), supply.depth)
    with ExitStack() as stack:
        if supply.relay:
            from streamdata.runtime.lanes import relay  # it needs torch

            hosted = relay.hosted_job(job)
        rounds: Iterator[Round] = iter(())
        if supply.memory and (recalled := supply.memory.recall(hosted)):
            rounds = recalled
        elif hosted.lanes:
            started = (
                worker_rounds(hosted, supply.workers, supply.context) if supply.workers else threaded_rounds(hosted)
            )
            rounds = stack.enter_context(started)
            rounds = supply.memory.keeping(hosted, rounds) if supply.memory else rounds
        if supply.relay:
            rounds = stack.enter_context(relay.relayed(job, rounds, supply.group))
        if supply.keeps_bookmarks and isinstance(run.length, Steps) and run.length.bookmarks:
            keeper = stack.enter_context(closing(BookmarkKeeper(run, start.epoch, shard.hosted_lanes(run.lanes))))
            rounds = map(keeper.note, rounds)
        if supply.source_ids:
            rounds = ([with_source_ids(run, block) for block in blocks] for blocks in rounds)
        yield Feed(job, rounds)
