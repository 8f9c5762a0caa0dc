"""Zephon, reading its corpus once, to the end. Its process runner is left out: it took twice the CPU of these."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from benchmarks.bench import Bench
from benchmarks.inputs.corpus import keeps
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, GPT2, LENGTH, Figures

SMALL_BUFFER = 1000


def tuned(bench: Bench, runner: str, parallelism: int) -> Figures:
    gpt2, corpus = bench.tokenizer(GPT2), bench.thinned(6)

    def keep(record: Any) -> Any:
        # A transform is not told a record's source, so Zephon is spared the script filter.
        return record if keeps("", record["text"]) else None

    def run() -> Figures:
        import zephon

        def build() -> Iterator[Any]:
            os.environ["TOKENIZERS_PARALLELISM"] = "true"
            logging.getLogger("zephon").setLevel(logging.ERROR)
            tokenizer = gpt2.load()
            tokenizer.__deepcopy__ = lambda _: tokenizer  # a copy for each worker would be start-up time
            inputs = [zephon.Dataset.from_path(name, str(corpus.root / "jsonl" / name)) for name in corpus.sources]
            total = sum(map(len, inputs))
            shares = {dataset.name: len(dataset) / total for dataset in inputs}
            work = zephon.StaticMixtureWorkSource(inputs, shares, seed=42, exhausted_policy="redistribute")
            pipeline = (
                zephon.Pipeline(work)
                .map_transform(keep)
                .shuffle(SMALL_BUFFER, seed=42)
                .tokenize(
                    tokenizer,
                    field="text",
                    add_attention_mask=False,
                    special_tokens="eos",
                    return_tensors="np",
                    parallelism=parallelism,
                )
                .pack_flat(LENGTH, algorithm="wrap", emit_positions=False)
                .batch(BATCH_SIZE)
                .options(runner=runner, auto_validation="off")
            )
            return (batch.to_training() for batch in pipeline)

        return timed(build)

    return isolated(run)
