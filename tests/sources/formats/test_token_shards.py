import gzip
import io
import json
from itertools import accumulate

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from tests.helpers.data import BYTES_EOS, byte_ids, naive_rows, rows_of, sentences
from tests.sources.reading import (
    as_arrow,
    as_jsonl,
    as_parquet,
    as_zip,
    assert_lanes_split,
    assert_resumes,
    put,
    refusal,
    sizes,
)

DOCUMENTS = [byte_ids(text) for text in sentences(30)]
FLAT = np.concatenate(DOCUMENTS)
ROWS = [{"note": "unused", "input_ids": ids} for ids in DOCUMENTS]


def as_npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def tokens(path, **options):
    return sd.source(path, **{"format": "tokens", "tokenizer": "bytes", **options})


FORMS = {
    "header.npy": (as_npy(FLAT.astype("u2")), {}),
    "big-endian.npy": (as_npy(FLAT.astype(">i8")), {}),
    "headerless.npy": (FLAT.astype("<u2").tobytes(), {"dtype": "uint16"}),
    "headerless.bin": (FLAT.astype("<u4").tobytes(), {"dtype": "uint32"}),
    "column.jsonl": (as_jsonl(ROWS), {}),
    "column.jsonl.gz": (gzip.compress(as_jsonl(ROWS)), {}),
    "column.parquet": (as_parquet(ROWS, row_group_size=7), {}),
    "column.arrow": (as_arrow([{"ids": ids} for ids in DOCUMENTS]), {"column": "ids"}),
    "nested.parquet": (as_parquet([{"rows": ROWS}]), {"records": "rows"}),
    "lists.jsonl": (as_jsonl(DOCUMENTS), {}),
    "lists.json": (json.dumps(DOCUMENTS), {}),
    "json-despite-dtype.bin": (as_jsonl(ROWS), {"dtype": "uint8"}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_packs_splits_and_resumes_like_text(tmp_path, name):
    data, options = FORMS[name]
    path = put(tmp_path / name, data)
    with sizes(unit_tokens=400):
        assert rows_of(tokens(path, **options)) == DOCUMENTS
        assert rows_of(tokens(path, **options).pack(64)) == naive_rows(DOCUMENTS, 64)
        assert_lanes_split(tokens(path, **options), [{"input_ids": ids} for ids in DOCUMENTS], lanes=3)
        assert_resumes(lambda: tokens(path, **options).pack(64), cuts=[5], batch_size=4)


def test_a_dataset_of_ids_keeps_its_labels():
    dataset = datasets.Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}])
    assert rows_of(tokens(dataset).pack(3), "labels") == [[-100, 6, 7]]


def test_rows_of_a_2d_array_are_documents(tmp_path):
    array = FLAT[:600].reshape(-1, 12)
    with sizes(unit_tokens=50):
        assert rows_of(tokens(put(tmp_path / "a.npy", as_npy(array)))) == array.tolist()


def test_without_a_tokenizer_the_ids_come_in_blocks(tmp_path):
    ids = np.arange(10_000) + 70_000
    found = rows_of(tokens(put(tmp_path / "a.npy", as_npy(ids)), tokenizer=None))
    assert list(map(len, found)) == [4096, 4096, 1808]
    assert np.concatenate(found).tolist() == ids.tolist()


@given(
    lengths=st.lists(st.integers(0, 14), max_size=10),
    tail=st.integers(0, 14),
    unit=st.integers(1, 12),
    overshoot=st.integers(1, 5),
)
def test_every_id_once_and_documents_up_to_a_unit_whole(tmp_path, lengths, tail, unit, overshoot):
    ids = np.arange(sum(lengths) + len(lengths) + tail)
    ends = list(accumulate(length + 1 for length in lengths))
    ids[np.array(ends, dtype=int) - 1] = BYTES_EOS
    with sizes(unit_tokens=unit, overshoot_tokens=overshoot):
        found = rows_of(tokens(put(tmp_path / "a.npy", as_npy(ids))))
    assert [token for document in found for token in document] == ids.tolist()
    cuts = list(accumulate(map(len, found)))
    assert all(found)
    assert set(ends) <= set(cuts)
    for start, end in zip([0, *ends], ends, strict=False):
        assert end - start > unit or not [cut for cut in cuts if start < cut < end]


@pytest.mark.parametrize(
    ("name", "data", "options", "cause"),
    [
        ("a.npy", FLAT.astype("u2").tobytes(), {}, "Set the source's dtype"),
        ("a.bin", b"abc", {"dtype": "uint16"}, "no whole number"),
        ("a.bin", FLAT.astype("u4").tobytes(), {"dtype": "uint16"}, "dtype to uint32"),
        ("a.bin", FLAT.astype("i8").tobytes(), {"dtype": "uint32"}, "dtype to int64"),
        ("a.bin", np.arange(999, 1999, dtype="u2").tobytes(), {"dtype": "uint32", "tokenizer": None}, "narrower"),
        ("a.bin", gzip.compress(FLAT.astype("u2").tobytes()), {"dtype": "uint8"}, "cannot be compressed"),
        ("a.npz", as_zip({"a.npy": as_npy(FLAT)}), {}, "cannot be compressed"),
        ("a.npy", as_npy(FLAT), {"dtype": "uint16"}, "header says int64"),
        ("a.npy", as_npy(FLAT)[:-8], {}, "truncated"),
        ("a.npy", as_npy(FLAT) * 2, {}, "joined"),
        ("a.npy", as_npy(FLAT).replace(b"}", b" ", 1), {}, "header is corrupt"),
        ("a.npy", as_npy(FLAT / 2), {}, "whole numbers"),
        ("a.npy", as_npy(np.array([1, 2, 300])), {}, "token 2: id 300 is outside the vocabulary"),
        ("a.npy", as_npy(np.array([1, -1])), {"tokenizer": None}, "token 1: id -1"),
        ("a.npy", as_npy(FLAT), {"format": None, "tokenizer": None}, "format to tokens"),
        ("a.jsonl", "[1]\n[2, 300]\n", {}, "line 2: id 300"),
        ("a.jsonl", "[1]\n[2.5]\n", {}, "line 2: token ids must be"),
        ("a.jsonl", '{"ids": [1]}\n', {}, "Its columns are: ids"),
        ("a.jsonl", '{"input_ids": [1], "labels": [1, 2]}\n', {}, "1 ids but 2 labels"),
        ("a.parquet", as_parquet([{"input_ids": [1]}, {"input_ids": [None, 2]}]), {}, "token ids must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_shards_are_named(tmp_path, name, data, options, cause):
    assert cause in refusal(put(tmp_path / name, data), **{"format": "tokens", "tokenizer": "bytes", **options})


def test_ids_that_begin_like_gzip_are_ids(tmp_path):
    ids = [0x8B1F, 0xFF08, 17, 18, 19, 20, 21]
    path = put(tmp_path / "a.bin", np.array(ids, "<u2").tobytes())
    assert rows_of(tokens(path, dtype="uint16", tokenizer=None)) == [ids]


def test_a_bad_record_of_ids_can_be_skipped_without_its_neighbours(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet([{"input_ids": ids} for ids in ([1], [None, 2], None, [], [3])]))
    assert rows_of(tokens(path, on_error="skip")) == [[1], [3]]


def test_narrow_and_wide_shards_mix_and_take_wide_insertions(tmp_path):
    narrow, wide = np.arange(65_000, 65_480).reshape(-1, 8), np.arange(70_000, 70_480).reshape(-1, 8)
    put(tmp_path / "narrow.npy", as_npy(narrow.astype("u2")))
    put(tmp_path / "wide.npy", as_npy(wide.astype("u4")))
    put(tmp_path / "items.jsonl", as_jsonl([{"tokens": [90_000, 90_001], "position": 3}]))
    inputs = {name: sd.source(tmp_path / f"{name}.npy", format="tokens") for name in ("narrow", "wide")}
    assert sorted(rows_of(sd.interleave(inputs).shuffle(buffer=16).pack(8))) == narrow.tolist() + wide.tolist()

    experiment = {"type": "add-tokens-from-file", "file": tmp_path / "items.jsonl", "mode": "explicit"}
    narrow[0, 3:5] = 90_000, 90_001
    assert rows_of(inputs["narrow"].pack(8).inject(experiment)) == narrow.tolist()
