"""One rule for every contender: tokens over the time from starting iteration to the last batch."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import psutil
import xxhash

from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BenchmarkError, Figures

Build = Callable[[], Iterable[Any]]

DIGESTED_BATCHES = 16

# Closing a loader can take long, and is not measured: the process is killed with its loader open.
_left_open: list[Any] = []


def tokens_in(batch: Any) -> int:
    return int(batch["input_ids"].numel())


def timed(build: Build, seconds: float = math.inf, size: Callable[[Any], int] = tokens_in) -> Figures:
    """Up to the first batch after `seconds`, or to the end. `build` is the set-up, which is not part of the rate.

    `cpu_ns` is the CPU time for each token, over all processes.
    """
    began = perf_counter()
    loader = build()
    cpu_s, started = _cpu_s(), perf_counter()
    _left_open.append(batches := iter(loader))
    tokens, first, last = 0, None, started
    for batch in batches:
        tokens, last = tokens + size(batch), perf_counter()
        if first is None:
            first = last
        elif last - started >= seconds:
            break
    if first in {None, last} or last - started < seconds < math.inf:
        raise BenchmarkError(f"the batches ended after {last - started:.1f} s")
    return {
        "rate": tokens / (last - started),
        "cpu_ns": (_cpu_s() - cpu_s) / tokens * 1e9,
        "tokens": tokens,
        "setup_s": started - began,
        "first_batch_s": first - started,
    }


def _cpu_s() -> float:
    return _over_processes(lambda process: sum(process.cpu_times()[:4]))  # user and system, its own and its children's


def bytes_read() -> float:
    return _over_processes(lambda process: process.io_counters().read_chars)


def _over_processes(used: Callable[[psutil.Process], float]) -> float:
    """Linux adds what a child has used to its parent's account once it has ended."""
    run, total = psutil.Process(), 0.0
    for process in (run, *run.children(recursive=True)):
        with suppress(psutil.Error):
            total += used(process)
    return total


def peer(build: Build, seconds: float, size: Callable[[Any], int] = tokens_in) -> Callable[[], Figures]:
    """A contender that is timed in a process of its own."""
    return lambda: isolated(lambda: timed(build, seconds, size))


def ours(build: Build, seconds: float = math.inf) -> Callable[[], Figures]:
    """The same with a digest of the first batches, to show that a setting changes no row."""

    def run() -> Figures:
        digest, batches = xxhash.xxh3_64(), 0

        def size(batch: Any) -> int:
            nonlocal batches
            batches += 1
            if batches <= DIGESTED_BATCHES:
                digest.update(batch["input_ids"].contiguous().numpy())
            return tokens_in(batch)

        figures = timed(build, seconds, size)
        return figures | ({"digest": digest.hexdigest()} if batches >= DIGESTED_BATCHES else {})

    return lambda: isolated(run)


def seconds_to_first_batch(build: Build) -> float:
    """With set-up."""
    began = perf_counter()
    _left_open.append(batches := iter(build()))
    next(batches)
    return perf_counter() - began
