"""One rule for every contender: tokens over the time from starting iteration to the last batch."""

import math
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import xxhash

from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BenchmarkError, Figures

Build = Callable[[], Iterable[Any]]

DIGESTED_BATCHES = 64

# Closing a loader can take long, and is not measured: the process is killed with its loader open.
_left_open: list[Any] = []


def tokens_in(batch: Any) -> int:
    return int(batch["input_ids"].numel())


def timed(build: Build, seconds: float = math.inf, size: Callable[[Any], int] = tokens_in) -> Figures:
    """Up to the first batch after `seconds`. `build` is the set-up: it lists files and loads the tokenizer."""
    began = perf_counter()
    loader = build()
    started = last = perf_counter()
    _left_open.append(batches := iter(loader))
    tokens, waits = 0, []
    for batch in batches:
        now = perf_counter()
        waits.append(now - last)
        tokens, last = tokens + size(batch), now
        if now - started >= seconds and len(waits) > 1:
            break
    if not tokens or last - started < seconds < math.inf:
        raise BenchmarkError(f"the batches ended after {last - started:.1f} s")
    return {
        "rate": tokens / (last - started),
        "tokens": tokens,
        "total_s": last - started,
        "setup_s": started - began,
        "first_batch_s": waits[0],
        "longest_wait_s": max(waits[1:], default=0.0),
    }


def timed_with_digest(build: Build, seconds: float) -> Figures:
    """Adds a digest of the first batches, to show that a setting changes no row."""
    digest, batches = xxhash.xxh3_64(), 0

    def size(batch: Any) -> int:
        nonlocal batches
        batches += 1
        if batches <= DIGESTED_BATCHES:
            digest.update(batch["input_ids"].contiguous().numpy())
        return tokens_in(batch)

    figures = timed(build, seconds, size)
    return figures | ({"digest": digest.hexdigest()} if batches >= DIGESTED_BATCHES else {})


def compared(changed: Build, plain: Build, seconds: float) -> Figures:
    """Two runs of each, in an order in which a machine whose speed drifts treats both alike.

    The wait for the first batch is left out, as it would hide a part of the difference in runs this short.
    """
    order = changed, plain, plain, changed
    runs = [isolated(lambda build=build: timed(build, seconds)) for build in order]
    rates = [run["tokens"] / (run["total_s"] - run["first_batch_s"]) for run in runs]
    return {"rate": (rates[0] + rates[3]) / 2, "plain_rate": (rates[1] + rates[2]) / 2}


def first_batch(loader: Iterable[Any]) -> Any:
    _left_open.append(batches := iter(loader))
    return next(batches)
