"""A stream iterated row by row, as a plain DataLoader does, and the ways in which that can go wrong."""

import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import get_worker_info

from streamdata.core.errors import ConfigError
from streamdata.core.log import Notices, launched_as
from streamdata.runtime import state as states
from streamdata.runtime.batches import Batch, as_items, rows_at_once
from streamdata.runtime.feed import Feed, Place
from streamdata.runtime.lanes import Position
from streamdata.runtime.rounds import threaded_rounds
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

_SHARDING_WRAPPERS = {"IterableDatasetShard", "DataLoaderDispatcher", "DataLoaderShard"}
_notices = Notices()


class StreamIterator:
    """Has `state_dict` and `load_state_dict`, so torchdata's StatefulDataLoader resumes it without replaying."""

    _stretches: Iterator[tuple[deque[Batch], Place]] | None
    _items: deque[Batch]
    _place: Place  # after the last of the items

    def __init__(self, run: Run, shard: Shard, epoch: int, *, idle: bool = False) -> None:
        self._run, self._shard, self._idle = run, shard, idle
        self._move(Position(epoch))

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> Batch:
        if self._idle:
            raise StopIteration
        if not self._items:
            self._stretches = self._stretches or _stretches(self._run, self._shard, self._place.start)
            self._items, self._place = next(self._stretches)
        return self._items.popleft()

    def state_dict(self) -> states.StateDict:
        if self._idle:
            return {}
        place = self._place._replace(row=self._place.row - len(self._items) * self._shard.world_size)
        return states.save(self._run, self._shard, place.position(self._run.lanes))

    def load_state_dict(self, state_dict: states.StateDict) -> None:
        if not self._idle:
            self._run, start = states.load(self._run, self._shard, 1, state_dict)
            self._move(start)

    def _move(self, start: Position) -> None:
        self._stretches, self._items, self._place = None, deque(), Place.at(start)


def _stretches(run: Run, shard: Shard, start: Position) -> Iterator[tuple[deque[Batch], Place]]:
    run.prepare()
    with threaded_rounds(run, shard, start) as rounds:
        feed = Feed(run, shard, start, rounds)
        while (content := feed.take_from_one_round(rows_at_once(run))) is not None:
            yield deque(as_items(content, run)), feed.place


def iterate(run: Run, shard: Shard | None, epoch: int, *, sent_by_accelerate: bool) -> StreamIterator:
    worker = get_worker_info()
    # Each worker of a plain DataLoader builds whole batches, so splitting rows among them would move rows across steps.
    if worker is not None and worker.id > 0:
        return StreamIterator(run, shard or Shard(), epoch, idle=True)
    if worker is not None and worker.num_workers > 1:
        _notices.warn("In a plain DataLoader only the first worker runs a stream. To use more, call stream.loader().")
    accelerated = sent_by_accelerate or called_by_accelerate()
    if shard is not None and shard.world_size > 1 and accelerated:
        raise ConfigError(
            "This stream is sharded, and accelerate would shard it again and lose rows. "
            "Hand over the stream without shard(), or use stream.loader() or streamdata.Trainer."
        )
    if shard is None and not accelerated and (world_size := launched_as()[1]) > 1:
        _notices.warn(
            f"This stream is not sharded, so all {world_size} ranks see the same rows. "
            "Use stream.loader() or stream.shard(); if it is meant, say stream.shard(0, 1)."
        )
    return StreamIterator(run, shard or Shard(), epoch)


def called_by_accelerate() -> bool:
    """accelerate splits an iterable data set among ranks without telling it, so the call stack is the only sign."""
    frame: FrameType | None = sys._getframe() if "accelerate.data_loader" in sys.modules else None
    while frame is not None:
        in_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if in_accelerate and frame.f_code.co_qualname.partition(".")[0] in _SHARDING_WRAPPERS:
            return launched_as()[1] > 1
        frame = frame.f_back
    return False
