"""Every golden stream by name: the configs, and those that only Python can describe."""

import hashlib
import json
from functools import partial
from pathlib import Path

import datasets

import streamdata as sd

HERE = Path(__file__).parent


def _web(parts):
    for part in parts:
        yield from map(json.loads, (HERE / "data" / "web" / f"{part}.jsonl").read_text(encoding="utf-8").splitlines())


def _objects():
    table = datasets.Dataset.from_list([{"text": f"{n} {one['text']}"} for n in range(8) for one in _web(range(5))])
    shards = datasets.IterableDataset.from_generator(_web, gen_kwargs={"parts": list(range(5))})
    inputs = {"table": sd.source(table), "shards": sd.source(shards)}
    mix = sd.interleave(inputs, weights={"table": 1, "shards": 1}, by="tokens").shuffle(32)
    return mix.tokenize("bytes").pack(96).steps(50, global_batch_size=8, lanes=2)


STREAMS = {path.stem: partial(sd.from_config, path) for path in [*HERE.glob("*.yaml"), *HERE.glob("more/*.yaml")]}
STREAMS["objects"] = _objects


def row_digests(loader):
    """A short digest for each row of a loader with batches of one."""
    rows = (
        {name: batch[name].tolist() for name in sorted(batch.keys() - {"seq_idx", "use_cache"})} for batch in loader
    )
    return [hashlib.sha256(json.dumps(row).encode()).hexdigest()[:8] for row in rows]
