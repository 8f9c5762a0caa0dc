"""Which records are a lane's: files are dealt, laid end to end and cut into equal spans. All in whole numbers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamdata.core.keyed import POINTS, draw, permutation
from streamdata.core.ragged import Indices, offsets_of


class UnitShare(NamedTuple):
    """The records of a unit whose golden point lies in `low:high`, and how much of their piece they are."""

    unit: int
    low: int
    high: int
    weight: int


@dataclass(frozen=True)
class Pieces:
    """Parts of files, to be read one after another. Bounds are in bytes times the number of lanes."""

    files: Indices
    starts: Indices
    stops: Indices
    wholes: Indices
    stripe: int = 0  # of each piece's units, take every `stripes`-th from this one on
    stripes: int = 1

    def __len__(self) -> int:
        return len(self.files)

    @property
    def weights(self) -> Indices:
        return self.stops - self.starts

    def pick(self, indices: Indices, stripe: int = 0, stripes: int = 1) -> "Pieces":
        return Pieces(
            self.files[indices], self.starts[indices], self.stops[indices], self.wholes[indices], stripe, stripes
        )

    def units(self, piece: int, weights: list[int], key: int | None) -> list[UnitShare]:
        """This piece's part of a file whose units have these weights: in file order, or seeded by `key`."""
        total, whole = sum(weights), int(self.wholes[piece])
        start, stop = int(self.starts[piece]) * total, int(self.stops[piece]) * total
        shares, edge = [], 0
        for unit, weight in enumerate(weights):
            if weight and edge * whole < stop and (edge + weight) * whole > start:
                low, high = (
                    min(max((bound - edge * whole) * POINTS // (weight * whole), 0), POINTS) for bound in (start, stop)
                )
                if high > low:
                    shares.append(UnitShare(unit, low, high, weight * (high - low)))
            edge += weight
        if key is not None and len(shares) > 1:
            shares = [shares[i] for i in permutation(int(draw(key, self.files[piece])[0]), len(shares)).tolist()]
        return shares[self.stripe :: self.stripes]


class Shares:
    def __init__(self, sizes: Indices, count: int) -> None:
        # Dealing first (0, K, 2K, ..., 1, K+1, ...) gives every lane some of each topic when the files are sorted.
        self._dealt = np.argsort(np.arange(len(sizes)) % count, kind="stable")
        self._edges, self._each = offsets_of(sizes[self._dealt] * count), int(sizes.sum())

    def of(self, share: int) -> Pieces:
        start, stop = share * self._each, (share + 1) * self._each
        first, last = int(np.searchsorted(self._edges, start, side="right")) - 1, np.searchsorted(self._edges, stop)
        edges, wholes = self._edges[first:last], np.diff(self._edges[first : last + 1])
        starts, stops = np.clip(start - edges, 0, wholes), np.clip(stop - edges, 0, wholes)
        return Pieces(self._dealt[first:last], starts, stops, wholes).pick(np.flatnonzero(stops > starts))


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
