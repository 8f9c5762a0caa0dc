"""Reading ahead, within one budget of threads and finished results for the whole process.

Work that finds no room is done by whoever needs it, when they need it. So none waits for room, however it is nested.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Generic, TypeVar

from streamdata.support.processes import PerProcess
from streamdata.support.threads import EXIT_GRACE_SECONDS, Stopped, pause, this_thread

T = TypeVar("T")
U = TypeVar("U")

MOST_THREADS = 32
MOST_HELD = 64  # results, most of them about 1 MiB of records
NOW = 0.0
_END: Any = object()


class _Job:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call, self.done, self.stopped = call, threading.Event(), threading.Event()
        self.value: Any = None
        self.failure: BaseException | None = None

    def run(self) -> None:
        try:
            self.value = self.call()
        except BaseException as error:
            self.failure = error
        self.done.set()


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may close a task at any point
        self.waiting: dict[_Job, float] = {}  # when each is due
        self.held: set[_Job] = set()
        self.running: set[_Job] = set()
        self.owner, self.closed = os.getpid(), False

    def submit(self, job: _Job, due: float) -> None:
        with self.lock:
            self.waiting[job] = due
            starting = list(iter(self._take, None))
        for first in starting:
            threading.Thread(target=self._work, args=([first],), name="streamdata", daemon=True).start()

    def _take(self) -> _Job | None:
        if self.closed or len(self.running) >= MOST_THREADS or not (waiting := self.waiting.copy()):
            return None
        job = min(waiting, key=waiting.__getitem__)
        if waiting[job] != NOW and len(self.held) >= MOST_HELD:
            return None
        self.waiting.pop(job, None)
        self.held.add(job)
        self.running.add(job)
        return job

    def _work(self, first: list[_Job]) -> None:
        job: _Job | None = first.pop()  # a thread keeps its arguments, and would keep the result with them
        while job is not None:
            this_thread.stopped = job.stopped
            job.run()
            with self.lock:
                self.running.remove(job)
                following = self._take()
            job = following


_pool = PerProcess(_Pool)


class Task(Generic[T]):
    """A call to make ahead of time. `due` is when it will be needed, by `time.monotonic`; `NOW` always has room."""

    def __init__(self, call: Callable[[], T], due: float) -> None:
        self._job, self._pool = _Job(call), _pool.get()
        self._pool.submit(self._job, due)

    @property
    def failed(self) -> bool:
        return self._job.failure is not None

    def result(self) -> T:
        job = self._job
        with self._pool.lock:
            unstarted = self._pool.waiting.pop(job, None) is not None
        if unstarted:
            job.run()
        while not job.done.wait(0.1):
            pause(0)
            if job.stopped.is_set():
                raise Stopped
        self._pool.held.discard(job)
        if job.failure is not None:
            raise job.failure
        value: T = job.value
        return value

    def close(self) -> None:
        if self._pool.owner == os.getpid():  # a forked child has no usable lock
            self._job.stopped.set()
            with self._pool.lock:
                self._pool.waiting.pop(self._job, None)
                self._pool.held.discard(self._job)

    __del__ = close


class Ahead(Generic[T]):
    """`items`, one ahead where there is room. Those that are used fastest get the room first."""

    def __init__(self, items: Iterator[T], *, urgent: bool = True) -> None:
        self._step: Callable[[], T] = partial(next, items, _END)
        self._last = time.monotonic()
        self._task: Task[T] | None = Task(self._step, NOW if urgent else self._last)

    def __iter__(self) -> "Ahead[T]":
        return self

    def __next__(self) -> T:
        if self._task is None or (item := self._task.result()) is _END:
            raise StopIteration
        before, self._last = self._last, time.monotonic()
        self._task = Task(self._step, 2 * self._last - before)
        return item

    def close(self) -> None:
        """Lets go of `items`, which ends a generator as soon as no thread is inside it."""
        if self._task is not None:
            self._task.close()
        self._task, self._step = None, lambda: _END


def flat_ahead(
    work: Callable[[T], Iterator[U]], tasks: Iterable[T], width: int, first_width: int | None = None
) -> Generator[U, None, None]:
    """The items of `work(task)` for each task in turn, while the next `width` tasks are already under way.

    From a smaller `first_width` it grows by one with each task that ends.
    """
    if width == 0:
        for task in tasks:
            yield from work(task)
        return
    running: deque[Ahead[U]] = deque()
    pending, failure, reach = iter(tasks), None, min(width, first_width or width)
    try:
        while True:
            try:
                while failure is None and len(running) <= reach:
                    running.append(Ahead(work(next(pending)), urgent=False))
            except Exception as error:
                failure = error
            if not running:
                break
            with closing(running.popleft()) as items:
                yield from items
            reach = min(width, reach + 1)
    finally:
        for waiting in running:
            waiting.close()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


@atexit.register
def _stop_jobs() -> None:
    # A daemon thread that is inside Arrow when the interpreter ends can abort the process.
    pool, deadline = _pool.get(), time.monotonic() + EXIT_GRACE_SECONDS
    with pool.lock:
        pool.closed, running = True, list(pool.running)
    for job in running:
        job.stopped.set()
    for job in running:
        job.done.wait(max(0.0, deadline - time.monotonic()))
