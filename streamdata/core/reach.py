"""Names the places in a source: how far a lane has read, and which reading of a unit a record came from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from streamdata.core.chunks import Tags
from streamdata.core.keyed import draw
from streamdata.core.ragged import Indices

WHOLE_FILE = 1 << 40  # what a tag's `portion` is out of
MOST_LEVELS = 256  # where lanes are more passes apart than this, the earlier ones are taken for everyone's
_PIECE_BITS = _TURN_BITS = 28
_READERS_AT_THE_TOP, _SPARE_BITS = 128, 2  # the rest of a reader's number takes the highest bits of the piece's
_ODD_NUMBERS = np.array([0x5851F42D4C957F2D, 0x2545F4914F6CDD1D])  # to make one key of three


def visit_number(reader: int, piece: int, turn: int) -> int:
    """Names one reading of a unit within a pass. A reader's later visits have higher numbers."""
    high, low = divmod(reader, _READERS_AT_THE_TOP)
    return (low << _PIECE_BITS | high << _PIECE_BITS - _SPARE_BITS | piece) << _TURN_BITS | turn


def reader_of(visit: int) -> int:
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


def grouped_by_visit(tags: Tags) -> tuple[Indices, Indices, list[tuple[int, int, int]]]:
    """An order in which each visit's records lie together, where each group begins, and its key."""
    mixed = tags["visit"] + tags["level"] * _ODD_NUMBERS[0] + tags["source"] * _ODD_NUMBERS[1]
    order = mixed.argsort()
    mixed = mixed[order]
    begins = np.append(0, (mixed[1:] != mixed[:-1]).nonzero()[0] + 1)[: len(tags)]
    columns = (tags[name][order[begins]].tolist() for name in ("source", "level", "visit"))
    return order, begins, list(zip(*columns, strict=True))


def by_visit(tags: Tags) -> Iterator[tuple[tuple[int, int, int], Indices]]:
    """The places in `tags` of each visit's records."""
    order, begins, keys = grouped_by_visit(tags)
    return zip(keys, np.split(order, begins[1:]), strict=False)
