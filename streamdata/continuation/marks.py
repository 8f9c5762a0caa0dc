"""Marks: the records that a lane has delivered beyond the place that its readers would restart from."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamdata.core.chunks import Tags
from streamdata.core.keyed import draw
from streamdata.core.ragged import Indices, offsets_of, packed_numbers, unpacked_numbers
from streamdata.core.reach import Reach, grouped_by_visit, reader_of, visit_number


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


def marks_of(tags: Tags) -> Marked:
    if not len(tags):
        return {}
    order, begins, keys = grouped_by_visit(tags)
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
            delivered = Children.union(Children(records[begin : begin + count], children[begin : begin + count]))
            marked[key] = replace(marked[key], bits=b"", packed_children=delivered.packed())
    return marked


def with_marks(marked: Marked, tags: Tags) -> Marked:
    return marked | {key: new.joined(marked[key]) if key in marked else new for key, new in marks_of(tags).items()}


def without_marks(marked: Marked, tags: Tags) -> Marked:
    pairs = ((key, marked[key], new) for key, new in (marks_of(tags) if marked else {}).items() if key in marked)
    return marked | {key: old.without(new) for key, old, new in pairs}


def still_needed(marked: Marked, reaches: Iterable[Reach]) -> Marked:
    """Without what the anchors have passed."""
    by_source, kept = {reach.source: reach for reach in reaches}, {}
    for (source, level, visit), marks in sorted(marked.items(), key=lambda entry: entry[0]):
        reach, reader = by_source[source], reader_of(visit)
        if level == reach.level and reach.readers is not None:
            if (stand := reach.readers.get(reader)) is None or visit < (at := visit_number(reader, *stand[:2])):
                continue
            if visit == at and stand.record > marks.start:
                marks = marks.from_record(stand.record)
        if level >= reach.level - reach.kept_levels:
            kept[source, level, visit] = marks
    return kept
