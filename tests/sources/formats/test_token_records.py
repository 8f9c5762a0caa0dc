"""Ids in a column, and the labels, masks and boundaries beside them."""

import io

import datasets
import numpy as np
import pytest

import streamdata as sd
from tests.helpers.data import rows_of
from tests.sources.reading import as_arrow, as_jsonl, as_parquet, assert_lanes_split, assert_resumes, put, refusal

X = -100


@pytest.fixture(params=["jsonl", "parquet", "arrow", "dataset"])
def source(request, tmp_path):
    def make(rows, **options):
        if request.param == "dataset":
            return sd.source(datasets.Dataset.from_list(rows), format="tokens", **options)
        data = {"jsonl": as_jsonl, "parquet": as_parquet, "arrow": as_arrow}[request.param](rows)
        return sd.source(put(tmp_path / f"a.{request.param}", data), format="tokens", **options)

    return make


def packed(stream, length):
    (row,) = stream.pack(length)
    return row["input_ids"].tolist(), row["labels"].tolist()


def test_padding_is_removed_on_either_side(source):
    masks = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1], [2, 2, 2, 0]]
    stream = source([{"input_ids": [1, 2, 3, 4], "attention_mask": mask} for mask in masks])
    assert packed(stream, 8) == ([1, 2, 2, 3, 4, 1, 2, 3],) * 2
    assert [list(document) for document in stream] == [["input_ids"]] * 3


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("completion_mask", int),
        ("assistant_masks", int),
        ("assistant_mask", int),
        ("response_mask", int),
        ("loss_mask", float),
        ("loss_masks", int),
        ("label_mask", bool),
        ("labels_mask", bool),
    ],
)
def test_a_loss_mask_takes_the_label_away(source, name, kind):
    rows = [{"input_ids": [5, 6, 7], name: list(map(kind, [0, 1, 1]))}, {"input_ids": [8], name: None}]
    assert packed(source(rows), 4) == ([5, 6, 7, 8], [X, 6, 7, 8])


def test_labels_and_all_masks_apply_together(source):
    masks = {"attention_mask": [0, 1, 1, 1, 1], "completion_mask": [1, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1]}
    rows = [{"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, X, 4, 5], **masks}]
    assert packed(source(rows), 4) == ([2, 3, 4, 5], [X, X, X, 5])
    assert packed(source(rows, columns=["input_ids", "attention_mask"]), 4) == ([2, 3, 4, 5], [2, X, 4, 5])


def test_each_column_of_ids_takes_its_own_masks(source):
    chosen = {"chosen_input_ids": [3, 4, 0], "chosen_attention_mask": [1, 1, 0], "chosen_labels": [X, 4, X]}
    rows = [{"input_ids": [1, 2], "loss_mask": [0, 0], "other": [7, 8], **chosen}]
    assert packed(source(rows, column="chosen_input_ids"), 2) == ([3, 4], [X, 4])
    assert packed(source(rows, column="other"), 2) == ([7, 8], [7, 8])
    assert packed(source([{"tokens": [1, 2], "loss_mask": [0, 1]}]), 2) == ([1, 2], [X, 2])


@pytest.mark.parametrize("mask", [[1], [0.5, 1.0], [1, None], ["1", "0"], [[1], [0, 1]], [2, 1], "10"], ids=str)
def test_a_mask_that_is_none_is_a_bad_record_and_can_be_left_out(source, mask):
    rows = [{"input_ids": [1, 2], "loss_mask": mask}]
    with pytest.raises(sd.DataError, match=r"'loss_mask' must hold a 0 or a 1 .* the source's columns"):
        list(source(rows))
    assert rows_of(source(rows, columns=["input_ids"])) == [[1, 2]]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_ids_and_masks_stored_as_bytes(tmp_path, dtype):
    ids, mask = np.arange(1000, 1200), np.arange(200) % 3 > 0
    row = {"tokens": ids.astype(dtype), "loss_mask": mask, "attention_mask": (ids < 1150).astype(dtype)}
    path = put(tmp_path / "a.parquet", as_parquet([{name: array.tobytes() for name, array in row.items()}]))
    assert "stored as bytes. Set the source's dtype" in refusal(path, format="tokens")
    stream = sd.source(path, format="tokens", dtype=dtype)
    assert packed(stream, 150) == (ids[:150].tolist(), np.where(mask, ids, X)[:150].tolist())


def test_bytes_read_at_the_wrong_width_are_refused(tmp_path):
    path = put(tmp_path / "a.parquet", as_parquet([{"tokens": np.arange(1000, 1200).tobytes()}]))
    for dtype in ("uint16", "int32"):
        assert "dtype to int64" in refusal(path, format="tokens", dtype=dtype)


def test_the_header_of_npy_bytes_is_not_ids(tmp_path):
    np.save(data := io.BytesIO(), np.array([4, 5, 6], "u2"))
    path = put(tmp_path / "a.parquet", as_parquet([{"tokens": data.getvalue()}]))
    assert rows_of(sd.source(path, format="tokens", dtype="uint16")) == [[4, 5, 6]]


PACKED = [4, 5, 6, 99, 7, 8, 99]


@pytest.mark.parametrize(
    "beside",
    [
        {"seq_lengths": [4, 3]},
        {"position_ids": [0, 1, 2, 3, 0, 1, 2]},
        {"cu_seqlens": [0, 4, 7]},
        {"seq_idx": [0, 0, 0, 0, 1, 1, 1]},
        {"attention_mask": [1, 1, 1, 1, 2, 2, 2]},
    ],
    ids=lambda beside: next(iter(beside)),
)
def test_the_documents_of_a_packed_record_stay_apart(source, beside):
    stream = source([{"input_ids": PACKED, "labels": [X, 5, 6, 99, X, 8, 99], **beside}])
    (row,) = stream.pack(7, isolate=True)
    assert (row["input_ids"].tolist(), row["position_ids"].tolist()) == (PACKED, [0, 1, 2, 3, 0, 1, 2])
    assert rows_of(stream, "labels") == [[X, 5, 6, 99], [X, 8, 99]]


def test_boundaries_go_with_padding_and_a_list_of_names_is_none(source):
    padded = {"input_ids": [0, 0, *PACKED], "attention_mask": [0, 0] + [1] * 7}
    for beside in ({"seq_lengths": [4, 3]}, {"position_ids": [1, 1, 0, 1, 2, 3, 0, 1, 2]}):
        assert rows_of(source([padded | beside])) == [PACKED[:4], PACKED[4:]]
    assert rows_of(source([{"input_ids": PACKED, "document_ids": ["a", "b"]}])) == [PACKED]


@pytest.mark.parametrize("beside", [{"seq_lengths": [4, 4]}, {"seq_lengths": [8, -1]}, {"position_ids": [0]}], ids=str)
def test_boundaries_that_do_not_fit_are_a_bad_record_and_can_be_left_out(source, beside):
    rows = [{"input_ids": PACKED, **beside}]
    with pytest.raises(sd.DataError, match="does not part the 7 ids"):
        list(source(rows))
    assert rows_of(source(rows, on_error="skip")) == []
    assert rows_of(source(rows, columns=["input_ids"])) == [PACKED]


def test_packed_records_split_among_lanes_and_resume(source):
    documents = [[i] * (1 + i % 3) for i in range(30)]
    groups = [documents[start:stop] for start, stop in zip([0, 1, 9, 20], [1, 9, 20, 30], strict=True)]
    rows = [{"input_ids": np.concatenate(group).tolist(), "seq_lengths": list(map(len, group))} for group in groups]
    stream = source(rows)
    assert_lanes_split(stream, [{"input_ids": ids} for ids in documents], lanes=3)
    assert_resumes(lambda: stream.pack(4), cuts=[2])


@pytest.mark.parametrize(
    ("record", "ids", "labels"),
    [
        ({"input_ids": [4, 5, 6], "labels": [5, 6, 256]}, [4, 5, 6, 256], [X, 5, 6, 256]),
        ({"tokens": [4, 5, 6], "labels": [X, 6, X]}, [4, 5, 6], [X, X, 6]),
        ({"input_ids": [4, 4], "shift_labels": [4, X]}, [4, 4], [X, 4]),
        ({"input_ids": [4, 5, 6], "labels": [5, 6, 7], "loss_mask": [0, 1, 1]}, [4, 5, 6, 7], [X, X, 6, 7]),
        ({"input_ids": [4, 5, 0], "labels": [5, 0, 0], "attention_mask": [1, 1, 0]}, [4, 5], [X, 5]),
        ({"input_ids": [4, 5, 6, 7], "labels": [5, 6, 7, X], "seq_lengths": [2, 2]}, [4, 5, 6, 7], [X, 5, X, 7]),
        ({"input_ids": [4, 6], "labels": [256, 256], "seq_lengths": [1, 1]}, [4, 256, 6, 256], [X, 256, X, 256]),
        ({"input_ids": [4, 4, 4], "labels": [4, 4, 4]}, [4, 4, 4], [4, 4, 4]),
        ({"input_ids": [4, 1, 6], "labels": [X, 5, X]}, [4, 1, 6], [X, 5, X]),
    ],
)
def test_labels_that_are_shifted_are_shifted_back_and_no_others(source, record, ids, labels):
    assert packed(source([record], tokenizer="bytes"), len(ids)) == (ids, labels)


def test_labels_of_another_meaning_beside_tokens_are_refused_and_can_be_left_out(source):
    rows = [{"tokens": [4, 5, 6], "labels": [0, 1, 0]}]
    with pytest.raises(sd.DataError, match="'labels' holds other values than 'tokens'"):
        list(source(rows))
    assert packed(source(rows, columns=["tokens"]), 3) == ([4, 5, 6], [4, 5, 6])
