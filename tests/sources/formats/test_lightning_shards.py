"""LitData's chunks of ids, and litgpt's packed files."""

import pytest

import streamdata as sd
from tests.helpers.data import BYTES_EOS, byte_ids, rows_of, sentences
from tests.helpers.shards import as_litgpt, write_litdata
from tests.sources.reading import COMPRESSORS, assert_lanes_split, assert_resumes, put, refusal, sizes

DOCUMENTS = [byte_ids(text) for text in sentences(30)]
UNSEPARATED = [ids[:-1] for ids in DOCUMENTS]
FLAT = [token for ids in DOCUMENTS for token in ids]


def tokens(path, **options):
    return sd.source(path, format="tokens", **options)


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"dtype": "<u2", "data_format": ["no_header_numpy:5"]},
        {"dtype": "<i8", "data_format": ["no_header_tensor:18"], "item_loader": "PyTreeLoader"},
        {"compress": COMPRESSORS["zst"]},
    ],
    ids=["int32", "uint16", "with sizes", "zstd"],
)
def test_each_item_of_a_chunk_is_a_document(tmp_path, caplog, written):
    chunk = write_litdata(tmp_path, UNSEPARATED, **written)
    with sizes(unit_samples=1000):
        for path in (chunk, tmp_path, tmp_path / "*"):
            assert rows_of(tokens(path)) == UNSEPARATED
        assert_lanes_split(tokens(tmp_path), [{"input_ids": ids} for ids in UNSEPARATED], lanes=3)
        assert_resumes(lambda: tokens(tmp_path).shuffle(8).pack(64), cuts=[5], batch_size=4)
    assert not caplog.records


@pytest.mark.parametrize(
    ("written", "options", "cause"),
    [
        ({}, {"dtype": "uint16"}, "says int32, not uint16"),
        ({}, {"format": None}, "format to tokens"),
        ({"data_format": ["str", "pickle"]}, {"dtype": "int32"}, "this holds str, pickle"),
        ({"data_format": ["no_header_tensor:1"]}, {}, "one array of ids"),
        ({"compression_level": "batch"}, {}, "compressed in parts"),
        ({"encryption": {"algorithm": "fernet"}}, {}, "encrypted"),
    ],
)
def test_chunks_that_are_not_read_are_named(tmp_path, written, options, cause):
    write_litdata(tmp_path, DOCUMENTS, **written)
    assert cause in refusal(tmp_path, **{"format": "tokens", **options})


def test_the_table_of_a_chunk_never_becomes_ids(tmp_path):
    chunk = write_litdata(tmp_path / "set", DOCUMENTS)
    whole = chunk.read_bytes()
    assert rows_of(tokens(chunk, dtype="int32")) == DOCUMENTS
    for damaged in (whole[:-4], whole[:40], whole * 2, b"\xff" * 4 + whole[4:]):
        assert "damaged or truncated" in refusal(put(chunk, damaged), format="tokens", dtype="int32")
    assert "index.json that describes it" in refusal(put(tmp_path / "a.bin", whole), format="tokens", dtype="int32")
    put(chunk.with_name("chunk-0-1.bin"), whole), chunk.unlink()
    assert "missing, such as chunk-0-0.bin" in refusal(chunk.parent, format="tokens")


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_litgpts_header_gives_the_dtype_and_is_never_ids(tmp_path, dtype):
    path = put(tmp_path / "train_0000000000.bin", as_litgpt(FLAT, dtype))
    with sizes(unit_tokens=400):
        assert rows_of(tokens(path, tokenizer="bytes")) == DOCUMENTS
    assert rows_of(tokens(path, dtype=dtype).pack(len(FLAT))) == [FLAT]


@pytest.mark.parametrize("filling", [2, 9, 20_000])
def test_what_fills_up_litgpts_last_file_is_not_trained(tmp_path, filling):
    path = put(tmp_path / "a.bin", as_litgpt(FLAT + [BYTES_EOS] * filling))
    assert rows_of(tokens(path, tokenizer="bytes")) == DOCUMENTS
    opened = [[1, 7, 7], [1, 8]]
    assert rows_of(tokens(put(path, as_litgpt([1, 7, 7, 1, 8] + [1] * filling)), prefix=1)) == opened
    assert rows_of(tokens(put(path, as_litgpt([1, 8, 1, 7, 7])), prefix=1)) == opened[::-1]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (as_litgpt(FLAT)[:-2], {}, "truncated"),
        (as_litgpt(FLAT)[:9], {}, "header is not litgpt's"),
        (as_litgpt(FLAT) * 2, {"dtype": "uint16"}, "joined"),
        (as_litgpt(FLAT), {"dtype": "int32"}, "header says uint16"),
        (as_litgpt(FLAT, "float32"), {}, "whole numbers"),
        (as_litgpt(FLAT), {"format": None}, "format to tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_packed_file_that_does_not_fit_its_header_is_named(tmp_path, data, options, cause):
    assert cause in refusal(put(tmp_path / "a.bin", data), **{"format": "tokens", **options})
