"""Records that hold ids, with their labels, masks and boundaries, as documents."""

import io
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids, offsets_of
from streamdata.sources.formats.base import BARE_VALUE, Decoded, Fault, Reading, missing_column, stands
from streamdata.sources.formats.packed_records import BOUNDARY_COLUMNS, are_shifted, shifted_back, starts_by
from streamdata.sources.formats.token_headers import NPY_MAGIC, wrong_width
from streamdata.sources.formats.tokens import outside_vocabulary
from streamdata.sources.options import SourceOptions

_PADDING_MASK = "attention_mask"
_LOSS_MASKS = (
    *("completion_mask", "assistant_mask", "assistant_masks", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask"),
)
_SHIFTED_LABELS = "shift_labels"
_SEQUENCES = (list, np.ndarray, bytes)


class TokenColumns(NamedTuple):
    ids: str
    labels: str | None
    beside: list[str]  # masks and boundaries


class _Document(NamedTuple):
    ids: Ids
    labels: Ids  # the same array, where the record gives none


class _InvalidIdsError(Exception):
    pass


def token_columns(names: Container[str], options: SourceOptions) -> TokenColumns:
    """What belongs to `chosen_input_ids` is named `chosen_labels` and so on."""
    ids = options.column or next((name for name in ("input_ids", "tokens", BARE_VALUE) if name in names), "input_ids")
    usual = ids.endswith("input_ids")
    if not usual and "input_ids" in names:
        return TokenColumns(ids, None, [])
    prefix = ids.removesuffix("input_ids") if usual else ""
    known = (_PADDING_MASK, *_LOSS_MASKS, *BOUNDARY_COLUMNS)
    beside = [name for ending in known if (name := prefix + ending) in names and name != ids]
    labels = next(
        (name for name in (f"{prefix}labels", prefix + _SHIFTED_LABELS) if name in names and name != ids), None
    )
    if not usual and options.columns and labels not in options.columns:
        labels = None
    return TokenColumns(ids, labels, [name for name in beside if name in (options.columns or beside)])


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
        return mask
    raise _InvalidIdsError(
        f"'{name}' must hold a 0 or a 1 for each of the {count} ids, not {value!r:.60}. "
        "Mend the record, or leave the mask out with the source's columns."
    )


def _starts(name: str, value: Any, real: np.ndarray, reading: Reading) -> np.ndarray:
    if isinstance(value, bytes):
        value = _unpacked(value, reading)
    plain = isinstance(value, np.ndarray) or set(map(type, value)) <= {int}
    if (starts := starts_by(name, np.asarray(value) if plain else np.full(len(value), None), real)) is None:
        raise _InvalidIdsError(
            f"'{name}' does not part the {len(real)} ids into documents: it is {value!r:.60}. "
            "Mend the record, or leave that column out with the source's columns."
        )
    return starts


def _documents(record: dict[str, Any], reading: Reading) -> list[_Document]:
    """The record's documents that are not empty, without padding, and with labels that are not shifted."""
    columns = token_columns(record, reading.options)
    ids = given = _ids(record[columns.ids], reading)
    if columns.labels and isinstance(record[columns.labels], _SEQUENCES):
        given = _ids(record[columns.labels], reading, labels=True)
    if len(ids) != len(given):
        raise _InvalidIdsError(f"there are {len(ids)} ids but {len(given)} labels. Mend the record.")
    beside = [name for name in columns.beside if isinstance(record[name], (*_SEQUENCES, str))]  # no null or NaN
    if not len(ids) or (given is ids and not beside and reading.boundary_id is None):
        return [_Document(ids, ids)] if len(ids) else []
    labels, real, starts = given, np.ones(len(ids), dtype=bool), [np.array([0, len(ids)])]
    for name in beside:
        if name.endswith(BOUNDARY_COLUMNS):
            starts.append(_starts(name, record[name], real, reading))
        elif name.endswith(_PADDING_MASK):
            numbers = _mask(name, record[name], len(ids), reading)
            real = numbers > 0
            if numbers.max() > 1:
                starts.append(np.flatnonzero(real)[1:][np.diff(numbers[real]) != 0])
        else:
            labels = np.where(_mask(name, record[name], len(ids), reading), labels, IGNORED_LABEL)
    if reading.boundary_id is not None:
        starts.append(np.flatnonzero(ids == reading.boundary_id) + (reading.options.prefix is None))
    edges = np.unique(np.concatenate(starts))
    shifted = given is not ids and (
        str(columns.labels).endswith(_SHIFTED_LABELS) or are_shifted(ids, given, real, edges)
    )
    if not (shifted or columns.ids.endswith("input_ids") or ((given == ids) | (given == IGNORED_LABEL))[real].all()):
        raise _InvalidIdsError(
            f"'{columns.labels}' holds other values than '{columns.ids}'. Leave it out with the source's columns or, "
            "to train on it, name the ids input_ids."
        )
    documents = []
    for start, stop in pairwise(edges.tolist()):
        if len(kept := start + np.flatnonzero(real[start:stop])):
            document = _Document(own := ids[kept], own if labels is ids else labels[kept])
            following = int(ids[kept[-1] + 1]) if kept[-1] + 1 < len(ids) else None
            documents.append(_Document(*shifted_back(*document, following, reading.eos_id)) if shifted else document)
    return documents


def _documents_or_fault(record: dict[str, Any], reading: Reading) -> Sequence[_Document | Fault]:
    if (column := token_columns(record, reading.options).ids) not in record:
        remedy = "Name the ids with the source's column. For text, use tokenize in place of format: tokens."
        return [Fault("missing_column", missing_column(column, record, remedy))]
    try:
        return _documents(record, reading) or [Fault("empty", outcome="excluded")]
    except _InvalidIdsError as error:
        return [Fault("invalid_ids", str(error))]


def documents_within(record: dict[str, Any], reading: Reading) -> Iterator[Any]:
    """Each document of a record that may hold several. Any other record stays as it is, for its lane to convert."""
    several = reading.boundary_id is not None or any(
        name.endswith(BOUNDARY_COLUMNS) or (name.endswith(_PADDING_MASK) and _may_number_documents(record[name]))
        for name in token_columns(record, reading.options).beside
    )
    return iter(_documents_or_fault(record, reading) if several else [record])


def _may_number_documents(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.dtype.kind in "iuf" and mask.max(initial=0) > 1
    return isinstance(mask, bytes) or (isinstance(mask, list) and mask.count(0) + mask.count(1) < len(mask))


def as_documents(decoded: Decoded, reading: Reading) -> Decoded:
    records, faults = decoded
    if not isinstance(records, list):
        return decoded
    nothing = np.zeros(0, dtype=np.int32)
    documents = []
    for position, record in enumerate(records):
        document = record if stands(faults.get(position)) else _Document(nothing, nothing)
        if not isinstance(document, _Document):
            (document,) = _documents_or_fault(document, reading)
        if isinstance(document, Fault):
            faults[position], document = document, _Document(nothing, nothing)
        documents.append(document)
    tokens = {"input_ids": np.concatenate([ids for ids, _ in documents])}
    if any(ids is not labels for ids, labels in documents):
        tokens["labels"] = np.concatenate([labels for _, labels in documents])
    return Decoded((offsets_of([len(ids) for ids, _ in documents]), tokens), faults)
