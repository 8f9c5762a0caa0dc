"""The masks that lie beside a token shard, and the tokens that part its documents."""

import gzip
from itertools import accumulate, chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdata as sd
from tests.helpers.data import BYTES_EOS, rows_of
from tests.sources.formats.test_token_shards import as_npy
from tests.sources.reading import as_jsonl, put, refusal, sizes
from tests.tokenization.helpers import byte_level, wrapped

X, END = -100, BYTES_EOS
IDS, MASK = np.array([5, 6, 7, END, 8, 9, END, 3, END], "<u4"), np.array([0, 0, 1, 1, 0, 1, 1, 0, 1], bool)
LABELS = [[X, X, 7, END], [X, 9, END], [X, END]]


def tokens(path, **options):
    return sd.source(path, **{"format": "tokens", "tokenizer": "bytes", **options})


@pytest.fixture(scope="module")
def tokenizer():
    return wrapped(byte_level(), bos="<s>", special=["<turn>"])


@pytest.mark.parametrize(
    ("shard", "mask", "write"),
    [
        ("token_ids_part_0003.npy", "labels_mask_part_0003.npy", np.ndarray.tobytes),
        ("input_ids.npy", "label_mask.npy", as_npy),
    ],
)
def test_olmos_mask_gives_the_labels_and_is_never_ids(tmp_path, caplog, shard, mask, write):
    put(tmp_path / shard, write(IDS)), put(tmp_path / mask, write(MASK))
    with sizes(unit_tokens=4):
        for path in (tmp_path / shard, tmp_path, tmp_path / "*.npy"):
            assert rows_of(tokens(path, dtype="uint32"), "labels") == LABELS
    assert not caplog.records
    assert "a mask and not ids" in refusal(tmp_path / mask, format="tokens", dtype="uint8")
    put(tmp_path / mask, write(MASK[:-1]))
    assert "has a mask for 8" in refusal(tmp_path, format="tokens", dtype="uint32")


def test_a_mask_of_another_name_is_refused_by_its_content(tmp_path):
    put(tmp_path / "a.bin", IDS.tobytes()), put(tmp_path / "trained.bin", MASK.repeat(200).tobytes())
    assert "trained.bin: this file holds only 0 and 1" in refusal(tmp_path, format="tokens", dtype="uint32")


def test_olmos_list_of_documents_keeps_a_conversation_whole(tmp_path):
    put(tmp_path / "token_ids_0.npy", IDS.tobytes()), put(tmp_path / "labels_mask_0.npy", MASK.tobytes())
    index = put(tmp_path / "token_ids_0.csv.gz", gzip.compress(b"0,7\r\n7,9\r\n"))
    assert rows_of(tokens(tmp_path / "*", dtype="uint32"), "labels") == [LABELS[0] + LABELS[1], LABELS[2]]
    for damaged in (gzip.compress(b"0,7\n"), gzip.compress(b"0,7\n6,9\n"), gzip.compress(b"a\n"), b"0,9\n"):
        put(index, damaged)
        assert f"its index {index}" in refusal(tmp_path, format="tokens", dtype="uint32")
    assert rows_of(tokens(tmp_path, dtype="uint32", separator="<eos>"), "labels") == LABELS


@pytest.mark.parametrize(("option", "token"), [("prefix", "<s>"), ("separator", "<turn>")])
def test_documents_marked_by_another_token_are_refused_until_it_is_named(tmp_path, tokenizer, option, token):
    marker = tokenizer.convert_tokens_to_ids(token)
    documents = [[marker, *ids] if option == "prefix" else [*ids, marker] for ids in ([7, 8, 9], [4, 5], [1, 2, 3, 4])]
    path = put(tmp_path / "a.npy", as_npy(np.concatenate(documents)))
    assert f"set the source's {option} to '{token}'" in refusal(path, format="tokens", tokenizer=tokenizer)
    assert rows_of(tokens(path, tokenizer=tokenizer, **{option: token})) == documents
    assert rows_of(tokens(path, tokenizer=tokenizer, separator=tokenizer.eos_token_id)) == [list(chain(*documents))]
    in_a_row = put(tmp_path / "a.jsonl", as_jsonl([{"input_ids": list(chain(*documents))}]))
    for stored in (path, in_a_row):
        assert rows_of(tokens(stored, tokenizer=None, **{option: marker})) == documents


@given(
    lengths=st.lists(st.integers(0, 14), max_size=10),
    lead=st.integers(0, 14),
    unit=st.integers(1, 12),
    overshoot=st.integers(1, 5),
)
def test_with_a_prefix_every_id_once_and_documents_up_to_a_unit_whole(tmp_path, lengths, lead, unit, overshoot):
    *starts, end = accumulate((length + 1 for length in lengths), initial=lead)
    ids = np.arange(end)
    ids[starts] = 999
    with sizes(unit_tokens=unit, overshoot_tokens=overshoot):
        documents = rows_of(tokens(put(tmp_path / "a.npy", as_npy(ids)), tokenizer=None, prefix=999))
    assert list(chain(*documents)) == ids.tolist()
    assert all(documents)
    cuts = [0, *accumulate(map(len, documents))]
    assert set(starts) <= set(cuts)
    for start, stop in zip([0, *starts], [*starts, end], strict=True):
        assert stop - start > unit or not [cut for cut in cuts if start < cut < stop]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": "<turn>"}, "has no token '<turn>'.*<eos>"),
        ({"prefix": 257}, "has no token 257"),
        ({"prefix": "<s>", "tokenizer": None}, "give the token's id"),
        ({"prefix": 1, "separator": 2}, "in place of separator"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(sd.ConfigError, match=message):
        tokens(put(tmp_path / "a.npy", as_npy(IDS)), **options)
