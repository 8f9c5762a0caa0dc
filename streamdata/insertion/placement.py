"""Draws positions that overlap nothing and never cross the edge of a row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.core.keyed import draw
from streamdata.core.ragged import Indices

# After this many blind draws the range is crowded, and the rest draw among the gaps that are left.
_BLIND_ATTEMPTS = 24


class RangeFullError(Exception):
    pass


def in_order(positions: Indices) -> tuple[Indices, Indices]:
    """The positions sorted, and the stable order that sorts them."""
    bits = len(positions).bit_length()
    if int(positions.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(positions, kind="stable")
        return positions[order], order
    # With each one's index in its low bits, a plain sort does it, several times faster.
    packed = positions << bits
    packed |= np.arange(len(positions))
    packed.sort()
    order = packed & ((1 << bits) - 1)
    packed >>= bits
    return packed, order


class Occupied:
    """Disjoint spans, in order."""

    def __init__(self, starts: Indices, stops: Indices) -> None:
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(stops[order])
        opens = np.ones(len(starts), dtype=bool)
        opens[1:] = starts[1:] > reach[:-1]
        self.starts, self.stops = starts[opens], reach[np.roll(opens, -1)]

    def is_free(self, starts: Indices, stops: Indices) -> NDArray[np.bool_]:
        return np.equal(np.searchsorted(self.stops, starts, side="right"), np.searchsorted(self.starts, stops))

    def add(self, starts: Indices, stops: Indices) -> None:
        """Take free spans that are in order."""
        if len(self.starts):
            places = np.searchsorted(self.starts, starts)
            starts, stops = np.insert(self.starts, places, starts), np.insert(self.stops, places, stops)
        self.starts, self.stops = starts, stops

    def gaps(self, low: int, high: int) -> tuple[Indices, Indices]:
        starts = np.clip(np.insert(self.stops, 0, low), low, high)
        stops = np.clip(np.append(self.starts, high), low, high)
        return starts[stops > starts], stops[stops > starts]


class Area(NamedTuple):
    low: int
    high: int
    row_length: int
    at_row_starts: bool = False

    def gaps(self, occupied: Occupied) -> tuple[Indices, Indices]:
        """The free spans, each from the first position at which an insertion may start."""
        starts, stops = occupied.gaps(self.low, self.high)
        if self.at_row_starts:
            starts = np.minimum(-(-starts // self.row_length) * self.row_length, stops)
        return starts, stops

    def draw(self, lots: NDArray[np.uint64], lengths: np.ndarray) -> Indices:
        """Uniformly, whatever is there already. It uses `lots` up."""
        low, high, row, _ = self
        if self.at_row_starts:
            first = -(-low // row)
            lots %= ((high - lengths.astype(np.int64)) // row + 1 - first).astype(np.uint64)
            return (lots.view(np.int64) + first) * row
        lots %= np.uint64(high - low)
        return fit_in_row(lots.view(np.int64) + low, lengths, low, high, row)


def fit_in_row(positions: Indices, lengths: np.ndarray, low: int | Indices, high: int | Indices, row: int) -> Indices:
    """Shift left until the span lies within one row; if that would leave `low:high`, start at the next row."""
    positions = np.minimum(positions, np.subtract(high, lengths, dtype=np.int64))
    positions -= np.maximum(0, positions % row + lengths - row)
    return np.where(positions < low, -(-low // row) * row, positions)


def place(keys: NDArray[np.uint64], lengths: np.ndarray, area: Area, occupied: Occupied) -> Indices:
    """A position for each key, added to `occupied`. Those that collide draw again; each round settles some."""
    (starts, stops), row = area.gaps(occupied), area.row_length
    if lengths.sum(dtype=np.int64) > (stops - starts).sum() or _longest_fit(starts, stops, row).max() < lengths.max():
        raise RangeFullError
    del starts, stops
    positions = np.empty(len(keys), dtype=np.int64)
    pending = np.arange(len(keys), dtype=np.uint32)
    attempt = 0
    while len(pending):
        lots, own = draw(keys[pending], attempt), lengths[pending]
        drawn = area.draw(lots, own) if attempt < _BLIND_ATTEMPTS else _within_gaps(lots, own, area, occupied)
        del lots
        drawn, order = in_order(drawn)
        own, pending = own[order], pending[order]
        del order
        settled = occupied.is_free(drawn, drawn + own)
        reach = np.maximum.accumulate((drawn + own) * settled)
        settled[1:] &= drawn[1:] >= reach[:-1]
        del reach
        drawn, own = drawn[settled], own[settled]
        positions[pending[settled]] = drawn
        occupied.add(drawn, drawn + own)
        pending, attempt = np.sort(pending[~settled]), attempt + 1
    return positions


def _longest_fit(starts: Indices, stops: Indices, row: int) -> Indices:
    """The longest span that each gap can hold within one row."""
    edge = np.minimum(-(-starts // row) * row, stops)
    return np.maximum(edge - starts, np.minimum(stops - edge, row))


def _within_gaps(lots: NDArray[np.uint64], lengths: np.ndarray, area: Area, occupied: Occupied) -> Indices:
    starts, stops = area.gaps(occupied)
    room = _longest_fit(starts, stops, area.row_length)
    usable = room >= lengths.min()
    if room.max(initial=0) < lengths.max() or (stops - starts)[usable].sum() < lengths.sum(dtype=np.int64):
        raise RangeFullError
    by_room = np.argsort(room, kind="stable")
    smallest = np.searchsorted(room[by_room], lengths)
    gap = by_room[smallest + (lots % (len(room) - smallest).astype(np.uint64)).astype(np.int64)]
    # Flush with the start of the gap, so that what is left of it stays in one piece.
    return fit_in_row(starts[gap], lengths, starts[gap], stops[gap], area.row_length)
