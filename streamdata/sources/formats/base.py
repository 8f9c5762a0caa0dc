"""What a format provides: a file's units, and each unit's records in parcels that are decoded on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from streamdata.core.ragged import Ids, Indices
from streamdata.sources.options import SourceOptions
from streamdata.sources.partitions import Partition

PARCEL_BYTES = 1 << 18
BARE_VALUE = ""  # the key under which an insertion file's bare string or list is delivered


class Reading(NamedTuple):
    options: SourceOptions
    eos_id: int | None = None  # the rest are for stored ids
    vocab_size: int | None = None
    boundary_id: int | None = None  # that of the source's `separator` or `prefix`
    bos_id: int | None = None
    special_tokens: tuple[tuple[str, int], ...] = ()


class Need(NamedTuple):
    """What a lane asks of a unit. Neither part changes the records' order or their tags."""

    columns: frozenset[str] | None = None  # others may be left out
    shrink: int = 1  # divides the size of blocks and parcels, where very many units are open at once

    @property
    def parcel_bytes(self) -> int:
        return PARCEL_BYTES // self.shrink


class UnreadableError(Exception):
    """A fault that no reader can step over. The caller adds the file's name."""

    def __init__(self, message: str, place: int | None = None) -> None:
        super().__init__(message)
        self.place = place


def too_large(options: SourceOptions, place: int | None) -> UnreadableError:
    return UnreadableError(
        f"a record is larger than the limit of {options.max_record_bytes:,} bytes. "
        "Split it, or raise the source's max_record_bytes. In a .json file, records= can point at a list inside it.",
        place,
    )


def filters_need_parquet() -> UnreadableError:
    return UnreadableError("the source's filters work on Parquet, which this is not. Use the filter transform.")


class Fault(NamedTuple):
    """What is wrong with one record."""

    reason: str  # what it is counted under
    message: str = ""
    outcome: Literal["bad", "repaired", "excluded"] = "bad"


def stands(fault: Fault | None) -> bool:
    """Whether a record with this fault is still to be delivered."""
    return fault is None or fault.outcome == "repaired"


def missing_column(column: str, record: dict[str, Any], remedy: str) -> str:
    return f"the record has no '{column}'. Its columns are: {', '.join(map(str, record)) or 'none'}. {remedy}"


class Decoded(NamedTuple):
    content: list[Any] | tuple[Indices, dict[str, Ids]]  # records, or the offsets and tokens of documents
    faults: dict[int, Fault]  # by position; a record that could not be read leaves a stand-in there


class Parcel(NamedTuple):
    """Consecutive records of a unit. A lane decodes those that are its own, in one call."""

    starts: Indices  # in decoded bytes, out of `total`
    sizes: Indices
    total: int  # of the unit; an estimate for a compressed file
    places: Indices  # for `DataFile.locate`
    decode: Callable[[Indices], Decoded]
    at_path: bool = False  # whether the format has already followed `records=`
    schema: Any = None  # Arrow's, if the records come from a table

    def held_bytes(self) -> int:
        return int(self.sizes.sum()) + 100 * len(self.sizes)


class DataFile(ABC):
    """An opened file."""

    weights: list[int]  # of its units, in proportion to their size
    signature: int = 0  # of its first bytes, to notice other content of the same size on resume
    may_be_parquet = False
    row_counts: list[int] | None = None  # of its units, if it is a table whose footer has them
    partition: Partition | None = None  # what its folders say, which the catalog sets

    @abstractmethod
    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        """The unit's records."""

    def schema(self, unit: int) -> Any:
        """The Arrow schema of the unit's records, or None if they come from no table."""
        return next((parcel.schema for parcel in self.read(unit, Need())), None)

    def locate(self, unit: int, place: int | None) -> str:
        """A place in words. Unless a format says otherwise it is a line number, or minus a record's number."""
        return "" if place is None else f"line {place}" if place > 0 else f"record {-place}"

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        """A place as values. In a format without lines, the line is the record's number."""
        return "", abs(place)


def ready(records: list[Any], faults: dict[int, Fault] | None = None) -> Callable[[Indices], Decoded]:
    """The `decode` of records that are already decoded."""

    def decode(wanted: Indices) -> Decoded:
        chosen = wanted.tolist()
        own = {position: faults[i] for position, i in enumerate(chosen) if i in faults} if faults else {}
        return Decoded([records[i] for i in chosen], own)

    return decode


def take_out(raws: list[Any], wanted: Indices) -> list[Any]:
    """Leaves the rest for other lanes. These go, or each open unit would hold its text twice."""
    if len(wanted) == len(raws):
        taken = raws.copy()
        raws.clear()
        return taken
    taken = [raws[i] for i in wanted.tolist()]
    for i in wanted.tolist():
        raws[i] = None
    return taken


def row_parcel(
    decode: Callable[[Indices], Decoded], start: int, count: int, rows: int, row_bytes: int, rows_before: int = 0
) -> Parcel:
    """Rows `start:start + count` of a unit with `rows` rows, taken to be equal in size."""
    numbers = np.arange(start, start + count)
    places = -(rows_before + numbers + 1)
    return Parcel(numbers * row_bytes, np.full(count, row_bytes), rows * row_bytes, places, decode)


def counted_parcel(records: list[Any], start: int, rows: int, row_bytes: int, rows_before: int = 0) -> Parcel:
    return row_parcel(ready(records), start, len(records), rows, row_bytes, rows_before)


class Found(NamedTuple):
    start: int
    size: int
    place: int
    raw: Any


def in_parcels(
    found: Iterator[Found], total: int, decode: Callable[[list[Any]], Decoded], need: Need
) -> Iterator[Parcel]:
    """Parcels from a parser that finds one record at a time. The records before a fault are still delivered."""

    def parcel(group: list[Found]) -> Parcel:
        starts, sizes, places = (np.array([one[i] for one in group], dtype=np.int64) for i in range(3))
        raws = [one.raw for one in group]
        group.clear()
        return Parcel(starts, sizes, total, places, lambda wanted: decode(take_out(raws, wanted)))

    group: list[Found] = []
    try:
        for one in found:
            group.append(one)
            size = one.start + one.size - group[0].start
            del one
            if len(group) == 512 or size >= need.parcel_bytes:
                yield parcel(group)
    except UnreadableError:
        yield parcel(group)
        raise
    yield parcel(group)
