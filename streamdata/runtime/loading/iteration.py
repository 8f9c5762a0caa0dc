"""A stream iterated row by row, as a plain DataLoader does, and the ways in which that can go wrong."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from torch.utils.data import get_worker_info

from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.lanes.sharding import Shard, warn_of_repeated_work
from streamdata.runtime.loading.accelerate_support import Caller
from streamdata.runtime.loading.batches import Batch, as_items, rows_at_once
from streamdata.runtime.loading.feed import Supply, open_feed
from streamdata.runtime.loading.isolation import isolated_row
from streamdata.runtime.loading.kept_rounds import KeptRounds, kept_rounds_of
from streamdata.runtime.run import Run
from streamdata.runtime.states import resume as resuming
from streamdata.runtime.states.format import StateDict
from streamdata.support.errors import ConfigError
from streamdata.support.log import Notices

_notices = Notices()


class StreamIterator:
    """Has `state_dict` and `load_state_dict`, so torchdata's StatefulDataLoader resumes it without replaying."""

    def __init__(self, run: Run, shard: Shard, epoch: int, *, idle: bool = False) -> None:
        self._run, self._shard, self._idle = run.up_to_date(), shard, idle
        self._memory = kept_rounds_of(run, shard) if run.validates else None
        self._stretches: Iterator[tuple[deque[Batch], Position]] | None = None
        self._items: deque[Batch] = deque()
        self._position = Position(epoch)  # after the last of the items

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> Batch:
        if self._idle:
            raise StopIteration
        if not self._items:
            # A generator that has raised is spent, and would pass for the end of the stream.
            stretches = self._stretches or _stretches(self._run, self._shard, self._position, self._memory)
            self._stretches = None
            stretch = next(stretches, None)
            self._stretches = stretches
            if stretch is None:
                raise StopIteration
            self._items, self._position = stretch
        item, rows = self._items.popleft(), self._run.program.rows
        return isolated_row(item) if rows and rows.isolate else item

    def state_dict(self) -> StateDict:
        row = self._position.row - len(self._items) * self._shard.world_size
        return {} if self._idle else resuming.save(self._run, self._shard, replace(self._position, row=row))

    def load_state_dict(self, state_dict: StateDict) -> None:
        if not self._idle:
            self._run, self._position = resuming.load(
                self._run, state_dict, self._shard.lanes(self._run.lanes), self._shard.world_size
            )
            self._stretches, self._items = None, deque()


def _stretches(
    run: Run, shard: Shard, start: Position, memory: KeptRounds | None
) -> Iterator[tuple[deque[Batch], Position]]:
    with open_feed(run, shard, start, Supply(keeps_bookmarks=True, memory=memory)) as feed:
        while (content := feed.take_from_one_round(rows_at_once(run))) is not None:
            yield deque(as_items(content, run)), feed.position


def iterate(run: Run, shard: Shard | None, epoch: int, caller: Caller) -> StreamIterator:
    worker = get_worker_info()
    # Each worker of a plain DataLoader builds whole batches, so splitting rows among them would move rows across steps.
    if worker is not None and worker.id > 0:
        return StreamIterator(run, shard or Shard(), epoch, idle=True)
    if worker is not None and worker.num_workers > 1:
        _notices.warn("In a plain DataLoader only the first worker runs a stream. To use more, call stream.loader().")
    warn_of_repeated_work(run, shard or Shard())
    _check_caller(run, shard, caller)
    return StreamIterator(run, shard or Shard(), epoch)


def _check_caller(run: Run, shard: Shard | None, caller: Caller) -> None:
    several = caller.world_size > 1
    if several and caller.accelerate and shard is not None and shard.world_size > 1:
        raise ConfigError(
            "This stream is sharded, and accelerate would shard it again and lose rows. "
            "Hand over the stream without shard(), or use stream.loader() or streamdata.Trainer."
        )
    if several and not caller.accelerate and shard is None:
        raise ConfigError(
            f"This stream is not sharded, so all {caller.world_size} ranks would get the same rows. Iterate "
            "stream.shard() or stream.loader(). If this rank is meant to have every row, say stream.shard(0, 1)."
        )
    if not (run.program.rows and run.program.rows.isolate):
        return
    if caller.plain_trainer:
        raise ConfigError(
            "transformers' own Trainer does not make sure that the documents of pack(isolate=True) stay apart. "
            "Use streamdata.Trainer, or put streamdata.TrainerMixin first among your trainer's bases."
        )
    if several and caller.dispatches:
        raise ConfigError(
            "accelerate cannot dispatch the use_cache=False that keeps the documents of pack(isolate=True) apart. "
            "Prepare stream.loader() in place of the DataLoader, or set dispatch_batches=False."
        )
