import datetime
import gzip
import io
import random
import tracemalloc

import datasets
import psutil
import pyarrow as pa
import pytest

import streamdata as sd
from streamdata.sources.formats.arrow_rows import reporting
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.stores.local import LocalStore
from tests.helpers.arrow_tables import json_array
from tests.helpers.data import byte_ids, rows_of
from tests.sources.reading import (
    as_arrow,
    as_parquet,
    assert_lanes_split,
    assert_resumes,
    put,
    read,
    read_counted,
    records,
    refusal,
    texts,
)

ROWS = records(20)


@pytest.fixture
def fetched(monkeypatch):
    """The size of every read from disk."""
    lengths, fetch = [], LocalStore.fetch

    def counting(store, file, start, stop):
        lengths.append(stop - start)
        return fetch(store, file, start, stop)

    monkeypatch.setattr(LocalStore, "fetch", counting)
    return lengths


def wide_rows(count, blob_bytes):
    rng = random.Random(0)
    return [{"n": i, "text": f"row {i}", "input_ids": [i], "blob": rng.randbytes(blob_bytes)} for i in range(count)]


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
def test_typed_values(tmp_path, write):
    rows = [
        {"n": 2**62 + 1, "day": datetime.date(2024, 1, 1), "a.b": [1.5], "meta": {"tags": ["x"]}, "raw": b"\xff"},
        {"n": None, "day": None, "a.b": [], "meta": None, "raw": b""},
    ]
    path = put(tmp_path / "a", write(rows))
    assert read(path) == rows
    assert read(path, columns=["a.b"]) == [{"a.b": [1.5]}, {"a.b": []}]


@pytest.mark.parametrize(
    "make",
    [
        lambda path: sd.source(path).tokenize("bytes"),
        lambda path: sd.source(path, columns=["n", "text"]),
        lambda path: sd.source(path, format="tokens"),
    ],
)
def test_only_the_needed_columns_are_fetched(tmp_path, fetched, make):
    path = put(tmp_path / "a.parquet", as_parquet(wide_rows(40, 100_000), row_group_size=10))
    assert len(list(make(path))) == 40
    assert sum(fetched) < path.stat().st_size / 10


def test_columns_may_name_more_than_later_stages_read(tmp_path):
    stream = sd.source(put(tmp_path / "a.parquet", as_parquet(ROWS)), columns=["id", "text"]).tokenize("bytes")
    assert rows_of(stream) == [byte_ids(row["text"]) for row in ROWS]


def test_columns_are_those_of_the_nested_records(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet([{"id": "outer", "rows": ROWS}]))
    assert read(path, records="rows", columns=["id"]) == [{"id": row["id"]} for row in ROWS]


def test_filters_pass_over_row_groups_and_count_the_rows(tmp_path, fetched):
    path = put(tmp_path / "a.parquet", as_parquet(rows := wide_rows(40, 100_000), row_group_size=5))
    found, stats = read_counted(sd.source(path, filters=[("n", ">=", 11), ("n", "<", 14)]))
    assert found == rows[11:14]
    assert stats["drops"] == {"filters": 37}
    assert sum(fetched) < path.stat().st_size / 4


def test_filters_in_their_yaml_form_on_a_column_that_is_not_kept(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet(wide_rows(9, 1), row_group_size=4))
    either = [[["n", "in", [1, 5]]], [["text", "==", "row 8"]]]
    assert read(path, filters=either, columns=["text"]) == [{"text": f"row {n}"} for n in (1, 5, 8)]
    for wrong in [("m", "==", 1), ("n", "~", 1), ("n", "==", "one")]:
        assert "filters do not fit" in refusal(path, filters=[wrong])


def test_a_big_row_group_is_read_a_little_at_a_time(tmp_path, fetched):
    rows = wide_rows(3000, 8000)
    path = put(tmp_path / "a.parquet", as_parquet(rows, use_dictionary=False, write_batch_size=16))
    assert read(path) == rows
    assert max(fetched) < path.stat().st_size / 8
    assert_resumes(lambda: sd.source(path).map(lambda row: {"n": row["n"]}), cuts=[17], batch_size=100)


def test_200_small_files_leave_no_descriptors_or_buffers_behind(tmp_path):
    for number in range(200):
        put(tmp_path / f"{number:03}.parquet", as_parquet([{"text": f"{number} {i}"} for i in range(20)]))
    process, seen, levels = psutil.Process(), set(), []
    before = process.num_fds()
    for batch in sd.source(tmp_path).shuffle(100).loader(batch_size=200):
        seen.update(batch["text"])
        levels.append((process.num_fds(), pa.total_allocated_bytes()))
    assert len(seen) == 4000
    assert max(descriptors for descriptors, _ in levels) <= before + 4
    assert levels[-1][1] <= max(held for _, held in levels[:5]) + (1 << 20)


def test_files_without_rows_are_passed_over(tmp_path):
    put(tmp_path / "a.parquet", as_parquet(pa.Table.from_pylist(ROWS).slice(0, 0)))
    put(tmp_path / "b.parquet", as_parquet(ROWS))
    assert read(tmp_path) == ROWS


def test_joined_files_are_read_whole_or_refused(tmp_path):
    assert read(put(tmp_path / "a.arrow", as_arrow(ROWS) * 2)) == ROWS * 2
    assert "joined" in refusal(put(tmp_path / "b.arrow", as_arrow(ROWS, pa.ipc.new_file) * 2))
    assert "joined" in refusal(put(tmp_path / "a.parquet", as_parquet(ROWS) + as_parquet(ROWS[:5])))


def test_an_arrow_file_may_pad_its_magic(tmp_path):
    data = as_arrow(ROWS, pa.ipc.new_file)
    assert read(put(tmp_path / "a.arrow", data[:8] + bytes(56) + data[8:])) == ROWS


def test_a_fault_below_arrow_keeps_its_own_message(tmp_path):
    data = gzip.compress(as_arrow([{"blob": row["blob"]} for row in wide_rows(100, 8000)]))
    assert "the gzip data is truncated" in refusal(put(tmp_path / "a.arrow.gz", data[:-100_000]))


def test_values_that_python_cannot_hold_name_their_column(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet(pa.table({"text": ["a"], "day": pa.array([2**30], pa.date32())})))
    assert "column 'day'" in refusal(path)
    assert texts(path, columns=["text"]) == ["a"]


def test_a_damaged_footer_is_named(tmp_path):
    data = as_parquet(ROWS, store_schema=False)
    at = data.rindex(b"text")
    assert "corrupt" in refusal(put(tmp_path / "a.parquet", data[:at] + b"\xd2" + data[at + 1 :]))
    # The footer's last 20 (zigzag 0x28, after a field mark) is the number of rows in the row group.
    at = data.rindex(b"\x16\x28")
    assert "20 rows, not 21" in refusal(put(tmp_path / "a.parquet", data[: at + 1] + b"\x2a" + data[at + 2 :]))


def test_two_columns_of_one_name_are_refused(tmp_path):
    table = pa.Table.from_arrays([pa.array(["a"]), pa.array(["b"])], names=["text", "text"])
    assert "one name" in refusal(put(tmp_path / "a.parquet", as_parquet(table)))


def test_save_to_disk_folders(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:3])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "left in a cache"})
    assert read(tmp_path) == read(tmp_path / "train") == read(tmp_path / "train" / "*") == ROWS
    assert read(tmp_path, split="test") == ROWS[:3]
    assert "Did you mean 'test'" in refusal(tmp_path, split="tests")


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets has no Json feature")
def test_objects_that_datasets_stored_as_json_come_back_as_objects(tmp_path):
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}]}, {"calls": [{"arguments": {"days": 3}}]}]
    features = datasets.Features({"calls": datasets.List({"arguments": datasets.Json()})})
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "saved") == read(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize("store_schema", [True, False])  # only Arrow's own writers store one
def test_parquets_json_columns_are_objects_with_any_pyarrow(tmp_path, store_schema):
    values = [{"city": "Oslo"}, [3], "text"]
    calls = pa.StructArray.from_arrays([pa.array(["1", "2", "3"]), json_array(values)], ["name", "arguments"])
    table = pa.table({"calls": pa.ListArray.from_arrays([0, 1, 2, 3], calls), "id": ["1", "2", "3"]})
    path = put(
        tmp_path / "a.parquet", as_parquet(table.append_column("v", json_array(values)), store_schema=store_schema)
    )
    rows = [{"calls": [{"name": n, "arguments": v}], "id": n, "v": v} for n, v in zip("123", values, strict=True)]
    assert read(path) == rows
    assert read(path, columns=["v"], filters=[("id", "!=", "2")]) == [{"v": values[0]}, {"v": values[2]}]


def as_polars_writes(table, batch=7):
    """An Arrow file whose schema has no mark and no length before it, so that only the footer can find it."""
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, batch)
    data = sink.getvalue()
    end = 16 + int.from_bytes(data[12:16], "little")
    return data[:8] + data[16:end] + bytes(8) + data[end:]


VIEWS = pa.schema({"id": pa.string_view(), "text": pa.string_view()})
NESTED_VIEWS = [row | {"turns": [{"says": row["text"]}] * (i % 3), "kind": "ab"[i % 2]} for i, row in enumerate(ROWS)]


def test_arrow_files_of_polars(tmp_path):
    turns = pa.field("turns", pa.large_list(pa.struct({"says": pa.string_view()})))
    table = pa.Table.from_pylist(NESTED_VIEWS, VIEWS.append(turns))
    table = table.append_column("kind", pa.array([row["kind"] for row in NESTED_VIEWS]).dictionary_encode())
    path = put(tmp_path / "a.arrow", data := as_polars_writes(table))
    assert read(path) == read(put(tmp_path / "a.arrow.gz", gzip.compress(data))) == NESTED_VIEWS
    assert_lanes_split(sd.source(path), NESTED_VIEWS, lanes=8)
    assert_resumes(lambda: sd.source(path).shuffle(5), cuts=[9])
    assert "record batch 2, record 3: " in refusal(
        put(path, as_polars_writes(pa.table({"text": ["a"] * 9 + ["a" * 99]}))), max_record_bytes=50
    )
    assert "truncated" in refusal(put(path, data[:-20]))
    assert "joined" in refusal(put(path, data * 2))


def as_parquet_if_possible(table):
    try:
        return as_parquet(table)
    except pa.ArrowNotImplementedError:
        if table.schema.types[0] != pa.string_view():
            raise
        pytest.skip("this release of pyarrow cannot write string_view to Parquet")


def test_views_are_shared_among_lanes_and_filtered(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet_if_possible(pa.Table.from_pylist(ROWS, VIEWS)))
    assert_lanes_split(sd.source(path), ROWS, lanes=8)
    assert read(path, filters=[[("id", "in", ["3", "17"])], [("id", "==", "5")]]) == [ROWS[3], ROWS[5], ROWS[17]]
    assert "filters do not fit" in refusal(path, filters=[("id", "==", 5)])


def test_what_arrow_cannot_do_is_not_called_corruption():
    with pytest.raises(UnreadableError, match=r"cannot read .* Upgrade pyarrow"), reporting("Arrow"):
        pa.array([{"a": 1}]).cast(pa.int8())


LARGE = "large " * 20_000
FORMS_OF_TEXT = {
    "text": lambda texts: pa.array(texts),
    "category": lambda texts: pa.array(texts).dictionary_encode(),
    "view": lambda texts: pa.array(texts, pa.string_view()),
    "json": json_array,
    "nested": lambda texts: pa.array([text and [{"says": text}] for text in texts]),
    "map": lambda texts: pa.array([text and [("k", text)] for text in texts], pa.map_(pa.string(), pa.string())),
    "numbers": lambda texts: pa.array([text and [0] * (len(text) // 8) for text in texts]),
}


def as_packed_arrow(table):
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as out:
        out.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize("write", [as_parquet_if_possible, as_packed_arrow])
@pytest.mark.parametrize("form", FORMS_OF_TEXT)
def test_the_limit_holds_for_each_row_as_it_is_decoded(tmp_path, write, form):
    table = pa.table({"value": FORMS_OF_TEXT[form]([None, *["a"] * 1100, LARGE, "b"])})
    path = put(tmp_path / "a", write(table))
    assert "record 1102: a record is larger than the limit" in refusal(path, max_record_bytes=len(LARGE) - 1)
    assert len(list(sd.source(path, max_record_bytes=len(LARGE) - 1).take(1101))) == 1101
    assert len(read(path, max_record_bytes=len(LARGE) + 9)) == 1103


@pytest.mark.parametrize("form", ["text", "category"])
def test_a_value_that_a_dictionary_repeats_is_decoded_a_few_rows_at_a_time(tmp_path, form):
    column = pa.DictionaryArray.from_arrays([0] * 3000 + [1] * 1100, ["short", LARGE])
    path = put(tmp_path / "a.parquet", as_parquet(pa.table({"text": column}), store_schema=form == "category"))
    before, held = pa.total_allocated_bytes(), []

    def measure(record):
        held.append(pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0])
        return {"length": len(record["text"])}

    tracemalloc.start()
    try:
        lengths = [record["length"] for record in sd.source(path).map(measure)]
    finally:
        tracemalloc.stop()
    assert lengths == [5] * 3000 + [len(LARGE)] * 1100
    assert max(held) < 1100 * len(LARGE) / 8
