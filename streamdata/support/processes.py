"""What every worker process needs, whatever its work."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import psutil

from streamdata.support.errors import StreamDataError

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


def settle_in(seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler that it set, to save a checkpoint say, must not run here
    faulthandler.enable(file=2)
    _reopen_files()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    random.seed(seed := seed % (1 << 32))  # or all workers would draw the same numbers
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # the command line runs without it
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        torch.default_generator.manual_seed(seed)
    gc.freeze()  # or the collector would touch, and so copy, every object of the parent
    gc.set_threshold(50_000)  # records are made and dropped by the thousand, and hold no cycles


def _reopen_files() -> None:
    """Forked processes share the position in an open file, so a user's `seek` and `read` would get another's bytes."""
    if sys.platform == "linux":
        with suppress(psutil.Error, OSError):
            for file in (file for file in psutil.Process().open_files() if file.mode == "r" and file.fd > 2):
                with suppress(OSError), open(f"/proc/self/fd/{file.fd}", "rb", buffering=0) as reopened:
                    reopened.seek(file.position)
                    os.dup2(reopened.fileno(), file.fd, os.get_inheritable(file.fd))


def portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or as text alone if it does not survive pickling."""
    told = "".join(traceback.format_exception(error.__cause__ or error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"A loader worker failed:\n{told}")
    if error.__cause__ is not None or not isinstance(error, StreamDataError):
        copy.add_note(told)
    return copy


def _exit_with_parent() -> None:
    """A worker may be minutes into a retry when its job is killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        launcher = os.getppid()
        while parent.is_alive() and os.getppid() == launcher:
            parent.join(0.5)
        os._exit(1)
