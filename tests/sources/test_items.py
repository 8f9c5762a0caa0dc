"""Side files, such as insertions and lists of terms."""

import gzip

import pytest

import streamdata as sd
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.items import read_items
from tests.sources.reading import as_parquet, put


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.jsonl", '\ufeff{"text": "a"}\r\n\r\n{"text": "b"}', {1: "a", 3: "b"}),
        ("a.jsonl", '"a"\n"b"\n', {1: "a", 2: "b"}),
        ("a.jsonl", "[1, 2]\n\n[3]\n", {1: [1, 2], 3: [3]}),
        ("a.jsonl", '["1", "2"]\n["3"]\n', {1: ["1", "2"], 2: ["3"]}),
        ("a.jsonl", "[1, 2]", {1: [1, 2]}),
        ("a.jsonl", f"{[1] * 9000}\n[2]", {1: [1] * 9000, 2: [2]}),
        ("a.jsonl.gz", gzip.compress("[1]\n[2]\n".encode("utf-16")), {1: [1], 2: [2]}),
        ("a.json", '["a", "b"]\n', {1: "a", 2: "b"}),
        ("a.json", "[\n[1, 2],\n[3]\n]", {2: [1, 2], 3: [3]}),
        ("a.txt", "[1] a note\n\nb\n", {1: "[1] a note", 3: "b"}),
        ("a.csv", ",text\n0,a\n1,b\n", {2: "a", 3: "b"}),
        ("a.parquet", as_parquet([{"text": "a"}, {"text": "b"}]), {1: "a", 2: "b"}),
    ],
    ids=lambda value: "",
)
def test_items_come_with_their_lines(tmp_path, name, data, expected):
    items = read_items(put(tmp_path / name, data))
    assert {item.line: item.record.get(BARE_VALUE, item.record.get("text")) for item in items} == expected


def test_a_bad_item_is_named_without_an_offer_to_skip_it(tmp_path):
    with pytest.raises(sd.StreamDataError, match=r"a.jsonl, line 2: invalid JSON") as caught:
        list(read_items(put(tmp_path / "a.jsonl", '"a"\n"b\n')))
    assert "on_error" not in str(caught.value)
