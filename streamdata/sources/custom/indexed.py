"""`source(obj)` for anything with `__len__` and `__getitem__`: one part, cut into ranges of indices."""

import threading
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from streamdata.core.ragged import Indices
from streamdata.sources.catalog import Catalog
from streamdata.sources.custom.snapshots import Snapshot, decoded, failure, not_repeatable, snapshot
from streamdata.sources.formats.base import DataFile, Decoded, Need, Parcel, row_parcel
from streamdata.support.errors import ConfigError
from streamdata.support.processes import PerProcess

_UNIT_ROWS = 1000
_PARCEL_ROWS = 250
_ASSUMED_ROW_BYTES = 4096
_SAMPLED_ROWS = 16
_MOST_REMEMBERED_ROWS = 1 << 20

# `__getitem__` is rarely written for threads: it often seeks in one open file, which two objects may share.
_lock = PerProcess(threading.RLock)


class IndexedCatalog(Catalog, DataFile):
    def __init__(self, table: Any) -> None:
        self._table = table
        try:
            self._rows = len(table)
        except TypeError as error:
            raise ConfigError(
                f"source: {self.show(0)} has no length ({error}). Give a function that yields its records."
            ) from error
        if not self._rows:
            raise ConfigError(f"source: {self.show(0)} is empty. Give it records, or leave the source out.")
        self.sizes = np.array([self._rows])
        self.weights = [min(_UNIT_ROWS, self._rows - start) for start in range(0, self._rows, _UNIT_ROWS)]
        self._stride = -(-self._rows // _MOST_REMEMBERED_ROWS)
        self._digests = np.zeros(-(-self._rows // self._stride), dtype=np.uint32)  # 0 until a record is read

    @property
    def nbytes(self) -> float:
        return self._rows * _ASSUMED_ROW_BYTES

    def open(self, part: int) -> DataFile:
        return self

    def schema(self, unit: int) -> Any:
        return None

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        if len(self._table) != self._rows:
            raise not_repeatable(f"{self.show(0)} had {self._rows:,} records, and has {len(self._table):,}", "it")
        _ = self._sample
        first, rows = unit * _UNIT_ROWS, self.weights[unit]
        for start in range(0, rows, _PARCEL_ROWS):
            count = min(_PARCEL_ROWS, rows - start)
            yield row_parcel(partial(self._decode, first + start), start, count, rows, _ASSUMED_ROW_BYTES, first)

    def _decode(self, first: int, wanted: Indices) -> Decoded:
        with _lock.get():
            return decoded([self._get(index).record for index in (first + wanted).tolist()])

    def _get(self, index: int) -> Snapshot:
        try:
            taken = snapshot(self._table[index])
        except Exception as error:
            raise failure(f"{self.show(0)}, index {index}", "__getitem__", error) from error
        slot, between = divmod(index, self._stride)
        if not between:
            if (known := self._digests[slot]) and known != taken.digest:
                raise not_repeatable(f"{self.show(0)}, index {index}", "__getitem__")
            self._digests[slot] = taken.digest
        return taken

    @cached_property
    def _sample(self) -> str:
        """A digest of a few records. Each is read twice, so that random ones are noticed before any is used."""
        indices = range(0, self._rows, self._stride * -(-len(self._digests) // _SAMPLED_ROWS))
        with _lock.get():
            return xxhash.xxh64_hexdigest(repr([self._get(index).digest for index in [*indices, *indices]]).encode())

    def locate(self, unit: int, place: int | None) -> str:
        return "" if place is None else f"index {-place - 1}"

    def show(self, part: int) -> str:
        return f"the {type(self._table).__name__}"

    def name(self, part: int) -> str:
        return "the object"

    def identity(self) -> str:
        return f"an object of {self._rows} records, sample {self._sample}"
