"""What a long run meets: waiting for data, memory, resuming, many ranks."""

import json
import time
from typing import Any

import psutil
import xxhash

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases.pipeline import documents, rows
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus
from benchmarks.measuring.audit import audit
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.settings import BATCH_SIZE, CORES, GPT2, LENGTH, BenchmarkError, Figures

STEP_TOKENS_PER_S = 2e6
RANKS, FILES = 8, 64


def waiting(bench: Bench) -> Figures:
    """A step sleeps, as a process does while its GPU works. The wait for the first batch is kept apart."""
    gpt2, port = bench.tokenizer(GPT2), bench.s3_port
    steps = bench.steps(bench.corpus, gpt2)

    def run() -> Figures:
        loader = rows(documents(bench.corpus, gpt2, port=port), steps).loader(BATCH_SIZE, num_workers=CORES)
        waits, asked = [], time.perf_counter()
        began = asked
        for _ in loader:
            waits.append(time.perf_counter() - asked)
            time.sleep(BATCH_SIZE * LENGTH / STEP_TOKENS_PER_S)
            asked = time.perf_counter()
        return {
            "first_batch_s": waits[0],
            "total_s": asked - began,
            "waiting_share": sum(waits[1:]) / (asked - began - waits[0]),
            "waiting_share_with_first": sum(waits) / (asked - began),
            "longest_wait_s": max(waits[1:]),
        }

    return isolated(run)


def memory(bench: Bench, copies: int | None, part: float = 1) -> Figures:
    gpt2, corpus = bench.tokenizer(GPT2), bench.corpus
    if copies:
        corpus = Corpus(bench.made(f"new-words-{copies}x", derived.with_new_words, corpus, copies))
    steps = int(bench.steps(corpus, gpt2) * part)

    def run() -> Figures:
        return audit(rows(documents(corpus, gpt2), steps).loader(BATCH_SIZE, num_workers=CORES), gpt2.eos)

    return with_memory(run)


def resume(bench: Bench, layout: str) -> Figures:
    """From after the imports to the first batch, so building the stream and loading the tokenizer count."""
    gpt2 = bench.tokenizer(GPT2)
    steps = bench.steps(bench.corpus, gpt2)
    places = {steps * percent // 100: percent for percent in (10, 90)}

    def build() -> sd.Loader:
        return rows(documents(bench.corpus, gpt2, layout), steps).loader(BATCH_SIZE, num_workers=CORES)

    def checkpoints() -> dict[int, tuple[str, str]]:
        loader, state, found = build(), "", {}
        for step, batch in enumerate(loader):
            if step in places:
                found[places[step]] = state, _digest(batch)
            if step + 1 in places:
                state = json.dumps(loader.state_dict())
        return found

    def resumed(percent: int) -> float:
        state, expected = saved[percent]
        began = time.perf_counter()
        loader = build()
        loader.load_state_dict(json.loads(state))
        batches = iter(loader)
        batch = next(batches)
        seconds = time.perf_counter() - began
        if _digest(batch) != expected:
            raise BenchmarkError(f"the batch after resuming at {percent}% is not the one that was due")
        return seconds

    saved = isolated(checkpoints)
    state_kb = max(len(state) for state, _ in saved.values()) / 1e3
    return {"at_10_s": isolated(lambda: resumed(10)), "at_90_s": isolated(lambda: resumed(90)), "state_kb": state_kb}


def _digest(batch: Any) -> str:
    return xxhash.xxh3_64_hexdigest(batch["input_ids"].numpy().tobytes())


def bytes_read(bench: Bench) -> Figures:
    """As the kernel counts them, from building the stream to its last batch. Each rank is its own process."""
    gpt2 = bench.tokenizer(GPT2)
    corpus = Corpus(bench.made(f"{FILES}-files", derived.dealt, bench.corpus, FILES))
    steps = bench.steps(corpus, gpt2)

    def read_by(rank: int, world_size: int) -> int:
        sd.source(corpus.files()[0]).tokenize(gpt2.folder)  # loads the tokenizer, whose files must not count
        before = psutil.Process().io_counters().read_chars
        for _ in rows(documents(corpus, gpt2), steps).shard(rank, world_size).loader(BATCH_SIZE // world_size):
            pass
        return int(psutil.Process().io_counters().read_chars - before)

    ranks = [isolated(lambda rank=rank: read_by(rank, RANKS)) for rank in range(RANKS)]
    return {"one_process_mb": isolated(lambda: read_by(0, 1)) / 1e6, "all_ranks_mb": sum(ranks) / 1e6}
