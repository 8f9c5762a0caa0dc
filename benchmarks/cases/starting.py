"""What a large run costs before its first step."""

from pathlib import Path
from time import perf_counter

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import derived
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.measuring.timing import first_batch
from benchmarks.settings import GPT2, LENGTH, Figures

FILES, STEPS = 100_000, 500
ITEMS, REPETITIONS = 100_000, 100
PLANNED_STEPS, PLANNED_BATCH = 100_000, 1024


def file_inputs(bench: Bench) -> tuple[Path, Path]:
    folder = bench.made("small-files", derived.small_files, bench.corpus, bench.scaled(FILES))
    return warmed(folder), bench.tokenizer(GPT2).folder


def many_files(inputs: tuple[Path, Path], bench: Bench) -> Figures:
    folder, tokenizer = inputs

    def run() -> Figures:
        began = perf_counter()
        source = sd.source(folder)
        listed = perf_counter()
        first_batch(batches(source.shuffle().tokenize(tokenizer), bench.scaled(STEPS)))
        return {"files": bench.scaled(FILES), "listing_s": listed - began, "after_listing_s": perf_counter() - listed}

    return isolated(run)


def plan_inputs(bench: Bench) -> tuple[Workload, Path]:
    folder = bench.made("text-items", derived.text_items, bench.corpus, bench.scaled(ITEMS))
    return workloads.jsonl(bench), folder / "items.jsonl"


def planning(inputs: tuple[Workload, Path], _: Bench) -> Figures:
    """Reading and tokenizing the items count."""
    work, items = inputs

    def run() -> Figures:
        stream = documents(work).pack(LENGTH)
        began = perf_counter()
        stream = stream.inject({"type": "add-texts-from-file", "file": items, "repetitions": REPETITIONS})
        insertions = len(stream.steps(PLANNED_STEPS, global_batch_size=PLANNED_BATCH).ledger())
        return {"insertions": insertions, "total_s": perf_counter() - began}

    return with_memory(run)
