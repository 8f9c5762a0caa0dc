"""The rows of one attached file, from any row on."""

import io
import math
import pickle
import threading
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from streamdata.core.ragged import Indices
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import BARE_VALUE, DataFile, Decoded, Need, Parcel, Reading, UnreadableError, ready
from streamdata.sources.formats.detect import open_data_file
from streamdata.sources.formats.lines import LineRanges
from streamdata.sources.formats.token_headers import NPY_MAGIC
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry, Store

_STRIDE = 128  # rows from one place where reading can begin to the next


class AttachedOptions(SourceOptions):
    """A row may be just a number. What the source's options say of its own format does not hold here."""

    @property
    def takes_bare_values(self) -> bool:
        return True


class Run(NamedTuple):
    """Consecutive rows."""

    first: int
    stop: int
    decode: Callable[[Indices], Decoded]  # takes numbers from 0
    locate: Callable[[int], str]


class AttachedRows(ABC):
    @abstractmethod
    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        """At least the rows `first:stop`, as far as the file has them."""

    @abstractmethod
    def count(self) -> int: ...


def open_attached(store: Store, entry: Entry, options: AttachedOptions, *, in_order: bool) -> AttachedRows:
    """With `in_order`, it is only ever read from its first row."""
    file = OpenFile(store, entry)
    if file.head.startswith(NPY_MAGIC):
        return _Array(file)
    data_file = open_data_file(file, Reading(options))
    if in_order:
        return _InOrder(data_file)
    return _IndexedLines(data_file) if isinstance(data_file, LineRanges) else _Held(data_file)


class _Array(AttachedRows):
    """NumPy's .npy, with a value for each index of the first axis."""

    def __init__(self, file: OpenFile) -> None:
        self._file, header = file, io.BytesIO(file.head)
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
            self._shape, by_column, self._dtype = read(header)
        except (ValueError, SyntaxError, TokenError) as error:
            raise UnreadableError(f"the .npy header is corrupt ({error}). Write the file again.") from None
        self._start, self._row_bytes = header.tell(), math.prod(self._shape[1:]) * self._dtype.itemsize
        if self._dtype.hasobject or not self._shape or not self._row_bytes or (by_column and len(self._shape) > 1):
            raise UnreadableError(
                f"the array is {self._dtype} of shape {self._shape}. Save numbers or strings in row-major order, "
                "with the records along the first axis."
            )
        if self._start + self.count() * self._row_bytes != file.size:
            raise UnreadableError(f"its size does not fit its shape {self._shape}. Fetch or write it again.")

    def count(self) -> int:
        return self._shape[0]

    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        stop = self.count() if stop is None else min(stop, self.count())
        for low in range(first, stop, step := max(1, need.parcel_bytes // self._row_bytes)):
            high = min(stop, low + step)
            data = self._file.read(self._start + low * self._row_bytes, self._start + high * self._row_bytes)
            values = np.frombuffer(data, self._dtype).reshape(-1, *self._shape[1:])
            yield Run(low, high, partial(_array_rows, values), partial(_row_in_words, low))


def _array_rows(values: np.ndarray, wanted: Indices) -> Decoded:
    if names := values.dtype.names:
        columns = zip(*(values[name][wanted].tolist() for name in names), strict=True)
        return Decoded([dict(zip(names, row, strict=True)) for row in columns], {})
    return Decoded(values[wanted].tolist(), {})


def _row_in_words(first: int, row: int) -> str:
    return f"row {first + row + 1}"


class _InOrder(AttachedRows):
    def __init__(self, data_file: DataFile) -> None:
        self._data_file = data_file

    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        row = 0
        for unit in np.flatnonzero(self._data_file.weights).tolist():
            for parcel in self._parcels(unit, need):
                yield self._run(row, unit, parcel.places, parcel.decode)
                row += len(parcel.places)

    def count(self) -> int:
        return max((run.stop for run in self.runs(0, None, Need())), default=0)

    def _parcels(self, unit: int, need: Need) -> Iterator[Parcel]:
        try:
            yield from (parcel for parcel in self._data_file.read(unit, need) if len(parcel.places))
        except UnreadableError as fault:
            place = self._data_file.locate(unit, fault.place)
            raise UnreadableError(f"{place}: {fault}" if place else str(fault)) from None

    def _run(self, first: int, unit: int, places: Indices, decode: Callable[[Indices], Decoded]) -> Run:
        def values(wanted: Indices) -> Decoded:
            content, faults = decode(wanted)
            rows: list[Any] = list(content)
            return Decoded([row.get(BARE_VALUE, row) if row and len(row) == 1 else row for row in rows], faults)

        return Run(first, first + len(places), values, lambda row: self._data_file.locate(unit, int(places[row])))


class _Indexed(_InOrder):
    """Goes through the file once, as far as it is asked for, and notes a way back to every few rows."""

    def __init__(self, data_file: DataFile) -> None:
        super().__init__(data_file)
        self._lock, self._units_left = threading.Lock(), np.flatnonzero(data_file.weights).tolist()[::-1]
        self._edges = [0]  # the first row of each stride, and the end of the last
        self._notes: list[Any] = []

    @abstractmethod
    def _notes_on(self, unit: int, parcel: Parcel) -> Iterator[Any]:
        """One for each stride of the parcel."""

    def _strides(self, first: int, stop: int | None) -> range:
        with self._lock:
            while self._units_left and (stop is None or self._edges[-1] < stop):
                sizes, notes = [], list[Any]()
                for parcel in self._parcels(unit := self._units_left[-1], Need()):
                    sizes += [min(_STRIDE, left) for left in range(len(parcel.places), 0, -_STRIDE)]
                    notes += self._notes_on(unit, parcel)
                self._edges += (self._edges[-1] + np.cumsum(sizes, dtype=np.int64)).tolist()
                self._notes += notes
                self._units_left.pop()
            last = len(self._notes) if stop is None else min(len(self._notes), bisect_left(self._edges, stop))
            return range(bisect_right(self._edges, first) - 1, last)

    def count(self) -> int:
        return sum(self._data_file.row_counts or ()) or self._edges[self._strides(0, None).stop]


class _IndexedLines(_Indexed):
    """Plain lines are read again by their byte ranges."""

    _data_file: LineRanges

    def _notes_on(self, unit: int, parcel: Parcel) -> Iterator[tuple[int, int]]:
        lasts = np.minimum(np.arange(0, len(parcel.places), _STRIDE) + _STRIDE, len(parcel.places)) - 1
        return zip(parcel.places[::_STRIDE].tolist(), (parcel.places + parcel.sizes)[lasts].tolist(), strict=True)

    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        if strides := self._strides(first, stop):
            row, start, end = self._edges[strides[0]], self._notes[strides[0]][0], self._notes[strides[-1]][1]
            for parcel in self._data_file.read_between(start, end, need):
                yield self._run(row, 0, parcel.places, parcel.decode)
                row += len(parcel.places)


class _Held(_Indexed):
    """Other formats can only be read from the start of a unit, so their rows are held, compressed."""

    def _notes_on(self, unit: int, parcel: Parcel) -> Iterator[tuple[int, bytes]]:
        for start in range(0, len(parcel.places), _STRIDE):
            places = parcel.places[start : start + _STRIDE]
            rows = parcel.decode(start + np.arange(len(places)))
            yield unit, zlib.compress(pickle.dumps((places.tolist(), *rows)), 1)

    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        for stride in self._strides(first, stop):
            unit, packed = self._notes[stride]
            places, rows, faults = pickle.loads(zlib.decompress(packed))
            yield self._run(self._edges[stride], unit, places, ready(rows, faults))
