"""Shares tasks among a process's cores, and among those ranks of its job that ask for the same ones."""

import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, NamedTuple, TypeVar

from streamdata.support.errors import ConfigError
from streamdata.support.job_store import job_key, job_store
from streamdata.support.log import Notices, Progress, hold_warnings, launched_as
from streamdata.support.processes import portable, settle_in
from streamdata.support.threads import Flag, available_cores

T = TypeVar("T")
R = TypeVar("R")

Work = Callable[[T, Callable[[float], None], Flag], R]  # a task, where to report how much of it is done, when to stop

_TICK_SECONDS = 0.1
_VALUE_BYTES = 4 << 20  # torch's store drops a client that sets more than 8 MiB
_SILENCE_SECONDS = 120  # after which another rank's task is taken over


class _Shop(NamedTuple):
    work: Work[Any, Any]
    tasks: Sequence[Any]
    done: Any  # the share of each task
    stopped: Any

    def do(self, number: int) -> Any:
        try:
            return self.work(self.tasks[number], lambda share: self.done.__setitem__(number, share), self.stopped)
        except Exception as error:
            return portable(error)


_shop: _Shop  # in a worker


def _open_shop(shop: _Shop) -> None:
    global _shop
    _shop = shop
    settle_in(os.getpid())


def _do_in_worker(number: int) -> tuple[Any, list[str]]:
    warnings = hold_warnings()
    return _shop.do(number), list(warnings)


class _Board(Generic[R]):
    """Who does which task. Nothing here waits for a rank that has not asked."""

    def __init__(self, name: str, count: int) -> None:
        self._store, self._name = job_store(), job_key(name)
        rank, world_size = launched_as()
        first = rank * count // world_size
        self.open: list[int] = [*range(first, count), *range(first)]
        self._others: dict[int, tuple[int, float]] = {}  # each task's last sign of life, and when it was seen
        self.results: dict[int, R | Exception] = {}

    def claim(self) -> int | None:
        while self.open:
            number = self.open.pop(0)
            if self._store is None or self._store.add(f"{self._name}/{number}/claims", 1) == 1:
                return number
            self._others[number] = (-1, time.monotonic())
        # Only the first of the others' tasks is watched.
        silent = [
            n for n, (life, seen) in self._others.items() if life >= 0 and time.monotonic() - seen > _SILENCE_SECONDS
        ]
        return silent[0] if silent else None

    def working_on(self, number: int) -> None:
        self._others.pop(number, None)
        if self._store is not None:
            self._store.add(f"{self._name}/{number}/life", 1)

    def finish(self, number: int, result: R | Exception) -> None:
        self.results[number] = result
        if self._store is not None:
            data, own = pickle.dumps(result), f"{self._name}/{number}/from-{launched_as()[0]}"
            keys = {f"{own}/{start}": start for start in range(0, len(data), _VALUE_BYTES)}
            for key, start in keys.items():
                self._store.set(key, data[start : start + _VALUE_BYTES])
            self._store.set(f"{self._name}/{number}", pickle.dumps(list(keys)))

    def collect(self) -> None:
        """The results of others, up to the first that is not there."""
        for number, (life, _) in list(self._others.items()):
            if not self._store.check([f"{self._name}/{number}"]):
                if (now := self._store.add(f"{self._name}/{number}/life", 0)) != life:
                    self._others[number] = (now, time.monotonic())
                break
            keys = pickle.loads(self._store.get(f"{self._name}/{number}"))
            self.results[number] = pickle.loads(b"".join(map(self._store.get, keys)))
            del self._others[number]


def spread(name: str, work: Work[T, R], tasks: Sequence[T], progress: Progress, *, heavy: bool = True) -> list[R]:
    """The result of each task. `name` must tell these tasks from all others. Light ones run on a thread."""
    cores = min(len(tasks), max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)))
    forks = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    board, notices, running = _Board[R](name, len(tasks)), Notices(), dict[futures.Future[Any], int]()
    pool: futures.Executor
    if heavy and forks and cores > 1:
        context = multiprocessing.get_context("fork")
        shop = _Shop(work, tasks, context.RawArray("d", len(tasks)), context.Event())
        pool, do = futures.ProcessPoolExecutor(cores, context, _open_shop, (shop,)), _do_in_worker
    else:
        shop, cores = _Shop(work, tasks, [0.0] * len(tasks), threading.Event()), 1
        pool, do = futures.ThreadPoolExecutor(1), lambda number: (shop.do(number), [])
    with pool:
        try:
            while len(board.results) < len(tasks):
                while len(running) < cores and (number := board.claim()) is not None:
                    board.working_on(number)
                    running[pool.submit(do, number)] = number
                time.sleep(0 if running else _TICK_SECONDS)
                for future in futures.wait(running, _TICK_SECONDS, futures.FIRST_COMPLETED).done:
                    result, warnings = future.result()
                    board.finish(running.pop(future), result)
                    for warning in warnings:
                        notices.warn(warning)
                for number in running.values():
                    board.working_on(number)
                board.collect()
                if failure := next((one for one in board.results.values() if isinstance(one, Exception)), None):
                    raise failure
                progress(len(board.results) + sum(shop.done[number] for number in running.values()), len(tasks))
        except BaseException as error:
            if isinstance(error, BrokenProcessPool):
                error = RuntimeError("A worker died, most often for lack of memory. Use fewer cores, with taskset.")
            for number in running.values():  # or other ranks would wait for these
                board.finish(number, portable(error) if isinstance(error, Exception) else RuntimeError("Interrupted."))
            raise error
        finally:
            shop.stopped.set()
    return [board.results[number] for number in range(len(tasks))]  # type: ignore[misc]


def own_part(tasks: Sequence[T], part: int, parts: int) -> Sequence[T]:
    if part >= parts:
        raise ConfigError(f"--part {part} is not among {parts} part(s), which count from 0. Raise --parts.")
    return tasks[part::parts]
