"""Lanes in worker processes, each of which sends its blocks down a socket to the training process."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from streamdata.core.errors import ConfigError, StreamDataError, first_line
from streamdata.runtime.lanes import Position, Round
from streamdata.runtime.rounds import merged, threaded_rounds, threads_for
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

_LEAST_APART_BYTES = 1 << 14  # larger arrays are sent as they lie in memory, not copied into the pickle
_DYING_SECONDS = 5


@contextmanager
def worker_rounds(
    run: Run, shard: Shard, position: Position, *, workers: int, depth: int, context: Any
) -> Iterator[Iterator[Round]]:
    """The rank's rounds, which any one thread may read. Leaving the block ends the workers at once."""
    context = multiprocessing.get_context(context) if context is None or isinstance(context, str) else context
    lanes = shard.lanes(run.lanes)
    with ExitStack() as stack:
        groups = []
        for number in range(workers):
            own = lanes[number::workers]
            job = (run, shard, position, own, threads_for(len(own), workers), depth)
            groups.append(stack.enter_context(_worker(context, job)))
        yield merged(groups)


@contextmanager
def _worker(context: Any, job: tuple[Any, ...]) -> Iterator[Iterator[Round]]:
    if multiprocessing.current_process().daemon:
        raise ConfigError("loader: this process is itself a worker, and cannot start any. Use num_workers=0.")
    near, far = socket.socketpair()
    process, owner = context.Process(target=_work, args=(far, *job), name="streamdata", daemon=True), os.getpid()
    try:
        with far:
            process.start()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        near.close()
        raise ConfigError(
            f"The stream cannot be sent to a worker: {first_line(error)}. "
            "Define its functions at the top level of a module, or use num_workers=0."
        ) from None
    try:
        yield _received(near, process.pid)
    finally:
        if os.getpid() == owner:  # not a copy in a forked child
            process.kill()
            process.join(_DYING_SECONDS)


def _work(
    link: socket.socket, run: Run, shard: Shard, position: Position, lanes: list[int], threads: int, depth: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the job's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler that it set, to save a checkpoint say, must not run here
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    gc.freeze()  # or the collector would touch, and so copy, every object of the parent
    with suppress(ConnectionError):
        try:
            with threaded_rounds(run, shard, position, lanes, threads=threads, depth=depth) as rounds:
                for blocks in rounds:
                    _send(link, blocks)
            _send(link, None)
        except Exception as error:
            _send(link, _portable(error))


def _portable(error: Exception) -> Exception:
    """Neither tracebacks nor the errors of all libraries can be pickled."""
    if not isinstance(error, StreamDataError):
        return RuntimeError(f"A loader worker failed:\n{''.join(traceback.format_exception(error))}")
    if error.__cause__ is not None:  # a user's function failed
        error.add_note("".join(traceback.format_exception(error.__cause__)))
    return error


def _exit_with_parent() -> None:
    """A worker may be minutes into a retry when its job is killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        launcher = os.getppid()
        while parent.is_alive() and os.getppid() == launcher:
            parent.join(0.5)
        os._exit(1)


def _send(link: socket.socket, value: object) -> None:
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _LEAST_APART_BYTES):
            apart.append(buffer.raw())
        return small

    parts = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=stays_inside)), *apart]
    link.sendall(np.array([len(parts), *map(len, parts)], dtype=np.int64).data)
    for part in parts:
        link.sendall(part)


def _received(link: socket.socket, worker: int) -> Iterator[Round]:
    def read(size: int) -> Any:
        data, done = np.empty(size, dtype=np.uint8), 0
        while done < size:
            if not (count := link.recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
                raise RuntimeError(
                    f"A loader worker (process {worker}) ended without a word. If it printed no error, it was "
                    "killed, most often for lack of memory: use fewer workers, or a smaller shuffle buffer."
                )
            done += count
        return data

    with link:
        while True:
            sizes = read(8 * int(read(8).view(np.int64)[0])).view(np.int64)
            pickled, *buffers = map(read, sizes.tolist())
            if isinstance(value := pickle.loads(pickled, buffers=buffers), Exception):
                raise value
            if value is None:
                return
            yield value
