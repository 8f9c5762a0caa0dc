"""What `epochs` takes to count its rows: for many epochs, and for one, which is one pass."""

from functools import partial
from time import perf_counter

from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import documents
from benchmarks.cases.workloads import Workload
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import bytes_read
from benchmarks.settings import BATCH_SIZE, CORES, COUNTED_EPOCHS, GPT2, LANES, LENGTH, Contenders, Figures


def epochs(bench: Bench) -> Contenders:
    """Passes are told by the bytes that are read, since times this short hold much that is fixed."""
    work = Workload(bench.corpus, bench.tokenizer(GPT2))
    warmed(work.corpus.root / "jsonl")

    def count(epochs: int) -> Figures:
        rows = documents(work).pack(LENGTH)
        read_before, began = bytes_read(), perf_counter()
        run = rows.epochs(epochs, global_batch_size=BATCH_SIZE, lanes=LANES)
        steps = len(run.loader(BATCH_SIZE, num_workers=CORES))
        return {
            "total_s": perf_counter() - began,
            "read_mb": (bytes_read() - read_before) / 1e6,
            "epoch_tokens": steps * BATCH_SIZE * LENGTH // epochs,
        }

    return {"one": partial(isolated, partial(count, 1)), "many": partial(isolated, partial(count, COUNTED_EPOCHS))}
