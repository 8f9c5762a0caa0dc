"""Ids in a column, and the masks beside them."""

import io

import datasets
import numpy as np
import pytest

import streamdata as sd
from tests.sources.reading import as_arrow, as_jsonl, as_parquet, put, refusal
from tests.support.data import rows_of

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
    masks = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1], [1, 2, 2, 0]]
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
