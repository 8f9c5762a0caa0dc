"""Which records a lane has used: all before its readers' anchors, and beyond those the ones that are marked."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamdata.core.chunks import Tags
from streamdata.core.keyed import draw
from streamdata.core.ragged import Indices

WHOLE_FILE = 1 << 40  # what a tag's `portion` is out of
_PIECE_BITS = _TURN_BITS = 28


def visit_number(reader: int, piece: int, turn: int) -> int:
    """Names one reading of a unit within a pass. A reader's later visits have higher numbers."""
    return (reader << _PIECE_BITS | piece) << _TURN_BITS | turn


class Stand(NamedTuple):
    """Where a reader stands."""

    piece: int
    turn: int
    record: int
    reached: float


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


class Marks(Struct, frozen=True, array_like=True):
    """The delivered records of one unit in one pass: bit `i` stands for record `start + i`."""

    file: int
    unit: int
    start: int
    bits: bytes
    count: int  # these two tell how much of the file one record is
    portion: int

    @property
    def number(self) -> int:
        return int.from_bytes(self.bits, "little")

    def holding(self, start: int, number: int) -> "Marks":
        return replace(self, start=start, bits=number.to_bytes((number.bit_length() + 7) // 8, "little"))

    def hold(self, records: Indices) -> np.ndarray:
        bits = np.append(np.unpackbits(np.frombuffer(self.bits, np.uint8), bitorder="little"), np.uint8(0))
        return np.asarray(bits[np.clip(records - self.start, -1, len(bits) - 1)], dtype=bool)


Marked = dict[tuple[int, int, int], Marks]  # by source, level and visit; never changed in place


def by_visit(tags: Tags) -> Iterator[tuple[tuple[int, int, int], Indices]]:
    """The places in `tags` of each visit's records."""
    keys = draw(draw(tags["source"].astype(np.uint64), tags["level"].astype(np.uint64)), tags["visit"])
    order = np.argsort(keys)
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(tags) else ():
        first = tags[places[0]]
        yield (int(first["source"]), int(first["level"]), int(first["visit"])), places


def _as_bits(records: Indices, start: int) -> int:
    flags = np.zeros(int(records.max(initial=start)) - start + 1, dtype=bool)
    flags[records - start] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def with_marks(marked: Marked, tags: Tags) -> Marked:
    marked, records, portions = dict(marked), tags["record"], tags["portion"]
    for key, places in by_visit(tags):
        own, first = records[places], tags[places[0]]
        least = int(own.min())
        old = marked.get(key) or Marks(int(first["file"]), int(first["unit"]), least, b"", 0, 0)
        start = min(least, old.start)
        marks = old.holding(start, old.number << old.start - start | _as_bits(own, least) << least - start)
        marked[key] = replace(marks, count=old.count + len(own), portion=old.portion + int(portions[places].sum()))
    return marked


def without_marks(marked: Marked, tags: Tags) -> Marked:
    marked = dict(marked)
    for key, places in by_visit(tags) if marked else ():
        if old := marked.get(key):
            own = tags["record"][places]
            marked[key] = old.holding(old.start, old.number & ~_as_bits(own[old.hold(own)], old.start))
    return marked


def still_needed(marked: Marked, reaches: Iterable[Reach]) -> Marked:
    """Without what the anchors have passed."""
    by_source, kept = {reach.source: reach for reach in reaches}, {}
    for (source, level, visit), marks in sorted(marked.items(), key=lambda entry: entry[0]):
        reach, reader = by_source[source], visit >> _PIECE_BITS + _TURN_BITS
        if level == reach.level and reach.readers is not None:
            if (stand := reach.readers.get(reader)) is None or visit < (at := visit_number(reader, *stand[:2])):
                continue
            if visit == at and stand.record > marks.start:
                marks = marks.holding(stand.record, marks.number >> stand.record - marks.start)
        if level >= reach.level - reach.kept_levels:
            kept[source, level, visit] = marks
    return kept
