"""For clients and locks that survive neither a fork nor a pickle."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value made on first use in each process."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._slots: dict[int, tuple[threading.Lock, list[T]]] = {}  # a parent's value is kept, never finalized

    def get(self) -> T:
        lock, slot = self._slots.setdefault(os.getpid(), (threading.Lock(), []))
        with lock:
            if not slot:
                slot.append(self._make())
            return slot[0]

    def discard(self, stale: T) -> None:
        lock, slot = self._slots[os.getpid()]
        with lock:
            if slot and slot[0] is stale:
                slot.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {"_make": self._make, "_slots": {}}


# Threads that import parts of one library at the same time can each meet the other's half-made module.
importing = PerProcess(threading.RLock)


def _forget_the_parents_event_loop() -> None:
    """fsspec 2025.3 keeps its loop after a fork, without the thread that ran it, so a request would wait for ever."""
    if (asyn := sys.modules.get("fsspec.asyn")) and hasattr(asyn, "reset_lock"):
        asyn.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_event_loop)
