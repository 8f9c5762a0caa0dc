"""Shares tasks among a process's cores, and among those ranks of its job that ask for the same ones."""

import multiprocessing
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, NamedTuple, TypeVar

from streamdata.support.errors import ConfigError
from streamdata.support.job_claims import Claim
from streamdata.support.job_store import job_store
from streamdata.support.log import Notices, Progress, hold_warnings, launched_as
from streamdata.support.processes import portable, settle_in
from streamdata.support.threads import Flag, available_cores

T = TypeVar("T")
R = TypeVar("R")

Work = Callable[[T, Callable[[float], None], Flag], R]  # a task, where to report how much of it is done, when to stop

_TICK_SECONDS = 0.1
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
        store, (rank, world_size) = job_store(), launched_as()
        self.claims = [Claim(store, f"{name}/{number}", _SILENCE_SECONDS) for number in range(count)]
        first = rank * count // world_size
        self._untried: deque[int] = deque([*range(first, count), *range(first)])
        self._with_others: deque[int] = deque()
        self.results: dict[int, R | Exception] = {}

    def take(self) -> int | None:
        """A task for this rank, if one is free. Of those that others have, only the first is watched."""
        while self._untried:
            if self.claims[number := self._untried.popleft()].take():
                return number
            self._with_others.append(number)
        return self._with_others.popleft() if self._with_others and self.claims[self._with_others[0]].take() else None

    def finish(self, number: int, result: R | Exception) -> None:
        self.results[number] = result
        self.claims[number].publish(pickle.dumps(result))

    def collect(self) -> None:
        """The results of others, up to the first that is not there."""
        while self._with_others and (result := self.claims[self._with_others[0]].result()) is not None:
            self.results[self._with_others.popleft()] = pickle.loads(result)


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
                while len(running) < cores and (number := board.take()) is not None:
                    running[pool.submit(do, number)] = number
                time.sleep(0 if running else _TICK_SECONDS)
                for future in futures.wait(running, _TICK_SECONDS, futures.FIRST_COMPLETED).done:
                    result, warnings = future.result()
                    board.finish(running.pop(future), result)
                    for warning in warnings:
                        notices.warn(warning)
                for number in running.values():
                    board.claims[number].keep_alive()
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
