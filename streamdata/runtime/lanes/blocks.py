"""A lane's rows for one rank, a round at a time. Row `g` of a run comes from lane `g % lanes`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streamdata.core.chunks import Chunk, Rows, Values, join
from streamdata.core.counts import Counts, FrozenCounts, summed
from streamdata.core.ragged import Indices
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.epochs import EpochSpan
from streamdata.runtime.lanes.sharding import Shard, blanked
from streamdata.runtime.lanes.spans import LaneSpan, SpanState, SpanTrail
from streamdata.runtime.run import Run
from streamdata.runtime.runner import Deliveries, as_dropped
from streamdata.support.threads import Flag


class Block(NamedTuple):
    """One lane's part of one round."""

    lane: int
    trail: SpanTrail
    numbers: Indices = np.zeros(0, np.int64)  # of the rank's rows in it
    content: Chunk | None = None  # those rows, as `Dense`, `Documents` or `Records`
    pieces: Deliveries = Deliveries.of(None)  # of the documents in those rows
    written: Sequence[Written] = ()
    columns: Values = {}  # noqa: RUF012 - never changed; what was kept of the record of each piece
    stage_seconds: np.ndarray = np.zeros(1)  # what making it took, as `StageClock` gives it


Round = list[Block]


def frozen(counts: Counts) -> FrozenCounts:
    """In one order and one type of number, so that a state that is loaded and saved again stays the same."""
    return tuple((key, float(amount)) for key, amount in sorted(counts.items()))


@dataclass(frozen=True)
class Position:
    """A place in a run: all rows before `row` have been handed out. It is cheap to make."""

    epoch: int = 0  # as `with_epoch` sets it
    row: int = 0
    given: dict[int, SpanState] = field(default_factory=dict)  # by lane, from a state that was loaded
    blocks: Sequence[Block] = ()  # of the round that `row` lies in or ends, to work out the states from
    earlier_epochs: FrozenCounts = ()  # the counts of the earlier loops over a stream without a length

    def states(self) -> dict[int, SpanState]:
        """Where each lane stands."""
        return self.given or {block.lane: block.trail.state_at(self.row) for block in self.blocks}

    def counts(self) -> Counts:
        return summed(*(counts.items() for counts in self.counts_by_lane().values()))

    def counts_by_lane(self) -> dict[int, Counts]:
        """The counts of each lane that has been run to here, or whose loaded state holds them."""
        loaded = {lane: dict(state.counts) for lane, state in self.given.items() if state.counts is not None}
        return loaded | {block.lane: block.trail.counts_at(self.row) for block in self.blocks}

    def start_of_epoch(self, epoch: int) -> "Position":
        """Where a stream without a length begins another loop, with the counts up to here."""
        return Position(epoch, earlier_epochs=frozen(summed(self.earlier_epochs, self.counts().items())))


class BlockMaker:
    """Runs one lane, and makes its block of each round: the rows that a rank gets, finished with their insertions."""

    def __init__(self, run: Run, lane: int, epoch: int, state: SpanState | None, stopped: Flag | None = None) -> None:
        self._run, self._lane, self._epoch = run, lane, epoch
        span = EpochSpan if run.timeline.epoch_starts else LaneSpan
        self.span = span(run, lane, epoch, state or SpanState(), stopped)
        self.ended = False

    def blocks(self, first: int, stop: int, shards: Sequence[Shard]) -> list[Block]:
        """For each of some ranks, this lane's part of the run's rows `first:stop`, where `first` is rank 0's."""
        run, world, tail = self._run, shards[0].world_size, shards[0].tail
        chunk, trail = self.span.read(first, stop)
        rows, wanted = 0 if chunk is None else len(chunk), run.timeline.rows_of_lane(self._lane, first, stop)
        self.ended = rows < len(wanted)
        short = -rows % world if self.ended else 0  # rows that a finite stream's last round lacks
        if short and tail == "drop":
            rows, short = rows + short - world, 0
            lost = trail.trails[0].deliveries.between(rows, rows + world).counts()
            trail = trail._replace(read=trail.read | as_dropped(lost, "tail"))
        if tail == "short":
            short = 0
        if self.ended and run.experiments:
            self._warn_of_insertions_from(first + rows)
        numbers = np.array(wanted[: rows + short], dtype=np.int64)
        ranks = (numbers - first) % world
        places = (np.flatnonzero(ranks == shard.rank) for shard in shards)
        return [self._block(trail, chunk, numbers, of_rank, rows, tail) for of_rank in places]

    def _block(
        self, trail: SpanTrail, chunk: Chunk | None, numbers: Indices, of_rank: Indices, rows: int, tail: str
    ) -> Block:
        if chunk is None or not len(of_rank):
            return Block(self._lane, trail)
        real = of_rank[of_rank < rows]
        parts = [chunk if len(real) == len(chunk) else chunk.pick(real)] if len(real) else []
        if len(real) < len(of_rank):
            again = (int(of_rank[-1]) - rows) % int(numbers[0] + rows)
            parts.append(self._repeated(again) if tail == "repeat" else blanked(chunk.slice(0, 1), self._run.program))
        content = join(parts)
        pieces = Deliveries.of(content)
        if not isinstance(content, Rows):
            return Block(self._lane, trail, numbers[of_rank], content, pieces, (), getattr(content, "columns", {}))
        # The filler of a finite stream gets no insertions, which must come exactly as often as the ledger says.
        dense, written = self._run.finish(content, numbers[real])
        return Block(self._lane, trail, numbers[of_rank], dense, pieces, written, content.pieces.columns)

    def _warn_of_insertions_from(self, row: int) -> None:
        """A stream without a length learns it only at its end."""
        if lost := self._run.plan.count_reaching_past(end := self._run.timeline.token_of(row)):
            message = f"The stream ends at token {end}, so {lost} insertion(s) will never be trained on whole."
            self._run.notices.warn(message)

    def _repeated(self, row: int) -> Chunk:
        with closing(LaneSpan(self._run, 0, self._epoch, SpanState(), None)) as again:
            chunk = again.read(row, row + 1)[0]
        assert chunk is not None
        return chunk

    def close(self) -> None:
        self.span.close()
