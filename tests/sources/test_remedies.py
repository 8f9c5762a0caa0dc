"""The advice of each refusal, followed: it must lead to the records, and not to another refusal."""

import gzip
import json
import os
import re
import subprocess
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from tests.sources.formats.test_token_makers import llm_c
from tests.sources.formats.test_token_shards import as_npy
from tests.sources.reading import as_jsonl, as_parquet, as_tar, as_zip, plain, put, read, refusal

ROW, LONG = {"text": "café"}, {"text": "x" * 20_000}
LINE, IDS = as_jsonl([ROW]), np.arange(1000, 1200)
DOCUMENT, TOKENS = {"input_ids": IDS}, {"format": "tokens"}
BAD_DAY = as_parquet(pa.table({"text": ["café"], "day": pa.array([2**30], pa.date32())}))

# The file, the options that are refused, the advice, the options that follow it, and the record that then comes.
BY_AN_OPTION = [
    (
        "a.jsonl",
        as_jsonl([LONG]),
        {"max_record_bytes": 99},
        "raise the source's max_record_bytes",
        {"max_record_bytes": 10**5},
        LONG,
    ),
    (
        "a.json",
        json.dumps({"rows": [ROW] * 9}),
        {"max_record_bytes": 99},
        "records= can point",
        {"records": "rows"},
        ROW,
    ),
    (
        "a.json",
        json.dumps({"rows": [ROW] * 999}),
        {"max_record_bytes": 99},
        "records= can point",
        {"records": "rows"},
        ROW,
    ),
    ("a.json", json.dumps({"rows": [ROW]}), {"records": "row"}, "keys here are: rows", {"records": "rows"}, ROW),
    ("a.jsonl", LINE, {"columns": ["txt"]}, "Its columns are: text", {"columns": ["text"]}, ROW),
    ("a.jsonl", b"7\n" + LINE, {}, "set on_error: skip", {"on_error": "skip"}, ROW),
    ("a.jsonl", LINE.decode().encode("cp1252"), {}, "such as cp1252", {"encoding": "cp1252"}, ROW),
    ("a.csv", "é\nx".encode("cp1252"), {}, "such as cp1252", {"encoding": "cp1252"}, {"é": "x"}),
    ("a.txt", "café".encode("cp1252"), {"encoding": "ascii"}, "to the real one", {"encoding": "cp1252"}, ROW),
    ("a.txt", "강".encode("utf-16-be"), {"encoding": "utf-16"}, "utf-16-be", {"encoding": "utf-16-be"}, {"text": "강"}),
    ("a.txt", "<html>", {}, "set the format to text", {"format": "text"}, {"text": "<html>"}),
    ("a.bin", "café", {}, "set the format to text", {"format": "text"}, ROW),
    ("a.parquet", "text\ncafé", {}, "whatever its name says.*csv", {"format": "csv"}, ROW),
    ("a.txt", "café", {"format": "parquet"}, "whatever the source's format says.*text", {"format": "text"}, ROW),
    ("a.csv", 'text\n"a" b', {}, "quoting: false", {"quoting": False}, {"text": '"a" b'}),
    ("a.csv", "a:b\n1,5:2", {}, "set delimiter", {"delimiter": ":"}, {"a": "1,5", "b": "2"}),
    ("a.csv", "Title,,Title\ntext\ncafé", {}, "set skip_rows", {"skip_rows": 1}, ROW),
    ("a.zip", as_zip({"a.jsonl": LINE}), {"members": "b"}, "holds a.jsonl", {"members": "a.jsonl"}, ROW),
    (
        "a.parquet",
        BAD_DAY,
        {"filters": [("dy", "!=", 1)]},
        "columns are: text, day",
        {"filters": [("text", "!=", "")], "columns": ["text"]},
        ROW,
    ),
    ("a.parquet", BAD_DAY, {"filters": [("day", "not in", [])]}, "the source's columns", {"columns": ["text"]}, ROW),
    ("a", IDS.astype("u2").tobytes(), {}, "tokens with their dtype", TOKENS | {"dtype": "uint16"}, DOCUMENT),
    ("a.bin", IDS.astype("u2").tobytes(), {}, "tokens, and its dtype", TOKENS | {"dtype": "uint16"}, DOCUMENT),
    ("a.dat", llm_c(IDS), {}, "format to tokens", TOKENS, DOCUMENT),
    ("a.bin", llm_c(IDS), TOKENS | {"dtype": "int64"}, "Remove the source's dtype", {"dtype": None}, DOCUMENT),
    ("a.npy", as_npy(IDS), TOKENS | {"dtype": "uint16"}, "Remove the source's dtype", {"dtype": None}, DOCUMENT),
    ("a.jsonl", as_jsonl([{"ids": IDS.tolist()}]), TOKENS, "are: ids.*source's column", {"column": "ids"}, DOCUMENT),
    ("a.jsonl", LINE, TOKENS, "in place of format: tokens", {"format": None}, ROW),
]

# The file, the options, the advice, and the file as it is after following that.
BY_MENDING = [
    ("a.jsonl", LINE.strip() + LINE, {}, "on a line of its own", LINE * 2),
    ("a.jsonl", '"café"', {}, 'Write it as {"text"', LINE),
    ("a.jsonl", "{'text': 'café'}", {}, "double quotes", LINE),
    ("a.json", b"[%s,]" % LINE, {}, "Remove the trailing comma", b"[%s]" % LINE),
    ("a.json", b"[%s // one\n]" % LINE, {}, "no comments", b"[%s\n]" % LINE),
    ("a.jsonl", b"```json\n%s```" % LINE, {}, "Markdown fence", LINE),
    ("a.jsonl", '{"n": %s}' % ("1" * 5000), {}, "Write it as a string", '{"n": "%s"}' % ("1" * 5000)),
    ("a.csv", "text\na,b", {}, "put that value in quotes", 'text\n"a,b"'),
    ("a.csv", 'text\n"a" b', {}, "double the quotes", 'text\n"""a"" b"'),
    ("a.csv", "text\na\rb", {"quoting": False}, "carriage return. Remove it", "text\nab"),
    ("a.zip", as_zip({"a.zip": as_zip({"a.jsonl": LINE})}), {}, "Unpack the outer", as_zip({"a.jsonl": LINE})),
    ("a.zip", as_zip({"a.txt": "a"}, zipfile.ZIP_STORED) * 2, {}, "separate files", as_zip({"a.txt": "a"})),
    ("a.bin", gzip.compress(llm_c(IDS)), TOKENS, "Unpack it", llm_c(IDS)),
    ("a.parquet", gzip.compress(as_parquet([ROW])), {"max_record_bytes": 199}, "Unpack it", as_parquet([ROW])),
    ("a.tar", as_tar({"a": b"x"}), {}, "extension of its own", as_tar({"a.txt": b"x"})),
    ("a.tar", as_tar({"a.json": b'"\xe9"'}), {}, "UTF-8. Save it as UTF-8. To", as_tar({"a.json": LINE})),
]


def by_advice(rows):
    return [pytest.param(*row, id=row[3]) for row in rows]


@pytest.mark.parametrize(("name", "data", "options", "advice", "changes", "record"), by_advice(BY_AN_OPTION))
def test_advice_to_change_an_option(tmp_path, name, data, options, advice, changes, record):
    path = put(tmp_path / name, data)
    assert re.search(advice, refusal(path, **options))
    assert plain(read(path, **options | changes)[0]) == plain(record)


@pytest.mark.parametrize(("name", "data", "options", "advice", "mended"), by_advice(BY_MENDING))
def test_advice_to_change_the_file(tmp_path, name, data, options, advice, mended):
    assert advice in refusal(put(tmp_path / name, data), **options)
    assert read(put(tmp_path / name, mended), **options)


@pytest.mark.parametrize("written", ["uint16", "uint32", "int64"])
def test_the_dtype_that_is_advised_is_the_right_one(tmp_path, written):
    path = put(tmp_path / "a.bin", IDS.repeat(4).astype(written).tobytes())
    for wrong in {"uint16", "uint32", "int64"} - {written}:
        assert refusal(path, dtype=wrong, **TOKENS).endswith(f" {written}.")


def test_links_in_a_tar_archive(tmp_path):
    os.link(put(tmp_path / "1.txt", "a"), tmp_path / "2.txt")
    (tmp_path / "3.txt").symlink_to("1.txt")
    pack = ["tar", "-cf", "a.tar", "1.txt", "2.txt", "3.txt"]
    subprocess.run(pack, cwd=tmp_path, check=True)
    flags = re.search("Pack it with tar (.*),", refusal(tmp_path / "a.tar"))[1].split()
    if subprocess.run([*pack, *flags], cwd=tmp_path).returncode:
        pytest.skip("this is not GNU tar")
    assert [record["txt"] for record in read(tmp_path / "a.tar")] == ["a"] * 3
