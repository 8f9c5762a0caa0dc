"""What an open unit holds. Only Python's and Arrow's own allocations are counted, so the figures repeat."""

import gc
import gzip
import json
import random
import tracemalloc
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pyarrow as pa
import pytest

import streamdata as sd
from streamdata.core.cursor import Cursor
from streamdata.core.lane import Lane
from tests.sources.formats.test_token_makers import megatron
from tests.sources.reading import as_csv, as_jsonl, as_parquet, as_zip, plain, put, records

WRITERS = {
    "a.jsonl": as_jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(as_jsonl(rows), 1),
    "a.zip": lambda rows: as_zip({"a.jsonl": as_jsonl(rows)}),
    "a.json": json.dumps,
    "a.csv": as_csv,
    "a.parquet": as_parquet,
}


@contextmanager
def measuring():
    """Gives a function that tells how many bytes are held that were not before."""
    gc.collect()
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()


def opened(stream, sources=1, **lane):
    (source,) = stream._run.program.sources
    return closing(Cursor(source, Lane(seed=0, origins=[source] * sources, **lane)))


def everything(cursor):
    while (chunk := cursor.next()) is not None:
        items = chunk.records if hasattr(chunk, "records") else np.split(chunk.tokens["input_ids"], chunk.offsets[1:-1])
        yield from zip(chunk.tags.tolist(), map(plain, items), strict=True)


def pages(count):
    rng = random.Random(0)
    return [{"text": rng.randbytes(rng.randrange(2000)).hex()} for _ in range(count)]


@pytest.fixture(params=[*WRITERS, "a.npy", "a.bin"])
def stream(request, tmp_path):
    """About 2 MB in each format."""
    name, rows = request.param, pages(1000)
    if name in WRITERS:
        return sd.source(put(tmp_path / name, WRITERS[name](rows)))
    documents = [np.append(np.frombuffer(row["text"][::2].encode(), "u1"), 256) for row in rows]
    np.save(tmp_path / "a.npy", np.concatenate(documents).astype("u2"))
    megatron(tmp_path / "a", [ids.tolist() for ids in documents])
    return sd.source(tmp_path / name, format="tokens", tokenizer="bytes")


def test_among_many_sources_a_unit_gives_the_same_records_and_holds_little(request, stream):
    with opened(stream, open_units=1) as alone, opened(stream, 50, open_units=1) as among_many:
        assert list(everything(alone)) == list(everything(among_many))
    with measuring() as held, opened(stream, 50, open_units=1) as cursor:
        cursor.peek()
        # A Parquet page can only be decoded whole. It is then held compressed.
        assert held() < (1_400_000 if "parquet" in request.node.name else 500_000)


def test_a_large_row_group_holds_little(tmp_path):
    stream = sd.source(put(tmp_path / "a.parquet", as_parquet(pages(20_000))))
    with measuring() as held, opened(stream) as cursor:
        assert max(held() for _ in iter(cursor.next, None)) < 12_000_000


@pytest.mark.parametrize("name", WRITERS)
def test_of_the_lanes_that_read_past_a_large_document_only_one_holds_it(tmp_path, name):
    large = {"id": "large", "text": random.Random(0).randbytes(4_000_000).hex()}
    stream, found = sd.source(put(tmp_path / name, WRITERS[name]([*records(99), large, *records(99, seed=1)]))), []
    with measuring() as held, ExitStack() as stack:
        for index in range(8):
            cursor = stack.enter_context(opened(stream, index=index, count=8))
            while (chunk := cursor.next()) is not None:
                found += chunk.records
                if chunk.tags["index"][-1] >= 99:
                    break
        assert held() < (3.5 if name == "a.parquet" else 2) * len(large["text"])  # Arrow has its own copy
    assert found.count(large) == 1
