"""Peak memory: of the headline run, of a longer one, and of mixes of many sources."""

from functools import partial
from itertools import cycle
from typing import Any

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, source
from benchmarks.cases.workloads import Workload
from benchmarks.measuring.isolation import TIMEOUT_S, with_memory
from benchmarks.measuring.timing import first_batch, timed
from benchmarks.settings import (
    CAPPED_SOURCES,
    JOB_LANES,
    LENGTH,
    LONGER,
    RUN_S,
    WIDE_RUN_S,
    WIDE_SOURCES,
    Contenders,
    Figures,
)

# The smallest sources reach this cap within the run, and the others can fill it.
MAX_PASSES, JOB_STEPS, JOB_BATCH = 4, 10_000, 2048


def headline(bench: Bench) -> Contenders:
    work = workloads.long(bench)

    def run(seconds: float) -> Figures:
        return with_memory(lambda: timed(lambda: batches(documents(work)), seconds), TIMEOUT_S + seconds)

    return {"headline": partial(run, RUN_S * bench.scale), "longer": partial(run, LONGER * RUN_S * bench.scale)}


def _wide_mix(work: Workload, sources: int, **options: Any) -> sd.Stream:
    """Weighted and shuffled. The sources have the same few folders, which each reads for itself in its own order."""
    folders = zip(range(sources), cycle(work.corpus.sources))
    inputs = {f"{name}-{number}": source(work, name) for number, name in folders}
    weights = {name: 1 + number % 5 for number, name in enumerate(inputs)}
    return sd.interleave(inputs, weights=weights, by="tokens", **options).shuffle().tokenize(work.tokenizer.folder)


def capped_sources(bench: Bench) -> Contenders:
    """One process runs one lane: the only one of a run, or one of a large job's."""
    work = workloads.long(bench)

    def build(lanes: int) -> sd.Loader:
        rows = _wide_mix(work, CAPPED_SOURCES, max_passes=MAX_PASSES).pack(LENGTH)
        run = rows.steps(JOB_STEPS, global_batch_size=JOB_BATCH, lanes=lanes)
        return run.shard(lanes // 2, lanes).loader(JOB_BATCH // JOB_LANES)

    def start(lanes: int) -> Figures:
        return with_memory(lambda: {"start_s": first_batch(partial(build, lanes))[0]})

    return {"only-lane": partial(start, 1), "one-of-many": partial(start, JOB_LANES)}


def wide_mix(bench: Bench) -> Contenders:
    work = workloads.long(bench)

    def run() -> Figures:
        return timed(lambda: batches(_wide_mix(work, WIDE_SOURCES), workers=0), WIDE_RUN_S * bench.scale)

    return {"streamdata": partial(with_memory, run)}
