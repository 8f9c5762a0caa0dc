"""Mosaic's MDS shards."""

import pickle
import random
import struct
import tracemalloc
from contextlib import suppress
from decimal import Decimal
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import streamdata as sd
from streamdata.sources.stores.local import LocalStore
from tests.helpers.data import byte_ids, rows_of
from tests.helpers.shards import as_mds, write_mds
from tests.sources.reading import (
    COMPRESSORS,
    as_tar,
    as_zip,
    assert_lanes_split,
    assert_resumes,
    put,
    read,
    read_counted,
    records,
    refusal,
    sizes,
)

ROWS, COLUMNS = records(60), {"id": "str", "text": "str"}
SHARD = as_mds(ROWS, COLUMNS)
PACKERS = {
    "": bytes,
    ".zstd": COMPRESSORS["zst"],
    ".gz": COMPRESSORS["gz"],
    ".bz2": COMPRESSORS["bz2"],
    ".br": partial(pa.compress, codec="brotli", asbytes=True),
    ".snappy": partial(pa.compress, codec="snappy", asbytes=True),
}


@pytest.mark.parametrize("ending", PACKERS)
def test_a_folder_gives_its_samples_and_not_its_index(tmp_path, caplog, ending):
    write_mds(tmp_path, ROWS, COLUMNS, 2, ending, PACKERS[ending])
    assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path, format="mds") == ROWS
    assert not caplog.records


@pytest.mark.parametrize("ending", ["", ".zstd"])
def test_lanes_share_the_samples_and_a_run_resumes_within_a_shard(tmp_path, ending):
    write_mds(tmp_path, ROWS, COLUMNS, 2, ending, PACKERS[ending])
    with sizes(unit_samples=500, block=300):
        assert read(tmp_path) == ROWS
        assert_lanes_split(sd.source(tmp_path).shuffle(8), ROWS, lanes=3)
        assert_resumes(lambda: sd.source(tmp_path).shuffle(8).steps(15, global_batch_size=6, lanes=3), [7], 6)


def test_a_resume_reads_a_plain_shard_from_its_unit(tmp_path):
    rows = [{"text": f"{i:04}" * 500} for i in range(2000)]
    path = put(tmp_path / "a.mds", as_mds(rows, {"text": "str"}))
    batches = iter(loader := sd.source(path).loader(950))
    next(batches), next(batches)
    resumed = sd.source(path).loader(950)
    with mock.patch.object(LocalStore, "fetch", autospec=True, side_effect=LocalStore.fetch) as fetch:
        resumed.load_state_dict(loader.state_dict())
        assert next(iter(resumed))["text"] == [row["text"] for row in rows[1900:]]
    assert sum(stop - start for (_, _, start, stop), _ in fetch.call_args_list) < path.stat().st_size / 3


def test_every_encoding(tmp_path):
    plain = {
        "bytes": b"\0\xff",
        "str": "갯벌 café",
        "int": -(2**40),
        "uint16": 65535,
        "float32": 0.5,
        "str_int": 10**30,
        "str_float": 0.1,
        "str_decimal": Decimal("1.10"),
        "json": [{"role": "user"}, None],
        "jpeg": b"\xff\xd8",
    }
    arrays = {
        "ndarray": np.arange(300, dtype="uint16"),
        "ndarray:int32": np.array([[1], [-2]], "int32"),
        "ndarray:float32:2,2": np.eye(2, dtype="float32"),
    }
    row = plain | arrays
    (record,) = read(put(tmp_path / "a.mds", as_mds([row], {name: name for name in row})))
    assert {name: (record[name], type(record[name])) for name in plain} == {k: (v, type(v)) for k, v in plain.items()}
    for name, array in arrays.items():
        np.testing.assert_array_equal(record[name], array, strict=True)


def test_content_decides_even_where_the_table_is_longer_than_the_head(tmp_path):
    rows = [{"n": i} for i in range(5000)]
    assert read(put(tmp_path / "data", as_mds(rows, {"n": "int"}))) == rows
    assert read(put(tmp_path / "a.zip", as_zip({"index.json": "{}", "a.mds": SHARD}))) == ROWS
    assert read(put(tmp_path / "a.tar", as_tar({"d/index.json": b'{"shards": []}', "d/a.mds": SHARD}))) == ROWS


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:int32", "json", "bytes"])
def test_ids_and_their_mask(tmp_path, encoding):
    documents = [byte_ids(row["text"]) for row in ROWS]
    stored = {"bytes": lambda ids: np.array(ids).tobytes()}.get(encoding, list)
    rows = [{"tokens": stored(ids), "loss_mask": [0] + [1] * (len(ids) - 1)} for ids in documents]
    write_mds(tmp_path, rows, {"tokens": encoding, "loss_mask": "json"})
    stream = sd.source(tmp_path, format="tokens", dtype="int64" if encoding == "bytes" else None)
    assert rows_of(stream) == documents
    assert rows_of(stream, "labels") == [[-100, *ids[1:]] for ids in documents]


def test_a_pickled_column_is_never_loaded_nor_taken_for_ids(tmp_path):
    path = put(
        tmp_path / "a.mds", as_mds([{"text": "a", "tokens": pickle.dumps([1])}], {"text": "str", "tokens": "pkl"})
    )
    assert "column 'tokens' is pickled" in refusal(path)
    assert "is pickled" in refusal(path, format="tokens", dtype="uint8")
    assert read(path, columns=["text"]) == [{"text": "a"}]
    assert rows_of(sd.source(path).tokenize("bytes")) == [byte_ids("a")]


def test_merged_indexes_and_unpacked_twins_are_left_out(tmp_path):
    for number in range(2):
        write_mds(tmp_path / str(number), ROWS[30 * number :][:30], COLUMNS, 1, ".zstd", PACKERS[".zstd"])
    put(tmp_path / "0" / "shard.00000.mds", as_mds(ROWS[:30], COLUMNS))
    put(tmp_path / "index.json", '{"shards": [{"raw_data": {"basename": "0/shard.00000.mds"}}]}')
    assert read(tmp_path) == ROWS


def test_a_shard_that_the_index_lists_must_be_there(tmp_path):
    (write_mds(tmp_path, ROWS, COLUMNS) / "shard.00001.mds").unlink()
    assert "missing, such as shard.00001.mds" in refusal(tmp_path)
    assert read(tmp_path / "*.mds") == ROWS[:30]
    assert "index.json is damaged" in refusal(put(tmp_path / "index.json", '{"shards": [').parent)


def test_a_bad_sample_is_a_bad_record(tmp_path):
    rows = [
        {"text": "a", "meta": 1},
        {"text": b"\xff", "meta": 2},
        {"text": "c", "meta": b"{"},
        {"text": "d", "meta": 4},
    ]
    path = put(tmp_path / "a.mds", as_mds(rows, {"text": "str", "meta": "json"}))
    assert "a.mds, record 2: column 'text'" in refusal(path)
    kept, stats = read_counted(sd.source(path, on_error="skip"))
    assert (kept, stats["drops"]) == ([rows[0], rows[3]], {"invalid_sample": 1, "invalid_json": 1})
    large = put(tmp_path / "b.mds", as_mds([{"text": "a"}, {"text": "b" * 99}], {"text": "str"}))
    assert "record 2: a record is larger" in refusal(large, max_record_bytes=50)


@pytest.mark.parametrize("ending", ["", ".zstd", ".br", ".snappy"])
def test_a_cut_or_damaged_shard_is_named(tmp_path, ending):
    cuts = [SHARD[:size] for size in (3, 100, 270, len(SHARD) - 1)]
    absurd = [struct.pack("<I", count) + SHARD[4:] for count in (0, 59, 61, 2**32 - 1)]
    unordered = SHARD[:20] + struct.pack("<I", 2**31) + SHARD[24:]
    whole = PACKERS[ending](SHARD)
    for data in [*map(PACKERS[ending], [*cuts, *absurd, unordered, SHARD * 2]), whole[: len(whole) // 2]]:
        message = refusal(put(tmp_path / f"a.mds{ending}", data), on_error="skip")
        assert f"a.mds{ending}" in message
        assert "damaged" in message or "truncated" in message


def test_random_damage_gives_records_or_an_error_of_ours_in_little_memory(tmp_path):
    rows = [{"text": row["text"], "ids": byte_ids(row["id"]), "n": 1} for row in ROWS[:4]]
    whole, rng = as_mds(rows, {"text": "str", "ids": "ndarray", "n": "int"}), random.Random(0)
    read(put(tmp_path / "whole.mds", whole))
    tracemalloc.start()
    try:
        for trial in range(100):
            data, ending = bytearray(whole), rng.choice(["", ".gz"])
            data[rng.randrange(24 if trial % 3 else len(data))] = rng.choice([0, 255, rng.randrange(256)])
            with suppress(sd.DataError):
                assert len(read(put(tmp_path / f"a.mds{ending}", PACKERS[ending](bytes(data))))) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
