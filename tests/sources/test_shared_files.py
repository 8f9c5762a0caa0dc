"""Lanes of one process that split a file which can only be read whole."""

import gzip
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import streamdata as sd
from streamdata.support.shared_work import shared
from tests.helpers.proxy import Proxy
from tests.helpers.web import FileServer
from tests.sources.reading import as_csv, as_jsonl, as_parquet, put

COUNT, LANES = 4000, 8
WRITERS = {
    "a.jsonl.gz": lambda records: gzip.compress(as_jsonl(records), 1),
    "a.csv": as_csv,
    "a.json": lambda records: json.dumps({"data": records}).encode(),
    "a.parquet": as_parquet,
}


def records():
    rng = random.Random(0)
    return [{"id": str(n), "text": rng.randbytes(rng.randint(10, 1000)).hex()} for n in range(COUNT)]


def lanes_of(source, rows=3600):
    return source.steps(rows // LANES, global_batch_size=LANES, lanes=LANES)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_eight_lanes_fetch_a_file_once(name, shuffled, tmp_path, monkeypatch):
    size = put(tmp_path / name, WRITERS[name](records())).stat().st_size

    def stream(data):
        source = sd.source(data, records="data" if name == "a.json" else None)
        return lanes_of(source.shuffle() if shuffled else source, rows=3200 if shuffled else 800)

    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        found = list(stream(files.urls(proxy)))
        assert sum(request.sent for request in proxy.log) < 1.1 * size
    monkeypatch.setattr("streamdata.sources.reader.shared", lambda key, part, make, size_of: make())
    assert found == list(stream(tmp_path))


def test_lanes_that_fall_behind_resume_or_begin_another_pass_get_their_own_records(tmp_path, monkeypatch):
    def marked(record):
        record["seen"] = record.get("seen", 0) + 1
        return record

    put(tmp_path / "a.json", WRITERS["a.json"](records()))
    stream = lanes_of(sd.source(tmp_path, records="data").map(marked), rows=COUNT * 3 // 2)
    with monkeypatch.context() as alone:
        alone.setattr("streamdata.sources.reader.shared", lambda key, part, make, size_of: make())
        expected = list(stream)
    assert list(stream) == expected and {record["seen"] for record in expected} == {1}
    monkeypatch.setattr("streamdata.support.shared_work.BUDGET_BYTES", 600_000)
    first, second = (stream.loader(LANES, collate_fn=list) for _ in range(2))
    batches = list(islice(first, 100))
    second.load_state_dict(first.state_dict())
    assert [record for batch in [*batches, *second] for record in batch] == expected


def test_a_damaged_file_is_an_error_and_not_an_early_end(tmp_path):
    put(tmp_path / "a.jsonl.gz", WRITERS["a.jsonl.gz"](records())[:-500_000])
    for rank in range(2):
        with pytest.raises(sd.DataError, match=r"a\.jsonl\.gz.*truncated"):
            list(lanes_of(sd.source(tmp_path)).shard(rank, 2))


def test_a_reader_that_stands_still_holds_up_no_other_and_costs_a_bounded_memory(monkeypatch):
    monkeypatch.setattr("streamdata.support.shared_work.BUDGET_BYTES", 1 << 20)
    made = []

    def make():
        made.append(1)
        return (bytes([number]) * 100_000 for number in range(200))

    slow, *others = (shared("blocks", (i / 4, (i + 1) / 4), make, len) for i in range(4))
    assert [next(reader)[0] for reader in (slow, *others)] == [0] * 4 and len(made) == 1
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda reader: [block[0] for block in reader], others)) == [list(range(1, 200))] * 3
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
    assert [block[0] for block in slow] == list(range(1, 200))
