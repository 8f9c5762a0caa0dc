"""Token files in the layouts that llm.c, Megatron and datatrove write."""

import json
import random
import struct
from itertools import accumulate, chain, islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from streamdata.sources.stores.local import LocalStore
from tests.helpers.data import byte_ids, naive_rows, rows_of, sentences
from tests.helpers.web import FileServer
from tests.sources.reading import assert_lanes_split, assert_resumes, put, refusal, sizes

DOCUMENTS = [byte_ids(text) for text in sentences(30)]
UNSEPARATED = [ids[:-1] for ids in DOCUMENTS]  # only an index can tell these apart
FLAT = np.concatenate(DOCUMENTS)
CODES = {"u1": 1, "i4": 4, "i8": 5, "f4": 7, "u2": 8}


def llm_c(ids, magic=20240520, dtype="<u2"):
    return struct.pack("<3i1012x", magic, 1, len(ids)) + np.array(ids, dtype).tobytes()


def megatron(prefix, sequences, dtype="u2", marks=None, modes=False):
    marks = range(len(sequences) + 1) if marks is None else marks
    lengths = list(map(len, sequences))
    offsets = [0, *accumulate(length * np.dtype(dtype).itemsize for length in lengths)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(marks))
    body = struct.pack(f"<{len(lengths)}i{len(lengths) + len(marks)}q", *lengths, *offsets, *marks)
    put(prefix.with_suffix(".idx"), header + body + bytes(len(lengths) * modes))
    return put(prefix.with_suffix(".bin"), np.array(list(chain(*sequences)), dtype).tobytes())


def datatrove(prefix, documents, dtype="u2"):
    ends = list(accumulate(map(len, documents)))
    put(prefix.with_suffix(".ds.index"), np.array(ends, "<u8").tobytes())
    put(prefix.with_suffix(".ds.metadata"), f"org/name|{dtype[1]}\n{ends[-1]}\n1.00 kT")
    return put(prefix.with_suffix(".ds"), np.array(list(chain(*documents)), dtype).tobytes())


def tokens(path, **options):
    return sd.source(path, format="tokens", **options)


def small_pages(documents):
    return mock.patch("streamdata.sources.formats.token_indexes.PAGE_DOCUMENTS", documents)


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "uint16"), (20240801, "uint32"), (20240520, "uint32")])
def test_an_llm_c_header_gives_the_dtype_and_is_never_ids(tmp_path, magic, dtype):
    path = put(tmp_path / "train_000001.bin", llm_c(FLAT, magic, dtype))
    with sizes(unit_tokens=400):
        assert rows_of(tokens(path, tokenizer="bytes")) == DOCUMENTS
    assert rows_of(tokens(path, dtype=dtype).pack(len(FLAT))) == [FLAT.tolist()]


def test_ids_that_only_begin_like_that_header_are_ids(tmp_path):
    ids = [*np.array([20240520, 1], "<i4").view("<u2").tolist(), *range(1, 600)]
    assert rows_of(tokens(put(tmp_path / "a.bin", np.array(ids, "<u2").tobytes()), dtype="uint16")) == [ids]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (llm_c(FLAT)[:-2], {}, "truncated"),
        (llm_c(FLAT) * 2, {"dtype": "uint16"}, "joined"),
        (llm_c(FLAT), {"dtype": "uint32"}, "header says uint16"),
        (llm_c(FLAT, 20240522), {"dtype": "uint16"}, "evaluation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_does_not_fit_is_named(tmp_path, data, options, cause):
    assert cause in refusal(put(tmp_path / "a.bin", data), format="tokens", **options)


@pytest.mark.parametrize(
    ("write", "dtype"), [(megatron, "u2"), (megatron, "i4"), (megatron, "u1"), (datatrove, "u2"), (datatrove, "u4")]
)
def test_an_index_gives_the_dtype_and_the_documents(tmp_path, caplog, write, dtype):
    shard = write(tmp_path / "web_text_document", UNSEPARATED, dtype)
    with sizes(unit_tokens=300), small_pages(4):
        for path in (shard, tmp_path, tmp_path / "web_text_document*", sorted(tmp_path.iterdir())):
            assert rows_of(tokens(path)) == UNSEPARATED
        assert rows_of(tokens(shard, tokenizer="bytes").pack(64)) == naive_rows(UNSEPARATED, 64)
        assert_lanes_split(tokens(shard), [{"input_ids": ids} for ids in UNSEPARATED], lanes=3)
        assert_resumes(lambda: tokens(shard).shuffle(8).pack(64), cuts=[5], batch_size=4)
    assert not caplog.records


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_an_index_is_found_beside_a_remote_shard(tmp_path, s3, write):
    shard, bucket = write(tmp_path / "a", UNSEPARATED), s3.upload(tmp_path)
    for path in (bucket, f"{bucket}/{shard.name}"):
        assert rows_of(tokens(path, storage_options={"endpoint_url": s3.endpoint})) == UNSEPARATED
    with FileServer(tmp_path) as server:
        (url,) = (url for url in server.urls() if url.endswith(shard.name))
        assert rows_of(tokens(url)) == UNSEPARATED


def test_megatrons_prefix_names_its_shard(tmp_path):
    megatron(tmp_path / "web", UNSEPARATED)
    assert rows_of(tokens(tmp_path / "web")) == UNSEPARATED


@given(
    lengths=st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=9),
    unit=st.integers(1, 12),
    page=st.integers(1, 5),
    modes=st.booleans(),
)
def test_every_document_once_wherever_units_and_pages_end(tmp_path, lengths, unit, page, modes):
    numbers = iter(range(1000))
    nested = [[list(islice(numbers, length)) for length in document] for document in [*lengths, [1], *lengths]]
    documents = [list(chain(*sequences)) for sequences in nested]
    marks = [0, *accumulate(map(len, nested))]
    shards = megatron(tmp_path / "a", list(chain(*nested)), "i4", marks, modes), datatrove(tmp_path / "b", documents)
    with sizes(unit_tokens=unit), small_pages(page):
        for shard in shards:
            assert rows_of(tokens(shard)) == [ids for ids in documents if ids]


def test_sequences_are_documents_where_the_index_lists_none(tmp_path):
    assert rows_of(tokens(megatron(tmp_path / "a", UNSEPARATED, marks=[0]))) == UNSEPARATED


def test_a_large_index_is_read_only_where_it_is_needed(tmp_path):
    shard = megatron(tmp_path / "a", [[i % 1000] * 20 for i in range(100_000)])
    with mock.patch.object(LocalStore, "fetch", autospec=True, side_effect=LocalStore.fetch) as fetch:
        assert rows_of(tokens(shard).take(2)) == [[0] * 20, [1] * 20]
    reads = [stop - start for (_, file, start, stop), _ in fetch.call_args_list if file.path.endswith(".idx")]
    assert sum(reads) < shard.with_suffix(".idx").stat().st_size / 3


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_with_a_dtype_an_index_changes_neither_rows_nor_states(tmp_path, write):
    shard = write(tmp_path / "with" / "a", [FLAT[:100], FLAT[100:]])
    alone = put(tmp_path / "without" / shard.name, shard.read_bytes())
    first, second = (
        tokens(path, dtype="uint16", tokenizer="bytes").shuffle(8).pack(64) for path in (alone, shard.parent / "*")
    )
    saved, resumed = first.loader(), second.loader()
    next(iter(saved))
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert [batch["input_ids"][0].tolist() for batch in resumed] == rows_of(first)[1:]


def test_a_state_notices_another_index(tmp_path):
    saved = tokens(megatron(tmp_path / "a", UNSEPARATED)).loader()
    next(iter(saved))
    state, flat = saved.state_dict(), list(chain(*UNSEPARATED))
    resumed = tokens(megatron(tmp_path / "a", [flat[:7], flat[7:20], flat[20:]])).loader()
    with pytest.raises(sd.StateError, match="other content"):
        resumed.load_state_dict(state)
        list(resumed)


@pytest.mark.parametrize("ending", [".idx", ".ds.index", ".ds.metadata"])
def test_an_index_alone_is_never_ids(tmp_path, ending):
    megatron(tmp_path / "a", DOCUMENTS), datatrove(tmp_path / "a", DOCUMENTS)
    assert "holds no ids" in refusal(tmp_path / f"a{ending}", format="tokens", dtype="uint8")


@pytest.mark.parametrize(("write", "ending"), [(megatron, ".idx"), (datatrove, ".ds.index")])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-8], lambda data: b"", lambda data: data[:-48] + data[-40:-32] + data[-48:-40] + data[-32:]],
)
def test_a_damaged_index_is_named_and_a_dtype_does_without_it(tmp_path, write, ending, damage):
    shard, index = write(tmp_path / "a", DOCUMENTS), tmp_path / f"a{ending}"
    put(index, damage(index.read_bytes()))
    assert f"its index {index}" in (message := refusal(shard, format="tokens"))
    assert "set the source's dtype" in message
    assert rows_of(tokens(shard, dtype="uint16", tokenizer="bytes")) == DOCUMENTS


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_a_truncated_shard_does_not_fit_its_index(tmp_path, write):
    shard = write(tmp_path / "a", DOCUMENTS)
    assert "describes" in refusal(put(shard, shard.read_bytes()[:-2]), format="tokens")


def test_an_indexed_document_is_within_the_limit_of_a_record(tmp_path):
    shard = megatron(tmp_path / "a", [[1], FLAT])
    assert "token 1: a record is larger" in refusal(shard, format="tokens", max_record_bytes=1000)


def test_datatroves_metadata_gives_the_dtype_where_there_is_no_index(tmp_path):
    shard = datatrove(tmp_path / "a", DOCUMENTS, "u4")
    (tmp_path / "a.ds.index").unlink()
    assert rows_of(tokens(shard, tokenizer="bytes")) == DOCUMENTS


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}])
def test_datatroves_loss_file_gives_the_labels(tmp_path, options):
    datatrove(tmp_path / "a", DOCUMENTS)
    trained = random.Random(0).choices([0, 1], k=len(FLAT))
    put(tmp_path / "a.ds.loss", bytes(trained))
    with sizes(unit_tokens=300):
        labels = rows_of(tokens(tmp_path, tokenizer="bytes", **options), "labels")
    assert list(chain(*labels)) == [token if flag else -100 for token, flag in zip(FLAT, trained, strict=True)]
    put(tmp_path / "a.ds.loss", bytes(trained[:-1]))
    assert "has a mask for" in refusal(tmp_path, format="tokens", **options)


def test_a_folder_of_datatrove_shards_is_read_past_its_notes(tmp_path):
    datatrove(tmp_path / "a", [[1, 2, 3], [4, 5]])
    put(tmp_path / "stats.json", '{"documents": 2}')
    assert [row["input_ids"].tolist() for row in sd.source(tmp_path, format="tokens")] == [[1, 2, 3], [4, 5]]
