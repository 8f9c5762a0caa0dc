"""Peak memory: of the headline run, and of a mix of many capped sources."""

from functools import partial
from itertools import cycle

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, source
from benchmarks.measuring.isolation import TIMEOUT_S, with_memory
from benchmarks.measuring.timing import seconds_to_first_batch, timed
from benchmarks.settings import CAPPED_SOURCES, JOB_LANES, LENGTH, LONGER, RUN_S, Contenders, Figures

# The smallest sources reach this cap within the run, and the others can fill it.
MAX_PASSES, JOB_STEPS, JOB_BATCH = 4, 10_000, 2048


def headline(bench: Bench) -> Contenders:
    """The longer run begins as the headline run does, so one run gives both peaks."""
    work, seconds = workloads.long(bench), RUN_S * bench.scale
    run = partial(timed, lambda: batches(documents(work)), LONGER * seconds)
    return {"streamdata": partial(with_memory, run, TIMEOUT_S + LONGER * seconds, early_s=seconds)}


def capped_sources(bench: Bench) -> Contenders:
    """One process runs one lane: the only one of a run, or one of a large job's.

    The sources have the same few folders, which each reads for itself in its own order.
    """
    work = workloads.long(bench)

    def build(lanes: int) -> sd.Loader:
        folders = zip(range(CAPPED_SOURCES), cycle(work.corpus.sources))
        inputs = {f"{name}-{number}": source(work, name) for number, name in folders}
        weights = {name: 1 + number % 5 for number, name in enumerate(inputs)}
        mix = sd.interleave(inputs, weights=weights, by="tokens", max_passes=MAX_PASSES)
        rows = mix.shuffle().tokenize(work.tokenizer.folder).pack(LENGTH)
        run = rows.steps(JOB_STEPS, global_batch_size=JOB_BATCH, lanes=lanes)
        return run.shard(lanes // 2, lanes).loader(JOB_BATCH // JOB_LANES)

    def start(lanes: int) -> Figures:
        return with_memory(lambda: {"start_s": seconds_to_first_batch(partial(build, lanes))})

    return {"only-lane": partial(start, 1), "one-of-many": partial(start, JOB_LANES)}
