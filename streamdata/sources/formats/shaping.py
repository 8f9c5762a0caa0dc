"""What a source's options do to records of any format: reach into them, add or keep some columns, or take their ids."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from streamdata.core.ragged import Indices, offsets_of
from streamdata.sources.formats.base import (
    DataFile,
    Decoded,
    Fault,
    Need,
    Parcel,
    Reading,
    filters_need_parquet,
    missing_column,
    ready,
    stands,
)
from streamdata.sources.formats.json_stream import no_such_key, path_of
from streamdata.sources.formats.json_values import not_an_object
from streamdata.sources.formats.token_records import as_documents, documents_within
from streamdata.sources.formats.tokens import TokenShard
from streamdata.sources.partitions import Values

__all__ = ["missing_column", "shape"]

Decode = Callable[[Indices], Decoded]


def shape(data_file: DataFile, unit: int, need: Need, reading: Reading) -> Generator[Parcel, None, None]:
    options = reading.options
    path = path_of(options.records)
    filters = data_file.partition.filters if data_file.partition else options.filters
    # A benchmark is matched by all its columns, so it gets no further ones.
    added = data_file.partition.values if data_file.partition and not options.reads_items else {}
    if filters and not data_file.may_be_parquet:
        raise filters_need_parquet()
    columns = frozenset(path[:1] or options.columns or ()) or need.columns
    if (
        columns
        and columns & added.keys()
        and data_file.may_be_parquet
        and (schema := data_file.schema(unit)) is not None
    ):
        columns -= added.keys() - set(schema.names)  # asking a table for a column that it lacks would fetch them all
    for read in data_file.read(unit, need._replace(columns=columns)):
        parcel = _parted(read, partial(_values_at, path=path)) if path and not read.at_path else read
        if options.format == "tokens":
            if not isinstance(data_file, TokenShard):
                parcel = _parted(parcel, partial(documents_within, reading=reading))
            parcel = parcel._replace(decode=partial(_take_ids, parcel.decode, reading))
        else:
            if added:
                parcel = parcel._replace(decode=partial(_add_columns, parcel.decode, added))
            if options.columns:
                parcel = parcel._replace(
                    decode=partial(_keep_columns, parcel.decode, [*options.columns, *options.attach])
                )
        yield parcel


def _take_ids(decode: Decode, reading: Reading, wanted: Indices) -> Decoded:
    return as_documents(decode(wanted), reading)


def _parted(parcel: Parcel, parts_of: Callable[[Any], Iterator[Any]]) -> Parcel:
    """The parcel with each record's parts in its place."""
    if not len(parcel.starts):
        return parcel
    content, faults = parcel.decode(np.arange(len(parcel.starts)))
    records: list[Any] = list(content)
    groups: list[list[Any]] = []
    for position, record in enumerate(records):
        fault = faults.get(position)
        groups.append(list(parts_of(record)) if stands(fault) else [fault])
    counts = np.array(list(map(len, groups)), dtype=np.int64)
    firsts, owners = offsets_of(counts), np.repeat(np.arange(len(groups)), counts)
    found = [value for group in groups for value in group]
    own_faults = {int(firsts[i]): fault for i, fault in faults.items() if counts[i]}
    own_faults |= {i: value for i, value in enumerate(found) if isinstance(value, Fault)}
    sizes = np.maximum(1, parcel.sizes[owners] // counts[owners])
    starts = parcel.starts[owners] + sizes * (np.arange(len(found)) - firsts[owners])
    return Parcel(starts, sizes, parcel.total, parcel.places[owners], ready(found, own_faults))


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


def _add_columns(decode: Decode, values: Values, wanted: Indices) -> Decoded:
    """A record's own value wins."""
    content, faults = decode(wanted)
    records: list[Any] = list(content)
    for position, record in enumerate(records):
        if stands(faults.get(position)):
            records[position] = record | {name: value for name, value in values.items() if name not in record}
    return Decoded(records, faults)


def _keep_columns(decode: Decode, columns: list[str], wanted: Indices) -> Decoded:
    content, faults = decode(wanted)
    records: list[Any] = list(content)
    for position, record in enumerate(records):
        if stands(faults.get(position)):
            records[position] = {name: record[name] for name in columns if name in record}
            if (absent := next((name for name in columns if name not in record), None)) is not None:
                faults[position] = Fault("missing_column", missing_column(absent, record, "Correct columns."))
    return Decoded(records, faults)
