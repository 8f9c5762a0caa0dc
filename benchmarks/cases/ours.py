"""streamdata's throughput."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import documents, rows
from benchmarks.inputs import derived, s3
from benchmarks.inputs.corpus import Corpus
from benchmarks.measuring.audit import audit
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, CORES, GPT2, LENGTH, SHUFFLE_BUFFER, SMOLLM2, Figures

REWRITTEN = 0.02
ITEMS, ITEM_TOKENS = 1000, 64


def _measured(bench: Bench, build: Callable[[], Iterable[Any]], separator: int) -> Figures:
    # The audit has a run of its own, since hashing would slow a timed one.
    audited = isolated(lambda: audit(build(), separator)) if bench.first_turn else {}
    return audited | isolated(lambda: timed(build))


def loader(
    bench: Bench, layout: str = "jsonl", workers: int = CORES, cores: int = CORES, port: int | None = None
) -> Figures:
    gpt2 = bench.tokenizer(GPT2)
    steps = bench.steps(bench.corpus, gpt2)

    def build() -> sd.Loader:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        return rows(documents(bench.corpus, gpt2, layout, port), steps).loader(BATCH_SIZE, num_workers=workers)

    return _measured(bench, build, gpt2.eos)


def from_s3(bench: Bench, layout: str) -> Figures:
    return loader(bench, layout, port=bench.s3_port) | {"server": s3.server_kind()}


def through_proxy(bench: Bench, delay_ms: int) -> Figures:
    with s3.delayed(bench.s3_port, delay_ms) as port:
        return loader(bench, port=port) | {"server": s3.server_kind()}


def plain_dataloader(bench: Bench) -> Figures:
    gpt2 = bench.tokenizer(GPT2)
    steps = bench.steps(bench.corpus, gpt2)
    return _measured(bench, lambda: DataLoader(rows(documents(bench.corpus, gpt2), steps), BATCH_SIZE), gpt2.eos)


def with_insertions(bench: Bench) -> Figures:
    gpt2 = bench.tokenizer(GPT2)
    steps = bench.steps(bench.corpus, gpt2)
    experiment = {
        "type": "add-tokens-from-file",
        "file": bench.made("token-items", derived.token_items, ITEMS, ITEM_TOKENS - 2) / "items.jsonl",  # and two EOS
        "key": "tokens",
        "repetitions": REWRITTEN * steps * BATCH_SIZE * LENGTH / (ITEMS * ITEM_TOKENS),
    }

    def stream() -> sd.Stream:
        return rows(documents(bench.corpus, gpt2).inject(experiment), steps)

    figures = _measured(bench, lambda: stream().loader(BATCH_SIZE, num_workers=CORES), gpt2.eos)
    rewritten = isolated(lambda: sum(insertion["length"] for insertion in stream().ledger()))
    return figures | {"rewritten_share": rewritten / figures["tokens"]}


def smollm2(bench: Bench, accelerate: bool) -> Figures:
    smol = bench.tokenizer(SMOLLM2)
    steps = bench.steps(bench.corpus, smol)

    def build() -> sd.Loader:
        return rows(documents(bench.corpus, smol, accelerate=accelerate), steps).loader(BATCH_SIZE, num_workers=CORES)

    return _audited_while_timed(build, smol.eos)


def chat(bench: Bench) -> Figures:
    smol = bench.tokenizer(SMOLLM2)
    corpus = Corpus(bench.made("chat", derived.conversations, bench.corpus))
    steps = bench.steps(corpus, smol)

    def build() -> sd.Loader:
        mix = sd.interleave({name: sd.source(corpus.files(name)) for name in corpus.sources})
        return rows(mix.shuffle(SHUFFLE_BUFFER).chat(smol.folder), steps).loader(BATCH_SIZE, num_workers=CORES)

    return _audited_while_timed(build, smol.eos)


def _audited_while_timed(build: Callable[[], Iterable[Any]], separator: int) -> Figures:
    """For slow cases, where keeping the batches costs little and another run would cost much."""

    def run() -> Figures:
        kept: list[Any] = []

        def keep(batch: Any) -> int:
            kept.append(batch)
            return int(batch["input_ids"].numel())

        return timed(build, keep) | audit(kept, separator)

    return isolated(run)


def token_shards(bench: Bench, workers: int) -> Figures:
    gpt2 = bench.tokenizer(GPT2)
    steps = bench.steps(bench.corpus, gpt2)
    folder = warmed(bench.made("token-shards", derived.token_shards, bench.corpus, gpt2.folder, gpt2.eos))

    def build() -> sd.Loader:
        source = sd.source(folder / "*.npy", format="tokens", tokenizer=gpt2.folder)
        return rows(source.shuffle(SHUFFLE_BUFFER), steps).loader(BATCH_SIZE, num_workers=workers)

    return _measured(bench, build, gpt2.eos)
