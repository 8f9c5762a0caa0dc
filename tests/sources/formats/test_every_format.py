"""What holds for every format: the values, every record once over the lanes, and resuming within a file."""

import gzip
import json

import pyarrow as pa
import pytest

import streamdata as sd
from tests.sources.reading import (
    COMPRESSORS,
    as_arrow,
    as_csv,
    as_jsonl,
    as_parquet,
    as_tar,
    as_zip,
    assert_lanes_split,
    assert_resumes,
    put,
    read,
    records,
    refusal,
    sizes,
)

ROWS = records(70)
TEXTS = [{"text": row["text"]} for row in ROWS]
GROUPS = [{"rows": ROWS[start : start + 7]} for start in range(0, 70, 7)]
SAMPLES = [{"__key__": row["id"], "txt": row["text"]} for row in ROWS]
TAR = as_tar({f"{row['id']}.txt": row["text"].encode() for row in ROWS})
CASES = {
    "a.jsonl": (as_jsonl(ROWS), {}, ROWS),
    **{f"a.jsonl.{end}": (compress(as_jsonl(ROWS)), {}, ROWS) for end, compress in COMPRESSORS.items()},
    "a.json": (json.dumps(ROWS, indent=1), {}, ROWS),
    "nested.json": (json.dumps({"book": GROUPS}), {"records": "book.rows"}, ROWS),
    "nested.jsonl": (as_jsonl(GROUPS), {"records": "rows"}, ROWS),
    "nested.parquet": (as_parquet(GROUPS, row_group_size=3), {"records": "rows"}, ROWS),
    "a.parquet": (as_parquet(ROWS, row_group_size=16), {}, ROWS),
    "a.parquet.gz": (gzip.compress(as_parquet(ROWS, row_group_size=16)), {}, ROWS),
    "a.arrow": (as_arrow(ROWS), {}, ROWS),
    "a.feather": (as_arrow(ROWS, pa.ipc.new_file), {}, ROWS),
    "a.csv": (as_csv(ROWS), {}, ROWS),
    "a.tsv": (as_csv(ROWS, delimiter="\t"), {}, ROWS),
    "lines.txt": ("\n".join(row["text"] for row in ROWS), {}, TEXTS),
    "paragraphs.txt": ("\n\n".join(row["text"] for row in ROWS), {"sample_by": "paragraph"}, TEXTS),
    "a.zip": (as_zip({"a.jsonl": as_jsonl(ROWS[:30]), "b/c.json": json.dumps(ROWS[30:])}), {}, ROWS),
    "a.tar": (TAR, {}, SAMPLES),
    "a.tar.zst": (COMPRESSORS["zst"](TAR), {}, SAMPLES),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    data, options, expected = CASES[request.param]
    with sizes(unit=1500, block=700):
        yield put(tmp_path / request.param, data), options, expected


def test_values_come_as_written_and_in_order(case):
    path, options, expected = case
    assert read(path, **options) == expected


def test_lanes_hold_every_record_once(case):
    path, options, expected = case
    assert_lanes_split(sd.source(path, **options), expected, lanes=3)
    assert_lanes_split(sd.source(path, **options).shuffle(8), expected, lanes=2)


def test_resumes_within_the_file(case):
    path, options, _ = case
    assert_resumes(lambda: sd.source(path, **options), cuts=[1, 13], batch_size=3)
    assert_resumes(lambda: sd.source(path, **options).shuffle(8).steps(15, global_batch_size=6, lanes=3), [7], 6)


@pytest.mark.parametrize("name", ["data", "data.jsonl", "DATA.CSV", "data.parquet", "data.txt.gz", "data.tar"])
def test_content_decides_where_the_name_misleads(tmp_path, name):
    for written in ["a.jsonl", "a.json", "a.jsonl.zst", "a.jsonl.xz", "a.parquet", "a.arrow", "a.zip", "a.tar.zst"]:
        data, _, expected = CASES[written]
        assert read(put(tmp_path / name, data)) == expected


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("a.") and "sv" not in name])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name):
    data = CASES[name][0]
    for kept in (len(data) // 3, len(data) // 2 + 1):
        assert name in refusal(put(tmp_path / name, data[:kept]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.txt", "a.jsonl.gz", "a.npy"])
def test_a_git_lfs_pointer_is_an_error(tmp_path, name):
    path = put(tmp_path / name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    options = {"format": "tokens", "dtype": "uint8"} if name == "a.npy" else {}
    assert "git lfs pull" in refusal(path, **options)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "web page"),
        ("a.csv", b"<html><body>Sign in</body></html>", "web page"),
        ("a.txt", b"%PDF-1.7\n", "PDF"),
        ("a.xlsx", as_zip({"[Content_Types].xml": "<Types/>"}), "office document"),
        ("a.parquet", b"Access denied", "not parquet"),
        ("a.tar", b"Access denied", "not webdataset"),
        ("a.dat", bytes(range(256)), "no known format"),
        ("a.gz", gzip.compress(bytes(range(256))), "no known format"),
    ],
)
def test_what_is_not_data_is_named(tmp_path, name, data, cause):
    assert cause in refusal(put(tmp_path / name, data))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", "a.csv", "a.zip"])
def test_columns_keeps_only_those(tmp_path, name):
    path = put(tmp_path / name, CASES[name][0])
    assert read(path, columns=["text"]) == TEXTS
    assert "no 'body'. Its columns are: id, text" in refusal(path, columns=["body"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", "a.csv"])
def test_a_missing_text_column_names_those_that_are_there(tmp_path, name):
    with pytest.raises(sd.StreamDataError, match=rf"{name}, (line|record) \d.*id, text"):
        list(sd.source(put(tmp_path / name, CASES[name][0])).tokenize("bytes", column="body"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.arrow", "a.tar", "a.zip"])
def test_filters_are_never_ignored(tmp_path, name):
    assert "work on Parquet" in refusal(put(tmp_path / name, CASES[name][0]), filters=[("id", "==", "1")])
