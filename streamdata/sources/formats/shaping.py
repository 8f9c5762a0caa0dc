"""What a source's options do to records of any format: reach into them, keep some columns, or take their ids."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids, Indices, offsets_of
from streamdata.sources.formats.base import (
    BARE_VALUE,
    Batch,
    Decoded,
    Fault,
    Layout,
    Reading,
    filters_need_parquet,
    ready,
)
from streamdata.sources.formats.json_stream import no_such_key, path_of
from streamdata.sources.formats.json_values import not_an_object
from streamdata.sources.formats.tokens import outside_vocabulary

Decode = Callable[[Indices], Decoded]


def shape(layout: Layout, unit: int, columns: frozenset[str] | None, reading: Reading) -> Iterator[Batch]:
    options = reading.options
    path = path_of(options.records)
    if options.filters and not layout.may_be_parquet:
        raise filters_need_parquet()
    for read in layout.read(unit, frozenset(path[:1] or options.columns or ()) or columns):
        batch = _reach_into(read, path) if path and not read.at_path and len(read.starts) else read
        if options.format == "tokens":
            batch = batch._replace(decode=partial(_take_ids, batch.decode, reading))
        elif options.columns:
            batch = batch._replace(decode=partial(_keep_columns, batch.decode, options.columns))
        yield batch


def missing_column(column: str, record: dict[str, Any], remedy: str) -> str:
    return f"the record has no '{column}'. Its columns are: {', '.join(map(str, record)) or 'none'}. {remedy}"


def _stands(fault: Fault | None) -> bool:
    """Whether a record with this fault is still to be delivered."""
    return fault is None or fault.outcome == "repaired"


def _reach_into(batch: Batch, path: list[str]) -> Batch:
    content, faults = batch.decode(np.arange(len(batch.starts)))
    records: list[Any] = list(content)
    groups: list[list[Any]] = []
    for position, record in enumerate(records):
        fault = faults.get(position)
        groups.append(list(_values_at(record, path)) if _stands(fault) else [fault])
    counts = np.array(list(map(len, groups)), dtype=np.int64)
    firsts, owners = offsets_of(counts), np.repeat(np.arange(len(groups)), counts)
    found = [value for group in groups for value in group]
    own_faults = {int(firsts[i]): fault for i, fault in faults.items() if counts[i]}
    own_faults |= {i: value for i, value in enumerate(found) if isinstance(value, Fault)}
    sizes = np.maximum(1, batch.sizes[owners] // counts[owners])
    starts = batch.starts[owners] + sizes * (np.arange(len(found)) - firsts[owners])
    return Batch(starts, sizes, batch.total, batch.places[owners], ready(found, own_faults))


def _values_at(value: Any, path: list[str]) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            yield not_an_object(item)
        elif not path:
            yield item
        elif path[0] in item:
            yield from _values_at(item[path[0]], path[1:])
        else:
            yield Fault("missing_column", no_such_key(path[0], list(item)))


def _keep_columns(decode: Decode, columns: list[str], wanted: Indices) -> Decoded:
    content, faults = decode(wanted)
    records: list[Any] = list(content)
    for position, record in enumerate(records):
        if _stands(faults.get(position)):
            records[position] = {name: record[name] for name in columns if name in record}
            if (absent := next((name for name in columns if name not in record), None)) is not None:
                faults[position] = Fault("missing_column", missing_column(absent, record, "Correct columns."))
    return Decoded(records, faults)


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


def _document(record: dict[str, Any], reading: Reading) -> tuple[Ids, Ids] | Fault:
    named = reading.options.column
    column = named or next((name for name in ("input_ids", "tokens", BARE_VALUE) if name in record), "input_ids")
    if column not in record:
        return Fault("missing_column", missing_column(column, record, "Set the source's column."))
    ids = labels = as_ids(record[column], reading.vocab_size)
    if column == "input_ids" and isinstance(record.get("labels"), list | np.ndarray):
        labels = as_ids(record["labels"], reading.vocab_size, labels=True)
    if isinstance(ids, str) or isinstance(labels, str):
        return Fault("invalid_ids", str(ids if isinstance(ids, str) else labels))
    if len(ids) != len(labels):
        return Fault("invalid_ids", f"there are {len(ids)} ids but {len(labels)} labels. Mend the record.")
    return (ids, labels) if len(ids) else Fault("empty", outcome="excluded")


def _take_ids(decode: Decode, reading: Reading, wanted: Indices) -> Decoded:
    records, faults = decoded = decode(wanted)
    if not isinstance(records, list):
        return decoded
    nothing = np.zeros(0, dtype=np.int32)
    documents = []
    for position, record in enumerate(records):
        found = _document(record, reading) if _stands(faults.get(position)) else (nothing, nothing)
        if isinstance(found, Fault):
            faults[position], found = found, (nothing, nothing)
        documents.append(found)
    tokens = {"input_ids": np.concatenate([ids for ids, _ in documents])}
    if any(ids is not labels for ids, labels in documents):
        tokens["labels"] = np.concatenate([labels for _, labels in documents])
    return Decoded((offsets_of([len(ids) for ids, _ in documents]), tokens), faults)
