"""The epoch that `Stream.set_epoch` names, in memory that a DataLoader's persistent workers share."""

import json
import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any

import msgspec

from streamdata.runtime.states.format import StateDict, combine, lane_texts, sealed, unpacked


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


def marked_as_ended(state: StateDict) -> StateDict:
    lanes = {lane: unpacked(text, msgspec.Raw) for lane, text in lane_texts(state).items()}
    return sealed(state["epoch"], state["row"], state["step"], json.loads(state["run"]) | {"ended": True}, lanes)


def has_ended(given: Any) -> bool:
    return "ended" in json.loads(combine(given)["run"])
