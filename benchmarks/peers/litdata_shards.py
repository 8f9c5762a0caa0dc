"""LitData, on token shards that it has converted beforehand. It is faster here without workers than with them."""

from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from benchmarks.settings import BATCH_SIZE, LENGTH


def batches(folder: Path) -> Iterator[Any]:
    import litdata

    blocks = litdata.TokensLoader(block_size=LENGTH)
    dataset = litdata.StreamingDataset(str(folder), item_loader=blocks, shuffle=True, drop_last=True)
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE)
    return (dict.fromkeys(("input_ids", "labels"), batch.long()) for batch in chain.from_iterable(repeat(loader)))
