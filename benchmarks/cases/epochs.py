"""Counting a run beforehand: rehearsals, bookmarks and exact epochs."""

import os
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases.pipeline import batches, documents, write_config
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import derived
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import first_batch, timed
from benchmarks.settings import BATCH_SIZE, CORES, DATA, LANES, LENGTH, SMOLLM2, BenchmarkError, Figures

REHEARSED_TOKENS, REHEARSAL_LIMIT_S = 1_000_000_000, 150
SOUGHT_SHARES = 0.137, 0.931
EPOCHS = 2
CHATS, CHAT_EPOCHS, CHAT_BATCH = 50_000, 3, 32


def rehearsal(work: Workload, bench: Bench) -> Figures:
    """The command's time includes its set-up. A seek's does not, and ends with the first batch."""
    steps = bench.steps(REHEARSED_TOKENS)

    def rehearse() -> float:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.argv, began = ["streamdata", "rehearse", str(config)], perf_counter()
        try:
            runpy.run_module("streamdata")
        except SystemExit as end:
            if end.code:
                raise BenchmarkError(f"streamdata rehearse ended with status {end.code}") from None
        return perf_counter() - began

    def seek(share: float) -> float:
        loader = sd.from_config(config).loader(BATCH_SIZE, num_workers=CORES)
        began = perf_counter()
        loader.seek(int(share * steps))
        first_batch(loader)
        return perf_counter() - began

    with TemporaryDirectory(dir=DATA) as folder:
        bookmarks = Path(folder, "bookmarks")
        config = write_config(Path(folder), work, num_steps=steps, bookmarks=str(bookmarks))
        tokens, seconds = steps * BATCH_SIZE * LENGTH, isolated(rehearse, REHEARSAL_LIMIT_S)
        return {
            "rate": tokens / seconds,
            "tokens": tokens,
            "bookmarks_mb": sum(file.stat().st_size for file in bookmarks.rglob("*") if file.is_file()) / 1e6,
            "seek_s": max(isolated(lambda share=share: seek(share)) for share in SOUGHT_SHARES),
        }


def against_steps(work: Workload, _: Bench) -> Figures:
    """Both run to their end. The longest wait for a batch after the first is a bound on the pause between epochs."""

    def build() -> sd.Loader:
        rows = documents(work).pack(LENGTH).epochs(EPOCHS, global_batch_size=BATCH_SIZE, lanes=LANES, bookmarks=folder)
        loader = rows.loader(BATCH_SIZE, num_workers=CORES)
        len(loader)
        return loader

    with TemporaryDirectory(dir=DATA) as folder:
        steps = isolated(lambda: len(build()))
        order = build, *[lambda: batches(documents(work), steps)] * 2, build  # a drift in speed treats both alike
        runs = [isolated(lambda one=one: timed(one)) for one in order]
    return {
        "rate": (runs[0]["rate"] + runs[3]["rate"]) / 2,
        "plain_rate": (runs[1]["rate"] + runs[2]["rate"]) / 2,
        "longest_wait_s": max(runs[0]["longest_wait_s"], runs[3]["longest_wait_s"]),
    }


def chat_inputs(bench: Bench) -> tuple[Path, Path]:
    folder = bench.made("uneven-chats", derived.uneven_chats, bench.corpus, bench.scaled(CHATS))
    return folder / "chats.jsonl", bench.tokenizer(SMOLLM2).folder


def counting(inputs: tuple[Path, Path], bench: Bench) -> Figures:
    file, tokenizer = inputs

    def run() -> Figures:
        began = perf_counter()
        rows = sd.source(file).shuffle().chat(tokenizer).pack(2 * LENGTH, strategy="best_fit")
        steps = len(rows.epochs(CHAT_EPOCHS, global_batch_size=CHAT_BATCH).loader(CHAT_BATCH, num_workers=CORES))
        return {"chats": bench.scaled(CHATS), "steps": steps, "total_s": perf_counter() - began}

    return isolated(run)
