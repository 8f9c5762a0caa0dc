"""Lanes in worker processes, each of which sends its blocks down a socket to the training process."""

import atexit
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np

from streamdata.core.keyed import make_key
from streamdata.runtime.lanes.blocks import Round
from streamdata.runtime.lanes.by_value import Pickled
from streamdata.runtime.lanes.rounds import Job, merged, threaded_rounds
from streamdata.runtime.lanes.start_methods import received, start_worker
from streamdata.support.errors import ConfigError
from streamdata.support.log import hold_warnings
from streamdata.support.processes import portable, settle_in
from streamdata.support.threads import Prefetch

_LEAST_APART_BYTES = 1 << 14


def packed(value: object) -> list[memoryview]:
    """The bytes to send, in parts. Packing comes first, so that a value that cannot be pickled sends nothing."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _LEAST_APART_BYTES):
            apart.append(buffer.raw())
        return small

    parts = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=stays_inside)), *apart]
    return [np.array([len(parts), *map(len, parts)], dtype=np.int64).data, *parts]


def receive(link: socket.socket) -> Any:
    """The next value. Raises EOFError if the other end has gone."""
    count = int(_read(link, 8).view(np.int64)[0])
    pickled, *buffers = (_read(link, size) for size in _read(link, 8 * count).view(np.int64).tolist())
    return pickle.loads(pickled.data, buffers=buffers)


def _read(link: socket.socket, size: int) -> np.ndarray:
    data, done = np.empty(size, dtype=np.uint8), 0
    while done < size:
        if not (count := link.recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return data


_DYING_SECONDS = 2
_SOCKET_BYTES = 2 << 20  # a block that fits goes in one piece; the system may allow less


@contextmanager
def worker_rounds(job: Job, workers: int, context: Any) -> Iterator[Iterator[Round]]:
    """The rank's rounds, which any one thread may read. Leaving the block ends the workers at once."""
    if multiprocessing.current_process().daemon:
        raise ConfigError("loader: this process is itself a worker, and cannot start any. Use num_workers=0.")
    context = multiprocessing.get_context(context) if context is None or isinstance(context, str) else context
    workers = min(workers, len(job.lanes))
    with ExitStack() as stack:
        jobs = (job._replace(lanes=job.lanes[number::workers], processes=workers) for number in range(workers))
        started = [stack.enter_context(closing(_Worker(context, part))) for part in jobs]
        # A thread for each, after the last fork, so that the next round arrives while this one becomes batches.
        yield merged([stack.enter_context(closing(Prefetch(worker.rounds(), 1))) for worker in started])


class _Worker:
    """A process, as the training process sees it."""

    def __init__(self, context: Any, job: Job) -> None:
        self._link, far = socket.socketpair()
        self._link.settimeout(None)  # whatever `socket.setdefaulttimeout` says
        self._owner, self._notices = os.getpid(), job.run.notices
        try:
            with far:
                self._process = start_worker(context, _work, far, job)
        except BaseException:
            self._link.close()
            raise
        _workers.add(self)

    def rounds(self) -> Iterator[Round]:
        with self._link:
            while (message := self._next_message()) is not None:
                if isinstance(message, Exception):
                    raise message
                yield message

    def _next_message(self) -> Any:
        with suppress(EOFError):
            warnings, content = receive(self._link)
            for warning in warnings:
                self._notices.warn(warning)
            return content
        self._process.join(_DYING_SECONDS)
        code = self._process.exitcode or 0
        cause = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        remedy = "See what it printed, or use num_workers=0."
        if code == -signal.SIGKILL:
            remedy = "That is most often for lack of memory: use fewer workers, or a smaller shuffle buffer."
        raise RuntimeError(f"A loader worker (process {self._process.pid}) {cause}. {remedy}")

    def close(self) -> None:
        if os.getpid() == self._owner and self._process.exitcode is None:  # not a copy in a forked child
            self._process.kill()
            self._process.join(_DYING_SECONDS)


_workers: "weakref.WeakSet[_Worker]" = weakref.WeakSet()


@atexit.register
def _end_workers() -> None:
    # Before the threads that read from them are waited for.
    for worker in list(_workers):
        worker.close()


def _work(link: socket.socket, sent: Job | Pickled[Job]) -> None:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    if hasattr(os, "register_at_fork"):  # a helper that a user's function forks must not hide this process's death
        os.register_at_fork(after_in_child=link.close)
    with suppress(ConnectionError):
        for message in _messages(sent):
            for part in message:
                link.sendall(part)


def _messages(sent: Job | Pickled[Job]) -> Iterator[list[memoryview]]:
    """Rounds, and then None or an error, each with the warnings that came before it."""
    held = hold_warnings()

    def with_warnings(content: object) -> list[memoryview]:
        return packed(([held.popleft() for _ in range(len(held))], content))

    last: Exception | None = None
    try:
        job = received(sent)
        settle_in(make_key(job.run.seed, job.start.epoch, job.lanes[0]))
        with threaded_rounds(job) as rounds:
            yield from map(with_warnings, rounds)
    except Exception as error:
        last = portable(error)
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()  # the process may be killed as soon as it has said this
    yield with_warnings(last)
