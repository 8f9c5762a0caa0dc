"""A file of records, each with its row of every attached file.

It has the units and record numbers of the file alone. So attaching changes no order, and what a run has used of a
file holds for a later run that attaches something else.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.ragged import Indices
from streamdata.sources.attach.rows import AttachedOptions, AttachedRows, Run, open_attached
from streamdata.sources.formats.base import DataFile, Decoded, Need, Parcel, Reading, UnreadableError, stands
from streamdata.sources.formats.shaping import shape
from streamdata.sources.stores.base import Entry, Store
from streamdata.support.errors import DataError

_LEAST_COUNTED_UNITS = 32  # so that a wrong number of rows usually shows before the first record


@dataclass
class RecordCounts:
    """How many records lie before each unit of a file, as far as they have been counted."""

    before: list[int] = field(default_factory=lambda: [0])
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Attached:
    """One attached file, which is opened when it is first read."""

    def __init__(self, name: str, store: Store, entry: Entry, options: AttachedOptions, *, in_order: bool) -> None:
        self.name, self.shown = name, store.show(entry.path)
        self._open = partial(open_attached, store, entry, options, in_order=in_order)
        self._lock, self._rows = threading.Lock(), list[AttachedRows]()

    @contextmanager
    def opened(self) -> Iterator[AttachedRows]:
        try:
            with self._lock:
                self._rows = self._rows or [self._open()]
            yield self._rows[0]
        except UnreadableError as fault:
            raise UnreadableError(f"its attached file {self.shown}: {fault}") from None

    def runs(self, first: int, stop: int | None, need: Need) -> Iterator[Run]:
        with self.opened() as rows:
            yield from rows.runs(first, stop, need)

    def check_count(self, records: int) -> None:
        with self.opened() as rows:
            count = rows.count()
        if count != records:
            raise UnreadableError(
                f"it has {records:,} records, but its attached file {self.shown} has {count:,} rows. "
                "They pair row by row, blank lines aside. Make the attached file again from this one."
            )


class _Cursor:
    """Goes through an attached file in step with a unit."""

    def __init__(self, attached: _Attached, runs: Iterator[Run]) -> None:
        self.attached, self._runs, self._held = attached, runs, list[Run]()

    def take(self, first: int, stop: int) -> list[Run] | None:
        """The runs that hold these rows; None if the file ends before."""
        self._held = [run for run in self._held if run.stop > first]
        while not self._held or self._held[-1].stop < stop:
            if (run := next(self._runs, None)) is None:
                return None
            self._held.append(run)
        return self._held


class _Taken(NamedTuple):
    attached: _Attached
    runs: list[Run]


class JoinedFile(DataFile):
    def __init__(
        self,
        documents: DataFile,
        shown: str,
        reading: Reading,
        attached: Mapping[str, tuple[Store, Entry]],
        counts: RecordCounts,
    ) -> None:
        self._documents, self._shown, self._counts = documents, shown, counts
        self.weights, self.signature = documents.weights, documents.signature
        self.may_be_parquet, self.partition = documents.may_be_parquet, documents.partition
        self._in_order = len(self.weights) == 1
        options = AttachedOptions(**reading.options.access())
        self._attached = [_Attached(name, *file, options, in_order=self._in_order) for name, file in attached.items()]
        # `columns` is applied to the joined records, so that ids can be compared even where they are left out.
        self._reading = reading._replace(options=reading.options.model_copy(update={"columns": None}))

    def schema(self, unit: int) -> Any:
        return self._documents.schema(unit)

    def locate(self, unit: int, place: int | None) -> str:
        return self._documents.locate(unit, place)

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        return self._documents.member_and_line(unit, place)

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        row, stop = (0, None) if self._in_order else self._rows_of(unit)
        cursors = [_Cursor(file, file.runs(row, stop, Need(None, need.shrink))) for file in self._attached]
        parcels = shape(self._documents, unit, need._replace(columns=self._own_columns(need.columns)), self._reading)
        for parcel in (parcel for parcel in parcels if len(parcel.starts)):
            first, row, taken = row, row + len(parcel.starts), []
            for cursor in cursors:
                if (runs := cursor.take(first, row)) is None:
                    rest = sum(len(later.starts) for later in parcels)
                    cursor.attached.check_count(row + rest if self._in_order else self._count_up_to(len(self.weights)))
                taken.append(_Taken(cursor.attached, runs or []))
            yield parcel._replace(decode=partial(_joined, parcel, first, taken), at_path=True)
        for cursor in cursors if self._in_order else ():
            if cursor.take(row, row + 1) is not None:
                cursor.attached.check_count(row)

    def _own_columns(self, columns: frozenset[str] | None) -> frozenset[str] | None:
        """A table that is asked for a column which it lacks fetches them all."""
        if columns is None:
            return None
        names = {file.name for file in self._attached}
        columns = frozenset(column for column in columns if names.isdisjoint({column, column.partition(".")[0]}))
        if self._documents.row_counts is None:
            return columns | {"id"}
        stored = self._documents.schema(0).names
        # These are read to compare the ids, and to notice an attached name that is taken.
        return columns | {"id", *names}.intersection(stored) or frozenset(stored[:1])

    def _rows_of(self, unit: int) -> tuple[int, int]:
        units = len(self.weights)
        ahead = units if self._documents.row_counts else min(units, max(_LEAST_COUNTED_UNITS, 2 * unit))
        records = self._count_up_to(ahead)
        for file in self._attached if ahead == units else ():
            file.check_count(records)
        return self._counts.before[unit], self._counts.before[unit + 1]

    def _count_up_to(self, unit: int) -> int:
        before = self._counts.before
        while len(before) <= unit:
            with self._counts.lock:
                if len(before) <= unit:
                    before.append(before[-1] + self._count(len(before) - 1))
        return before[unit]

    def _count(self, unit: int) -> int:
        if self._documents.row_counts and not self._reading.options.records:
            return self._documents.row_counts[unit]
        try:
            parcels = shape(self._documents, unit, Need(), self._reading) if self.weights[unit] else ()
            return sum(len(parcel.starts) for parcel in parcels)
        except UnreadableError as fault:  # the reader would place it in the unit that it has asked for
            place = ", ".join(filter(None, [self._shown, self.locate(unit, fault.place)]))
            raise DataError(f"{place}: {fault}") from None


def require_no_rows(shown: str, store: Store, entry: Entry, reading: Reading) -> None:
    """Of the attached file of an empty file, which no lane would open."""
    try:
        _Attached("", store, entry, AttachedOptions(**reading.options.access()), in_order=True).check_count(0)
    except UnreadableError as fault:
        raise DataError(f"{shown}: {fault}") from None


def _joined(parcel: Parcel, first: int, taken: list[_Taken], wanted: Indices) -> Decoded:
    content, faults = parcel.decode(wanted)
    records: list[Any] = list(content)
    rows = first + wanted
    for attached, runs in taken:
        name = attached.name
        for run in runs:
            low, high = np.searchsorted(rows, (run.first, run.stop)).tolist()
            if low == high:
                continue
            with attached.opened():
                values, row_faults = run.decode(within := rows[low:high] - run.first)
            for index, fault in row_faults.items():
                if stands(faults.get(low + index)):
                    where = "" if stands(fault) else f"its attached file {attached.shown}, {run.locate(within[index])}"
                    faults[low + index] = fault._replace(message=f"{where}: {fault.message}")
            for position, value in enumerate(values, low):
                if faults and not stands(faults.get(position)):
                    continue
                if name in (record := records[position]):
                    raise UnreadableError(
                        f"the record has a column '{name}' of its own. Attach {attached.shown} under another name.",
                        int(parcel.places[wanted[position]]),
                    )
                if type(value) is dict and _ids_differ(record.get("id"), value.get("id")):
                    raise UnreadableError(
                        f"the record's id is {record['id']!r:.200}, but that in its attached file {attached.shown}, "
                        f"{run.locate(within[position - low])}, is {value['id']!r:.200}. "
                        "They pair row by row. Make the attached file again from this one.",
                        int(parcel.places[wanted[position]]),
                    )
                record[name] = value
    return Decoded(records, faults)


def _ids_differ(first: Any, second: Any) -> bool:
    """CSV has a number as text."""
    return first != second and first is not None and second is not None and str(first) != str(second)
