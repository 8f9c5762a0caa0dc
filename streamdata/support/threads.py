"""Work ahead of a consumer, on daemon threads, so that a stalled read never holds up an exit."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")

EXIT_GRACE_SECONDS = 3.0

this_thread = threading.local()  # a background thread has `stopped`, which is set when its work is no longer wanted


class Stopped(BaseException):
    """Unwinds work whose consumer has gone."""


class _Producer(threading.Thread, Generic[T]):
    def __init__(self, items: Iterator[T], depth: int, stopped: threading.Event) -> None:
        super().__init__(name="streamdata", daemon=True)
        self._items, self._depth = items, depth
        self.stopped = stopped
        self.changed = threading.Condition()
        self.ready: deque[T] = deque()
        self.failure: BaseException | None = None
        self.finished = False
        self.owner = os.getpid()

    def run(self) -> None:
        this_thread.stopped = self.stopped
        try:
            for item in self._items:
                with self.changed:
                    self.ready.append(item)
                    self.changed.notify_all()
                    self.changed.wait_for(lambda: len(self.ready) < self._depth or self.stopped.is_set())
                if self.stopped.is_set():
                    break
        except BaseException as error:
            self.failure = error
        finally:
            if isinstance(self._items, Generator):
                self._items.close()
            with self.changed:
                self.finished = True
                self.changed.notify_all()

    def stop(self) -> None:
        # A forked child has neither the thread nor a usable lock, and at exit every producer is stopped already.
        if not self.stopped.is_set() and self.owner == os.getpid():
            self.stopped.set()
            with self.changed:
                self.changed.notify_all()


_producers: "weakref.WeakSet[_Producer[object]]" = weakref.WeakSet()


class Prefetch(Generic[T]):
    """Runs `items` on a thread, at most `depth` ahead. Its error is raised here, after the items before it."""

    def __init__(self, items: Iterator[T], depth: int, stopped: threading.Event | None = None) -> None:
        self._producer = _Producer(items, depth, stopped or threading.Event())
        _producers.add(self._producer)  # type: ignore[arg-type]
        self._producer.start()

    def __iter__(self) -> "Prefetch[T]":
        return self

    def __next__(self) -> T:
        producer = self._producer
        with producer.changed:
            producer.changed.wait_for(lambda: producer.ready or producer.finished or producer.stopped.is_set())
            if producer.ready:
                producer.changed.notify_all()
                return producer.ready.popleft()
        if producer.stopped.is_set():
            raise Stopped
        raise producer.failure or StopIteration

    def close(self) -> None:
        self._producer.stop()

    __del__ = close


def pause(seconds: float) -> None:
    """Sleep, but give up at once on a background thread whose consumer has gone."""
    if (stopped := getattr(this_thread, "stopped", None)) is None:
        time.sleep(seconds)
    elif stopped.wait(seconds):
        raise Stopped


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@atexit.register
def _stop_producers() -> None:
    # A daemon thread that is inside Arrow or a tokenizer when the interpreter ends can abort the process.
    producers = list(_producers)
    for producer in producers:
        producer.stop()
    deadline = time.monotonic() + EXIT_GRACE_SECONDS
    for producer in producers:
        if producer.is_alive():
            producer.join(max(0.0, deadline - time.monotonic()))


class Flag(Protocol):
    def is_set(self) -> bool: ...
