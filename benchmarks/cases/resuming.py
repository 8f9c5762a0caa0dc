"""Going on from a state: the same stream by `load_state_dict`, and a changed one by `continue_from`."""

import json
from collections import deque
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Any

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases.pipeline import batches, documents, rows
from benchmarks.cases.workloads import Workload
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import first_batch
from benchmarks.settings import BATCH_SIZE, CORES, LANES, LENGTH, BenchmarkError, Figures

TOKENS = 400_000_000  # most of one pass
PERCENTS = 10, 90
CONTINUATIONS, CHAIN_LIMIT_S = 100, 900


def from_states(work: Workload, bench: Bench) -> Figures:
    """From after the imports to the first batch, so building the stream and loading the tokenizer count."""
    steps = bench.steps(TOKENS)

    def checkpoints() -> dict[int, tuple[str, list[Any]]]:
        """Each state, and the batch that follows it."""
        loader, found = batches(documents(work), steps), {}
        running = iter(loader)
        for percent in PERCENTS:
            while loader.step < steps * percent // 100:
                next(running)
            found[percent] = json.dumps(loader.state_dict()), next(running)["input_ids"].tolist()
        return found

    def resumed(state: Any) -> sd.Loader:
        loader = batches(documents(work), steps)
        loader.load_state_dict(state)
        return loader

    def continued(state: Any) -> sd.Loader:
        longer = documents(work).pack(2 * LENGTH).with_seed(7).steps(steps, global_batch_size=BATCH_SIZE, lanes=LANES)
        return longer.continue_from(state).loader(BATCH_SIZE, num_workers=CORES)

    saved = isolated(checkpoints)
    figures = {"state_kb": max(len(state) for state, _ in saved.values()) / 1e3}
    for percent, (state, due) in saved.items():
        figures[f"resume_{percent}_s"], batch = _started(resumed, state)
        if batch != due:
            raise BenchmarkError(f"the batch after resuming at {percent}% is not the one that was due")
        figures[f"continue_{percent}_s"], _ = _started(continued, state)
    return figures


def long_chain(work: Workload, bench: Bench) -> Figures:
    """Continued again and again within one pass. A start is timed from the state to the first batch."""
    steps = max(1, bench.steps(TOKENS) // CONTINUATIONS // 8)

    def run() -> Figures:
        stream, state, seconds, sizes = rows(documents(work)), None, [], []
        for _ in range(CONTINUATIONS + 1):
            began = perf_counter()
            with (stream if state is None else stream.continue_from(state)).loader(
                BATCH_SIZE, num_workers=CORES
            ) as loader:
                running = iter(loader)
                next(running)
                seconds.append(perf_counter() - began)
                deque(islice(running, steps), maxlen=0)
                state = loader.state_dict()
            sizes.append(len(json.dumps(state)) / 1e3)
        return {"first_s": seconds[1], "last_s": seconds[-1], "first_kb": sizes[1], "largest_kb": max(sizes)}

    return isolated(run, CHAIN_LIMIT_S)


def _started(build: Callable[[Any], sd.Loader], state: str) -> tuple[float, list[Any]]:
    def run() -> tuple[float, list[Any]]:
        began = perf_counter()
        batch = first_batch(build(json.loads(state)))
        return perf_counter() - began, batch["input_ids"].tolist()

    return isolated(run)
