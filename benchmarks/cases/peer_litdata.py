"""LitData, on token shards that it has converted beforehand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, warmed
from benchmarks.cases import workloads
from benchmarks.inputs import converted
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, LENGTH, Figures


def inputs(bench: Bench) -> Path:
    work = workloads.jsonl(bench)
    return warmed(bench.made("litdata", converted.litdata_shards, work.corpus, work.tokenizer) / "shards")


def shards(folder: Path, seconds: float, workers: int) -> Figures:
    def build() -> Iterator[Any]:
        import litdata

        blocks = litdata.TokensLoader(block_size=LENGTH)
        dataset = litdata.StreamingDataset(str(folder), item_loader=blocks, shuffle=True, drop_last=True)
        return _for_a_model(litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers))

    return isolated(lambda: timed(build, seconds))


def _for_a_model(loader: Any) -> Iterator[Any]:
    while True:
        for batch in loader:
            yield dict.fromkeys(("input_ids", "labels"), batch.long())
