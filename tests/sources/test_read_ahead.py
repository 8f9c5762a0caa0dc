"""Large requests where data is read in order, within one budget for the process."""

import gzip
import json
import random
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import streamdata as sd
from streamdata.support.prefetch import MOST_THREADS
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.web import FileServer
from tests.sources.reading import as_jsonl, as_parquet, put

MB = 1_000_000


def rows(megabytes, seed=0):
    rng = random.Random(seed)
    return [{"n": n, "text": rng.randbytes(rng.randint(1000, 9000)).hex()} for n in range(megabytes * 100)]


def parquet(group_rows):
    return lambda records: as_parquet(records, row_group_size=group_rows, compression="none", use_dictionary=False)


def fetched(proxy):
    return sum(request.sent for request in proxy.log)


@pytest.mark.parametrize(
    ("name", "write", "files", "megabytes"),
    [
        ("a.jsonl", as_jsonl, 1, 40),
        ("a.jsonl", as_jsonl, 6, 5),
        ("a.jsonl.gz", lambda records: gzip.compress(as_jsonl(records), 0), 2, 20),
        ("a.parquet", parquet(50), 1, 40),
        ("a.parquet", parquet(700), 1, 42),
        ("a.parquet", parquet(4000), 1, 40),
    ],
    ids=["lines", "small files", "gzip", "small row groups", "row groups", "one row group"],
)
def test_at_most_250_requests_a_gigabyte_and_no_byte_twice(s3, name, write, files, megabytes, tmp_path):
    records = rows(megabytes)
    data = write(records)
    for number in range(files):
        put(tmp_path / f"{number}{name}", data)
    with Proxy(s3.endpoint) as proxy:
        source = sd.source(s3.upload(tmp_path), storage_options={"endpoint_url": proxy.url})
        proxy.reset()
        assert list(source) == records * files
        assert len(proxy.log) <= 250 * files * len(data) / 1e9
        assert fetched(proxy) <= 1.02 * files * len(data)


def test_a_file_of_a_megabyte_that_is_read_in_order_costs_one_request(s3, tmp_path):
    records = rows(1)
    for number in range(10):
        put(tmp_path / f"{number}.jsonl", as_jsonl(records))
    with Proxy(s3.endpoint) as proxy:
        source = sd.source(s3.upload(tmp_path), storage_options={"endpoint_url": proxy.url})
        proxy.reset()
        assert list(source) == records * 10
        assert len(proxy.log) <= 10


@pytest.mark.parametrize(("edition", "times"), [(1, 1), (2, 2)])  # both lanes read a small source, for their strips
def test_lanes_read_a_token_shard_in_large_requests_and_resume_in_its_middle(tmp_path, edition, times):
    np.save(tmp_path / "ids.npy", np.arange(16 * MB, dtype=np.uint32) % 50_000)

    def loader(data):
        source = sd.source(data, format="tokens").with_edition(edition)
        return source.pack(1 << 16).steps(120, global_batch_size=2, lanes=2).loader(2)

    def sums(batches):
        return [batch["input_ids"][:, ::7].sum().item() for batch in batches]

    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        first, second = loader(tmp_path), loader(files.urls(proxy))
        seen = sums(islice(first, 40))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        proxy.reset()
        assert seen + sums(second) == sums(loader(tmp_path))
        assert len(proxy.log) <= 250 * fetched(proxy) / 1e9 and fetched(proxy) < times * 56 * MB


def test_columns_that_are_not_needed_are_not_fetched_ahead(tmp_path):
    records = rows(12)
    put(tmp_path / "a.parquet", parquet(100)(records))
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        assert [record["n"] for record in sd.source(files.urls(proxy), columns=["n"])] == list(range(1200))
        assert fetched(proxy) < MB / 5


def test_a_first_record_costs_little_of_many_large_files(tmp_path):
    put(tmp_path / "a.jsonl.gz", gzip.compress(as_jsonl(rows(12)), 0))
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        source = sd.source([f"{files.urls(proxy)[0]}?{number}" for number in range(20)])
        assert next(iter(source))["n"] == 0
        assert fetched(proxy) < 30 * MB


def test_a_read_ahead_that_failed_does_not_spoil_a_later_attempt(tmp_path):
    put(tmp_path / "a.jsonl", as_jsonl(records := rows(12)))
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        source = sd.source(files.urls(proxy), patience=0)
        proxy.script(Reply(503), when=lambda request: request.start > MB)
        with pytest.raises(sd.StorageError, match="gave up") as kept:
            list(source)
        proxy.reset()
        assert list(source) == records
        del kept


def test_many_readers_share_one_budget(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("streamdata.sources.read_ahead.BUDGET_BYTES", 16 << 20)
    monkeypatch.setattr("streamdata.support.prefetch.MOST_HELD", 8)
    put(tmp_path / "a.jsonl", as_jsonl(rows(12)))
    url, count = s3.upload(tmp_path), 100
    mix = sd.interleave({str(number): sd.source(url, storage_options=s3.options) for number in range(count)})
    threads = threading.active_count()
    tracemalloc.start()
    try:
        records = iter(mix)
        assert {record["n"] for record in islice(records, 3 * count)} >= {0, 1}
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < count * 1.5 * MB + 32 * MB  # each reader's own megabyte, and the budget
    assert threading.active_count() - threads <= MOST_THREADS + 2
