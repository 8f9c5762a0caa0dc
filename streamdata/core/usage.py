"""Which records a lane has used: all before its readers' anchors, and beyond those the ones that are marked."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamdata.core.chunks import Tags
from streamdata.core.keyed import draw
from streamdata.core.ragged import Indices, offsets_of, packed_numbers, unpacked_numbers

WHOLE_FILE = 1 << 40  # what a tag's `portion` is out of
MOST_LEVELS = 256  # where lanes are more passes apart than this, the earlier ones are taken for everyone's
_PIECE_BITS = _TURN_BITS = 28
_READERS_AT_THE_TOP, _SPARE_BITS = 128, 2  # the rest of a reader's number takes the highest bits of the piece's
_ODD_NUMBERS = np.array([0x5851F42D4C957F2D, 0x2545F4914F6CDD1D])  # to make one key of three


def visit_number(reader: int, piece: int, turn: int) -> int:
    """Names one reading of a unit within a pass. A reader's later visits have higher numbers."""
    high, low = divmod(reader, _READERS_AT_THE_TOP)
    return (low << _PIECE_BITS | high << _PIECE_BITS - _SPARE_BITS | piece) << _TURN_BITS | turn


def _reader_of(visit: int) -> int:
    low, rest = divmod(visit >> _TURN_BITS, 1 << _PIECE_BITS)
    return (rest >> _PIECE_BITS - _SPARE_BITS) * _READERS_AT_THE_TOP + low


def short_signature(signature: int) -> int:
    return signature % (1 << 32)


class Stand(NamedTuple):
    """Where a reader stands."""

    piece: int
    turn: int
    record: int
    reached: float


class Deal(NamedTuple):
    """How finely a source is cut before it is dealt to the lanes."""

    slices: int  # of each file
    bands: int  # of each unit


class Reach(Struct, frozen=True, omit_defaults=True):
    """How far a lane has come in one source, by its anchors."""

    source: int
    level: int  # so many passes are finished
    readers: dict[int, Stand] | None = None  # of the next pass, if it has begun; those that have ended are left out
    key: int | None = None  # of that pass, with `open_units`
    open_units: int = 0
    laps: int | None = None  # how often it has started over, where `steps` or a mix makes it
    repeats: tuple[tuple[int, int], ...] = ()  # the passes and the stride of each `multiply`, the nearest first
    kept_levels: int = 0  # under `take` or `sample` anchors say nothing, so the marks of finished passes are kept
    deal: Deal | None = None  # None where each lane has one stretch of the source
    lineage: int = 0  # a digest of the stages that split its records, if there are any


def child_numbers(parents: Indices, siblings: Indices, ranks: Indices) -> Indices:
    """A number tells how many siblings there are, so a parent that is split in another way has no child marked."""
    families = np.where(parents, draw(0, parents) >> np.uint64(2), 0).astype(np.int64)
    return np.asarray(families + siblings * (siblings - 1) // 2 + ranks + 1)


def sibling_counts(numbers: Indices) -> Indices:
    """Of the children of a record as it was read. For their own children it is far too many."""
    return np.asarray((1 + np.sqrt(8.0 * numbers - 7)) // 2, dtype=np.int64)


class Children(NamedTuple):
    """A set of records that `flat_map` made, each as its parent's number and its own."""

    records: Indices
    numbers: Indices

    @property
    def keys(self) -> np.ndarray:
        return draw(draw(0, self.records), self.numbers)

    def pick(self, chosen: np.ndarray) -> "Children":
        return Children(self.records[chosen], self.numbers[chosen])

    def among(self, others: "Children") -> np.ndarray:
        return np.isin(self.keys, others.keys)

    @classmethod
    def union(cls, *parts: "Children") -> "Children":
        """In order, and each once."""
        joined = cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))
        ordered = joined.pick(np.lexsort((joined.numbers, joined.records)))
        return ordered.pick((np.diff(ordered.records, prepend=-1) != 0) | (np.diff(ordered.numbers, prepend=-1) != 0))

    def packed(self) -> tuple[bytes, ...]:
        return tuple(packed_numbers(np.diff(column, prepend=0)) for column in self) if len(self.records) else ()

    @classmethod
    def unpacked(cls, columns: tuple[bytes, ...]) -> "Children":
        return cls(*(unpacked_numbers(column).cumsum() for column in columns or (b"", b"")))


class Marks(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The delivered records of one unit in one pass: bit `i` stands for record `start + i`."""

    file: int
    signature: int
    unit: int
    start: int
    bits: bytes
    count: int  # these two tell how much of the file one record is
    portion: int
    packed_children: tuple[bytes, ...] = ()  # a child is marked by itself, as its siblings may still be to come

    @property
    def children(self) -> Children:
        return Children.unpacked(self.packed_children)

    @property
    def records(self) -> Indices:
        return self.start + np.flatnonzero(np.unpackbits(np.frombuffer(self.bits, np.uint8), bitorder="little"))

    @property
    def number(self) -> int:
        return int.from_bytes(self.bits, "little")

    def counted_from(self, start: int) -> int:
        return self.number << self.start - start if start <= self.start else self.number >> start - self.start

    def joined(self, other: "Marks") -> "Marks":
        start = min(self.start, other.start)
        both = self.holding(start, self.counted_from(start) | other.counted_from(start))
        if other.packed_children:
            both = replace(both, packed_children=Children.union(self.children, other.children).packed())
        return replace(both, count=self.count + other.count, portion=self.portion + other.portion)

    def without(self, other: "Marks") -> "Marks":
        rest = self.holding(self.start, self.number & ~other.counted_from(self.start))
        return rest._keeping_children(~self.children.among(other.children)) if self.packed_children else rest

    def from_record(self, start: int) -> "Marks":
        rest = self.holding(start, self.counted_from(start))
        return rest._keeping_children(self.children.records >= start) if self.packed_children else rest

    def _keeping_children(self, kept: np.ndarray) -> "Marks":
        return replace(self, packed_children=self.children.pick(kept).packed())

    def holding(self, start: int, number: int) -> "Marks":
        return replace(self, start=start, bits=number.to_bytes((number.bit_length() + 7) // 8, "little"))

    def hold(self, records: Indices, children: Indices | None = None) -> np.ndarray:
        if children is not None and self.packed_children:
            return Children(records, children).among(self.children)
        bits = np.append(np.unpackbits(np.frombuffer(self.bits, np.uint8), bitorder="little"), np.uint8(0))
        return np.asarray(bits[np.clip(records - self.start, -1, len(bits) - 1)], dtype=bool)


Marked = dict[tuple[int, int, int], Marks]  # by source, level and visit; never changed in place


def _grouped(tags: Tags) -> tuple[Indices, Indices, list[tuple[int, int, int]]]:
    """An order in which each visit's records lie together, where each group begins, and its key."""
    mixed = tags["visit"] + tags["level"] * _ODD_NUMBERS[0] + tags["source"] * _ODD_NUMBERS[1]
    order = mixed.argsort()
    mixed = mixed[order]
    begins = np.append(0, (mixed[1:] != mixed[:-1]).nonzero()[0] + 1)[: len(tags)]
    columns = (tags[name][order[begins]].tolist() for name in ("source", "level", "visit"))
    return order, begins, list(zip(*columns, strict=True))


def by_visit(tags: Tags) -> Iterator[tuple[tuple[int, int, int], Indices]]:
    """The places in `tags` of each visit's records."""
    order, begins, keys = _grouped(tags)
    return zip(keys, np.split(order, begins[1:]), strict=False)


def marks_of(tags: Tags) -> Marked:
    if not len(tags):
        return {}
    order, begins, keys = _grouped(tags)
    records, counts = tags["record"][order], np.append(begins[1:], len(tags)) - begins
    starts, children = np.minimum.reduceat(records, begins), tags["child"][order]
    edges = offsets_of((np.maximum.reduceat(records, begins) - starts) // 8 + 1)
    flags = np.zeros(8 * edges[-1], dtype=bool)
    flags[records + (8 * edges[:-1] - starts).repeat(counts)] = children == 0
    bits = np.packbits(flags, bitorder="little").tobytes()
    places = (tags[name][order[begins]].tolist() for name in ("file", "signature", "unit"))
    parts = (bits[start:stop] for start, stop in pairwise(edges.tolist()))
    portions = np.add.reduceat(tags["portion"][order], begins).tolist()
    marked = dict(zip(keys, map(Marks, *places, starts.tolist(), parts, counts.tolist(), portions), strict=True))
    for key, begin, count in zip(keys, begins, counts, strict=True) if children.any() else ():
        if children[begin]:
            found = Children.union(Children(records[begin : begin + count], children[begin : begin + count]))
            marked[key] = replace(marked[key], bits=b"", packed_children=found.packed())
    return marked


def with_marks(marked: Marked, tags: Tags) -> Marked:
    return marked | {key: new.joined(marked[key]) if key in marked else new for key, new in marks_of(tags).items()}


def without_marks(marked: Marked, tags: Tags) -> Marked:
    found = ((key, marked[key], new) for key, new in (marks_of(tags) if marked else {}).items() if key in marked)
    return marked | {key: old.without(new) for key, old, new in found}


def still_needed(marked: Marked, reaches: Iterable[Reach]) -> Marked:
    """Without what the anchors have passed."""
    by_source, kept = {reach.source: reach for reach in reaches}, {}
    for (source, level, visit), marks in sorted(marked.items(), key=lambda entry: entry[0]):
        reach, reader = by_source[source], _reader_of(visit)
        if level == reach.level and reach.readers is not None:
            if (stand := reach.readers.get(reader)) is None or visit < (at := visit_number(reader, *stand[:2])):
                continue
            if visit == at and stand.record > marks.start:
                marks = marks.from_record(stand.record)
        if level >= reach.level - reach.kept_levels:
            kept[source, level, visit] = marks
    return kept
