"""streamdata's throughput, and what its options cost."""

import os
from dataclasses import replace
from pathlib import Path

from torch.utils.data import DataLoader

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, filtered, rows, source, weighted
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import converted, derived, proxy
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import Build, compared, timed_with_digest
from benchmarks.settings import BATCH_SIZE, CORES, LENGTH, Figures

DELAY_MS = 50
TINY_RECORDS, TINY_SHARE = 89, 0.01
REWRITTEN, ITEMS, ITEM_TOKENS, INSERTED_STEPS = 0.02, 1000, 64, 30_000


def _measured(build: Build, seconds: float) -> Figures:
    return isolated(lambda: timed_with_digest(build, seconds))


def loader(
    work: Workload, seconds: float, workers: int = CORES, cores: int = CORES, accelerate: bool = True
) -> Figures:
    def build() -> sd.Loader:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        return batches(documents(work, accelerate=accelerate), workers=workers)

    return _measured(build, seconds)


def plain_dataloader(work: Workload, seconds: float) -> Figures:
    return _measured(lambda: DataLoader(rows(documents(work)), BATCH_SIZE), seconds)


def delayed(work: Workload, seconds: float) -> Figures:
    with proxy.in_front_of(work.port, DELAY_MS) as slow:
        return loader(replace(work, port=slow.port), seconds)


def chat(work: Workload, seconds: float) -> Figures:
    def build() -> sd.Loader:
        mix = sd.interleave({name: source(work, name) for name in work.corpus.sources})
        return batches(mix.shuffle().chat(work.tokenizer.folder))

    return _measured(build, seconds)


def shard_inputs(bench: Bench) -> tuple[Workload, Path]:
    work = workloads.jsonl(bench)
    return work, warmed(bench.made("token-shards", converted.token_shards, work.corpus, work.tokenizer))


def token_shards(inputs: tuple[Workload, Path], seconds: float, workers: int) -> Figures:
    work, folder = inputs

    def build() -> sd.Loader:
        shards = sd.source(folder / "*.npy", format="tokens", tokenizer=work.tokenizer.folder)
        return batches(shards.shuffle(), workers=workers)

    return _measured(build, seconds)


def source_ids(work: Workload, seconds: float) -> Figures:
    return compared(lambda: batches(documents(work), source_ids=True), lambda: batches(documents(work)), seconds)


def tiny_inputs(bench: Bench) -> tuple[Workload, Path]:
    folder = bench.made("tiny-source", derived.text_items, bench.corpus, TINY_RECORDS)
    return workloads.jsonl(bench), folder / "items.jsonl"


def tiny_source(inputs: tuple[Workload, Path], seconds: float) -> Figures:
    """Against the same weighted mix without it."""
    work, file = inputs
    shares = work.corpus.shares()

    def with_it() -> sd.Loader:
        weights = shares | {"tiny": TINY_SHARE / (1 - TINY_SHARE)}
        return batches(weighted(work, filtered(work) | {"tiny": sd.source(file)}, weights))

    return compared(with_it, lambda: batches(weighted(work, filtered(work), shares)), seconds)


def insertion_inputs(bench: Bench) -> tuple[Workload, Path]:
    folder = bench.made("token-items", derived.token_items, ITEMS, ITEM_TOKENS - 2)  # each gets two separators
    return workloads.jsonl(bench), folder / "items.jsonl"


def insertions(inputs: tuple[Workload, Path], seconds: float) -> Figures:
    work, file = inputs
    repetitions = REWRITTEN * INSERTED_STEPS * BATCH_SIZE * LENGTH / (ITEMS * ITEM_TOKENS)
    experiment = {"type": "add-tokens-from-file", "file": file, "key": "tokens", "repetitions": repetitions}
    return _measured(lambda: batches(documents(work).inject(experiment), INSERTED_STEPS), seconds)
