"""One rule for every contender: tokens over the time from starting iteration to the last batch."""

import statistics
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from benchmarks.settings import BenchmarkError, Figures


def tokens_in(batch: Any) -> int:
    return int(batch["input_ids"].numel())


def timed(build: Callable[[], Iterable[Any]], size: Callable[[Any], int] = tokens_in) -> Figures:
    """`build` is the set-up: it lists files and loads the tokenizer."""
    began = perf_counter()
    batches = build()
    started = first = last = perf_counter()
    tokens = first_tokens = 0
    for batch in batches:
        last = perf_counter()
        tokens += size(batch)
        if not first_tokens:
            first, first_tokens = last, tokens
    if not tokens:
        raise BenchmarkError("no batch came")
    figures = {
        "tokens": tokens,
        "setup_s": started - began,
        "first_batch_s": first - started,
        "total_s": last - started,
        "rate": tokens / (last - started),
    }
    return figures | ({"rate_after_first": (tokens - first_tokens) / (last - first)} if last > first else {})


def medians(runs: list[Figures]) -> Figures:
    numbers = [key for key, value in runs[0].items() if isinstance(value, float)]
    middle = {key: statistics.median(run[key] for run in runs if key in run) for key in numbers}
    return runs[0] | middle | {"runs": runs}
