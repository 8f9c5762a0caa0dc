"""What a large run costs before its first step."""

from time import perf_counter

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases.pipeline import documents, rows
from benchmarks.inputs import derived
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.settings import BATCH_SIZE, CORES, GPT2, LENGTH, SHUFFLE_BUFFER, Figures

FILES, STEPS = 100_000, 500
ITEMS, REPETITIONS = 100_000, 100
PLANNED_STEPS, PLANNED_BATCH = 100_000, 1024


def many_files(bench: Bench) -> Figures:
    gpt2, files = bench.tokenizer(GPT2), bench.scaled(FILES)
    folder = bench.made("small-files", derived.small_files, bench.corpus, files)

    def run() -> Figures:
        began = perf_counter()
        source = sd.source(folder)
        listed = perf_counter()
        stream = rows(source.shuffle(SHUFFLE_BUFFER).tokenize(gpt2.folder), bench.scaled(STEPS))
        batches = iter(stream.loader(BATCH_SIZE, num_workers=CORES))
        next(batches)
        return {"files": files, "listing_s": listed - began, "after_listing_s": perf_counter() - listed}

    return isolated(run)


def planning(bench: Bench) -> Figures:
    """Reading and tokenizing the items count."""
    gpt2 = bench.tokenizer(GPT2)
    items = bench.made("text-items", derived.text_items, bench.corpus, bench.scaled(ITEMS)) / "items.jsonl"

    def run() -> Figures:
        stream = documents(bench.corpus, gpt2).pack(LENGTH)
        began = perf_counter()
        stream = stream.inject({"type": "add-texts-from-file", "file": items, "repetitions": REPETITIONS})
        insertions = len(stream.steps(PLANNED_STEPS, global_batch_size=PLANNED_BATCH).ledger())
        return {"insertions": insertions, "total_s": perf_counter() - began}

    return with_memory(run)
