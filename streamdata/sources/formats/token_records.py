"""Records that hold ids, with their labels and masks, as documents."""

import io
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids, offsets_of
from streamdata.sources.formats.base import BARE_VALUE, Decoded, Fault, Reading, missing_column, stands
from streamdata.sources.formats.token_headers import NPY_MAGIC, wrong_width
from streamdata.sources.formats.tokens import outside_vocabulary
from streamdata.sources.options import SourceOptions

_PADDING_MASK = "attention_mask"
_LOSS_MASKS = (
    *("completion_mask", "assistant_mask", "assistant_masks", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask"),
)
_SEQUENCES = (list, np.ndarray, bytes)


class TokenColumns(NamedTuple):
    ids: str
    labels: str | None
    masks: list[str]


class _InvalidIdsError(Exception):
    pass


def token_columns(names: Container[str], options: SourceOptions) -> TokenColumns:
    """What belongs to `chosen_input_ids` is named `chosen_labels` and so on."""
    ids = options.column or next((name for name in ("input_ids", "tokens", BARE_VALUE) if name in names), "input_ids")
    usual = ids.endswith("input_ids")
    if not usual and "input_ids" in names:
        return TokenColumns(ids, None, [])
    prefix = ids.removesuffix("input_ids") if usual else ""
    masks = [name for mask in (_PADDING_MASK, *_LOSS_MASKS) if (name := prefix + mask) in names and name != ids]
    labels = f"{prefix}labels" if usual and f"{prefix}labels" in names else None
    return TokenColumns(ids, labels, [name for name in masks if name in (options.columns or masks)])


def as_ids(value: Any, vocab_size: int | None, *, labels: bool = False) -> Ids | str:
    """The ids in a record's value, or what is wrong with it."""
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        try:
            value = np.array(value, dtype=np.int64)
        except OverflowError:
            return "an id is far outside the vocabulary. Check the file."
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.ndim != 1:
        return f"token ids must be a list of whole numbers, not {value!r:.60}. Mend the record."
    checked = value[value != IGNORED_LABEL] if labels else value
    if (bad := outside_vocabulary(checked, vocab_size)) is not None:
        size = f" of {vocab_size:,}" if vocab_size else ""
        return f"id {checked[bad]} is outside the vocabulary{size}. Check that the ids are this tokenizer's."
    return value.astype(np.int32)


def _unpacked(data: bytes, reading: Reading) -> Any:
    if data.startswith(NPY_MAGIC):
        try:
            return np.load(io.BytesIO(data))
        except (ValueError, EOFError) as error:
            raise _InvalidIdsError(f"the .npy bytes are corrupt ({error}). Mend the record.") from None
    if reading.options.dtype is None:
        raise _InvalidIdsError("the ids are stored as bytes. Set the source's dtype, such as uint16, int32 or int64.")
    dtype = np.dtype(reading.options.dtype).newbyteorder("<")
    if fault := wrong_width(data, len(data), dtype, reading.vocab_size):
        raise _InvalidIdsError(fault)
    return np.frombuffer(data, dtype)


def _ids(value: Any, reading: Reading, *, labels: bool = False) -> Ids:
    ids = as_ids(_unpacked(value, reading) if isinstance(value, bytes) else value, reading.vocab_size, labels=labels)
    if isinstance(ids, str):
        raise _InvalidIdsError(ids)
    return ids


def _mask(name: str, value: Any, count: int, reading: Reading) -> np.ndarray:
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8) if len(value) == count else _unpacked(value, reading)
    numeric = isinstance(value, np.ndarray) or set(map(type, value)) <= {bool, int, float}
    mask = np.asarray(value if numeric else None)
    packed = name.endswith(_PADDING_MASK)  # packers number a row's documents there
    if mask.shape == (count,) and mask.dtype.kind in "biuf" and (mask >= 0 if packed else mask == (mask > 0)).all():
        return mask.astype(bool)
    raise _InvalidIdsError(
        f"'{name}' must hold a 0 or a 1 for each of the {count} ids, not {value!r:.60}. "
        "Mend the record, or leave the mask out with the source's columns."
    )


def _document(record: dict[str, Any], reading: Reading) -> tuple[Ids, Ids] | Fault:
    """The ids and their labels, which are the same array where the record gives none."""
    columns = token_columns(record, reading.options)
    if columns.ids not in record:
        remedy = "Name the ids with the source's column. For text, use tokenize in place of format: tokens."
        return Fault("missing_column", missing_column(columns.ids, record, remedy))
    ids = labels = _ids(record[columns.ids], reading)
    if columns.labels and isinstance(record[columns.labels], _SEQUENCES):
        labels = _ids(record[columns.labels], reading, labels=True)
    if len(ids) != len(labels):
        raise _InvalidIdsError(f"there are {len(ids)} ids but {len(labels)} labels. Mend the record.")
    real = None
    for name in columns.masks:
        if isinstance(record[name], (*_SEQUENCES, str)):  # and not a null or a NaN
            mask = _mask(name, record[name], len(ids), reading)
            if name.endswith(_PADDING_MASK):
                real = mask
            else:
                labels = np.where(mask, labels, IGNORED_LABEL)
    if real is not None:
        ids, labels = (kept := ids[real]), kept if labels is ids else labels[real]
    return (ids, labels) if len(ids) else Fault("empty", outcome="excluded")


def as_documents(decoded: Decoded, reading: Reading) -> Decoded:
    records, faults = decoded
    if not isinstance(records, list):
        return decoded
    nothing = np.zeros(0, dtype=np.int32)
    documents = []
    for position, record in enumerate(records):
        try:
            found = _document(record, reading) if stands(faults.get(position)) else (nothing, nothing)
        except _InvalidIdsError as error:
            found = Fault("invalid_ids", str(error))
        if isinstance(found, Fault):
            faults[position], found = found, (nothing, nothing)
        documents.append(found)
    tokens = {"input_ids": np.concatenate([ids for ids, _ in documents])}
    if any(ids is not labels for ids, labels in documents):
        tokens["labels"] = np.concatenate([labels for _, labels in documents])
    return Decoded((offsets_of([len(ids) for ids, _ in documents]), tokens), faults)
