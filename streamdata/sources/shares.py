"""Which records are a lane's: slices of files are dealt, laid end to end and cut into equal spans, in whole numbers."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamdata.core.keyed import POINTS, draw, golden_points, permutation
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.reach import Deal

# Lanes neither count nor talk, so their shares are made alike: each gets many strips from all over the source.
_ENOUGH_SLICES, _MOST_SLICES_OF_A_FILE = 1024, 64
_MOST_BANDS = 8  # a lane reads a whole unit for its band of it, so this is how often a byte may be read
_BANDED_BYTES = 256 << 20  # what that may come to in one pass
_LEAST_UNITS_IN_A_SLICE = 8  # the units at a slice's ends are read twice
LEAST_SLICED_BYTES = 16 << 20


def deal_for(source_bytes: float, files: int, units_of_largest: int, lanes: int) -> Deal:
    bands = max(1, min(lanes, _MOST_BANDS, int(_BANDED_BYTES // max(1, source_bytes))))
    affordable = bands * max(1, units_of_largest // _LEAST_UNITS_IN_A_SLICE)
    wanted = -(-_ENOUGH_SLICES // files) if files > 1 else 1
    return Deal(min(lanes, _MOST_SLICES_OF_A_FILE, affordable, wanted), bands)


class UnitShare(NamedTuple):
    """The records of a unit whose golden point lies in `low:high`, and how much of their piece they are."""

    unit: int
    low: int
    high: int
    weight: int


@lru_cache(maxsize=16)
def _spread_order(count: int) -> Indices:
    """An order of the units in which every stretch comes evenly from all over the file."""
    return np.argsort(golden_points(np.arange(count)), kind="stable")


@dataclass(frozen=True)
class Pieces:
    """Parts of files, to be read one after another. A part runs from `starts / wholes` to `stops / wholes`.

    Without a deal, that is a stretch of the file's units. With one, the way from 0 to 1 leads through the first band
    of each unit, then through the second, and so on, and each time takes the units in a spread order.
    """

    files: Indices
    starts: Indices
    stops: Indices
    wholes: Indices
    deal: Deal | None = None
    stripe: int = 0  # of each piece's units, take every `stripes`-th from this one on
    stripes: int = 1

    def __len__(self) -> int:
        return len(self.files)

    @property
    def weights(self) -> Indices:
        return self.stops - self.starts

    def pick(self, indices: Indices, stripe: int = 0, stripes: int = 1) -> "Pieces":
        files, starts, stops, wholes = (each[indices] for each in (self.files, self.starts, self.stops, self.wholes))
        return Pieces(files, starts, stops, wholes, self.deal, stripe, stripes)

    def stretch(self, piece: int) -> tuple[float, float] | None:
        """From where to where in its file the piece's units lie, if they lie side by side."""
        start, stop = (float(bound[piece] / self.wholes[piece]) for bound in (self.starts, self.stops))
        return (start, stop) if self.deal is None else (0.0, 1.0) if (stop - start) * self.deal.bands > 0.99 else None

    def units(self, piece: int, weights: list[int], key: int | None) -> list[UnitShare]:
        """This piece's part of a file whose units have these weights: in file order, or seeded by `key`."""
        if not any(weights):
            return []
        lows, highs = (self._points_at(int(bound[piece]), piece, weights) for bound in (self.starts, self.stops))
        units = np.flatnonzero((highs > lows) & (np.array(weights) > 0))
        if key is not None and len(units) > 1:
            units = units[permutation(int(draw(key, self.files[piece])[0]), len(units))]
        units = units[self.stripe :: self.stripes]
        bands = zip(units.tolist(), lows[units].tolist(), highs[units].tolist(), strict=True)
        return [UnitShare(unit, low, high, weights[unit] * (high - low)) for unit, low, high in bands]

    def _points_at(self, bound: int, piece: int, weights: list[int]) -> Indices:
        """For each unit, the golden point below which its records lie before this place in the file."""
        whole, bands = int(self.wholes[piece]), self.deal.bands if self.deal else 1
        band, rest = divmod(bound * bands, whole)
        points = np.full(len(weights), band * POINTS)
        if rest:
            order = _spread_order(len(weights)) if self.deal else np.arange(len(weights))
            edges = offsets_of(np.array(weights)[order])
            place = rest * int(edges[-1])
            passed = int(np.searchsorted(edges, place // whole, side="right")) - 1
            points[order[:passed]] += POINTS
            points[order[passed]] += (place - int(edges[passed]) * whole) * POINTS // (weights[order[passed]] * whole)
        return np.asarray(points // bands)

    def share_of_stripe(self, weights: list[int], key: int | None) -> float:
        """How much of its one piece a stripe is."""
        own, whole = (part.units(0, weights, key) for part in (self, replace(self, stripe=0, stripes=1)))
        return sum(share.weight for share in own) / max(1, sum(share.weight for share in whole))


class Shares:
    def __init__(self, sizes: Indices, count: int, deal: Deal | None = None) -> None:
        self._deal, self._slices = deal, deal.slices if deal else 1
        # Dealing first (0, K, 2K, ..., 1, K+1, ...) gives every lane some of each topic when the files are sorted.
        rounds, seats = np.divmod(np.arange(len(sizes) * self._slices), count)
        if deal:  # back and forth, so that no lane always has the earlier files
            seats = np.where(rounds % 2, count - 1 - seats, seats)
        self._dealt = np.argsort(seats, kind="stable")
        # The seats repeat after so many files. The slices then move on, as files of few records all fill the same ones.
        self._files_in_a_turn = 2 * count // math.gcd(self._slices, 2 * count)
        self._edges = offsets_of(sizes[self._dealt // self._slices] * count)
        self._each = int(sizes.sum()) * self._slices

    def of(self, share: int) -> Pieces:
        start, stop = share * self._each, (share + 1) * self._each
        first, last = int(np.searchsorted(self._edges, start, side="right")) - 1, np.searchsorted(self._edges, stop)
        edges, widths = self._edges[first:last], np.diff(self._edges[first : last + 1])
        files, slices = np.divmod(self._dealt[first:last], self._slices)
        slices = (slices - files // self._files_in_a_turn) % self._slices
        starts, stops = (np.clip(bound - edges, 0, widths) + slices * widths for bound in (start, stop))
        return Pieces(files, starts, stops, widths * self._slices, self._deal).pick(np.flatnonzero(stops > starts))


def reading_lists(pieces: Pieces, open_units: int, key: int | None) -> list[Pieces]:
    """One for each reader."""
    return list(filter(len, [pieces] if key is None or not len(pieces) else scatter(pieces, open_units, key)))


def scatter(pieces: Pieces, slots: int, key: int) -> list[Pieces]:
    """Up to `slots` lists to read side by side. A large file gets several; small ones queue in seeded order."""
    weights = pieces.weights.tolist()
    total = sum(weights)
    stripes = np.array([weight * slots // total for weight in weights], dtype=np.int64)
    lists = [
        pieces.pick(np.array([piece]), stripe, int(stripes[piece]))
        for piece in np.flatnonzero(stripes).tolist()
        for stripe in range(stripes[piece])
    ]
    small = np.flatnonzero(stripes == 0)
    small = small[permutation(key, len(small))]
    queues = min(len(small), slots - len(lists))
    return lists + [pieces.pick(small[queue::queues]) for queue in range(queues)]
