"""What `epochs` takes to count its rows: for many epochs, and for one, which is one pass."""

from functools import partial
from time import perf_counter

from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import documents
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus
from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BATCH_SIZE, CORES, COUNTED_EPOCHS, GPT2, LANES, LENGTH, Contenders, Figures

COPIES = 4


def epochs(bench: Bench) -> Contenders:
    copies = bench.scaled(COPIES)
    corpus = Corpus(warmed(bench.made(f"documents-{copies}x", derived.repeated, bench.corpus, copies)))
    work = Workload(corpus, bench.tokenizer(GPT2))

    def count(epochs: int) -> Figures:
        rows = documents(work).pack(LENGTH)
        began = perf_counter()
        run = rows.epochs(epochs, global_batch_size=BATCH_SIZE, lanes=LANES)
        steps = len(run.loader(BATCH_SIZE, num_workers=CORES))
        return {"total_s": perf_counter() - began, "epoch_tokens": steps * BATCH_SIZE * LENGTH // epochs}

    return {"one": partial(isolated, partial(count, 1)), "many": partial(isolated, partial(count, COUNTED_EPOCHS))}
