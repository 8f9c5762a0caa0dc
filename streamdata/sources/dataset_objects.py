"""A `datasets` object as a source."""

import copy
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash

from streamdata.core.chunks import Record
from streamdata.sources.catalog import Catalog
from streamdata.sources.formats.base import DataFile, Need, Parcel, counted_parcel
from streamdata.sources.schema_nulls import UNSTATED_SCHEMA

_UNIT_ROWS = 1000
_PARCEL_ROWS = 250
_ASSUMED_ROW_BYTES = 4096
_ASSUMED_SHARD_ROWS = 1 << 40

# Steps that act on each record alone, so that reading shard by shard gives the same records in the same order.
_SHARD_SAFE = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
}


def rows_of(columns: dict[str, list[Any]]) -> list[Record]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def iterate(dataset: Any) -> Iterator[list[Record]]:
    own = dataset.with_format(None)
    own._ex_iterable = _own_steps(own._ex_iterable)
    # A batch gives each record the keys of all the others, so records without a schema come singly.
    uniform = own.features is not None or own._ex_iterable.iter_arrow is not None
    # `iter` does not shard itself inside a DataLoader worker, as `for` would. Left half-read, it can hang at exit.
    with closing(own.iter(_PARCEL_ROWS if uniform else 1)) as batches:
        records = chain.from_iterable(map(rows_of, batches))
        while group := list(islice(records, _PARCEL_ROWS)):
            yield group


def _own_steps(step: Any) -> Any:
    """Each step of an IterableDataset keeps its place on itself, so two lanes that shared one would skip records."""
    step = copy.copy(step)
    for name, value in vars(step).items():
        if name == "ex_iterable":
            setattr(step, name, _own_steps(value))
        elif name == "ex_iterables":
            setattr(step, name, [_own_steps(inner) for inner in value])
    return step


def _from_tables(step: Any) -> bool:
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return step.iter_arrow is not None or any(map(_from_tables, inner))


def _digest(records: list[Record]) -> str:
    plain = [{k: v for k, v in record.items() if isinstance(v, str | int | float | bytes)} for record in records]
    return xxhash.xxh64_hexdigest(ascii(plain).encode())


class TableCatalog(Catalog, DataFile):
    """A `Dataset`: one part, cut into ranges of rows."""

    def __init__(self, dataset: Any) -> None:
        self._stored = dataset.with_format(None)
        self._dataset = dataset if dataset.format["type"] == "custom" else self._stored  # keep `with_transform`
        rows = len(dataset)
        self.sizes = np.array([rows])
        self.weights = [min(_UNIT_ROWS, rows - start) for start in range(0, rows, _UNIT_ROWS)]

    @property
    def nbytes(self) -> float:
        return len(self._dataset) * _ASSUMED_ROW_BYTES

    def open(self, part: int) -> DataFile:
        return self

    def schema(self, unit: int) -> Any:
        return self._stored.features.arrow_schema

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        first, rows = unit * _UNIT_ROWS, self.weights[unit]
        for start in range(0, rows, _PARCEL_ROWS):
            records = rows_of(self._dataset[first + start : first + min(rows, start + _PARCEL_ROWS)])
            yield counted_parcel(records, start, rows, _ASSUMED_ROW_BYTES, first)

    def show(self, part: int) -> str:
        return "the Dataset"

    name = show

    def identity(self) -> str:
        rows = len(self._dataset)
        sample = rows_of(self._stored[list(range(0, rows, max(1, rows // 64)))])
        return f"a Dataset of {rows} rows, sample {_digest(sample)}"


class _Shard(DataFile):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.weights = dataset, [1]

    def schema(self, unit: int) -> Any:
        if self._dataset.features is not None:
            return self._dataset.features.arrow_schema
        return UNSTATED_SCHEMA if _from_tables(self._dataset._ex_iterable) else None

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        start = 0
        for records in iterate(self._dataset):
            yield counted_parcel(records, start, _ASSUMED_SHARD_ROWS, _ASSUMED_ROW_BYTES)
            start += len(records)


class IterableCatalog(Catalog):
    """An `IterableDataset`: a part for each shard, of unknown length."""

    sized = False

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset.with_format(None)
        self.sizes = np.ones(dataset.num_shards if _splits_cleanly(dataset) else 1, dtype=np.int64)

    def open(self, part: int) -> DataFile:
        shards = len(self.sizes)
        return _Shard(self._dataset.shard(shards, part) if shards > 1 else self._dataset)

    def show(self, part: int) -> str:
        return f"shard {part} of the IterableDataset"

    name = show

    def identity(self) -> str:
        first = [record for records in islice(iterate(self._dataset), 1) for record in records]
        return f"an IterableDataset of {len(self.sizes)} shard(s), sample {_digest(first)}"


def _splits_cleanly(dataset: Any) -> bool:
    step = getattr(dataset, "_ex_iterable", None)
    if step is None or getattr(dataset, "_distributed", None):
        return False
    while step is not None:
        sees_neighbours = getattr(step, "with_indices", False) or getattr(step, "batched", False)
        if type(step).__name__ not in _SHARD_SAFE or sees_neighbours:
            return False
        step = getattr(step, "ex_iterable", None)
    return True
