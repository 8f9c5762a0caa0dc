"""The epoch that `Stream.set_epoch` names, in memory that a DataLoader's persistent workers share."""

import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any


class SharedEpoch:
    """`first` is the epoch of `with_epoch`. `set` counts from it, since accelerate begins by setting 0."""

    def __init__(self, first: int = 0, later: int = 0) -> None:
        self._first, self._shared = first, multiprocessing.RawArray("q", [later, 0])

    @property
    def number(self) -> int:
        return self._first + self.since_first

    @property
    def since_first(self) -> int:
        return int(self._shared[0])

    @property
    def times_set(self) -> int:
        return int(self._shared[1])

    def set(self, epoch: int) -> None:
        self._shared[:] = [epoch, self.times_set + 1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being started gets the same memory, and any other copy gets its own."""
        return SharedEpoch, (self._first, self._shared[0]), vars(self) if get_spawning_popen() else None
