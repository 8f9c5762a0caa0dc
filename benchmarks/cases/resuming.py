"""Going on from a state: the same stream by `load_state_dict`, and a changed one by `continue_from`."""

import json
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import ENDLESS, batches, documents
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import first_batch
from benchmarks.settings import BATCH_SIZE, CORES, LANES, LENGTH, RESUMED_TOKENS, BenchmarkError, Contenders, Figures


def from_a_state(bench: Bench) -> Contenders:
    """From after the imports to the first batch, so building the stream and loading the tokenizer count."""
    work = workloads.long(bench)

    def checkpoint() -> tuple[str, list[Any]]:
        """A state, and the batch that follows it."""
        running = iter(loader := batches(documents(work)))
        deque(islice(running, bench.steps(RESUMED_TOKENS)), maxlen=0)
        return json.dumps(loader.state_dict()), next(running)["input_ids"].tolist()

    def resumed(state: Any) -> sd.Loader:
        loader = batches(documents(work))
        loader.load_state_dict(state)
        return loader

    def continued(state: Any) -> sd.Loader:
        longer = documents(work).pack(2 * LENGTH).with_seed(7).steps(ENDLESS, global_batch_size=BATCH_SIZE, lanes=LANES)
        return longer.continue_from(state).loader(BATCH_SIZE, num_workers=CORES)

    def run() -> Figures:
        state, due = isolated(checkpoint)
        resume_s, batch = isolated(partial(_started, resumed, state))
        if batch != due:
            raise BenchmarkError("the batch after resuming is not the one that was due")
        continue_s, _ = isolated(partial(_started, continued, state))
        return {"resume_s": resume_s, "continue_s": continue_s, "state_kb": len(state) / 1e3}

    return {"streamdata": run}


def _started(build: Callable[[Any], sd.Loader], state: str) -> tuple[float, list[Any]]:
    seconds, batch = first_batch(lambda: build(json.loads(state)))
    return seconds, batch["input_ids"].tolist()
