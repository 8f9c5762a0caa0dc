"""What is left of a source's files for each pass of a run of edition 1 that continues another.

Which records are left is exact. How much that is, is estimated, and decides only how the lanes share it. The estimates
reach the row order, so they must never change.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamdata.continuation.claims import UnitUse, share_left
from streamdata.continuation.history import History, Listing
from streamdata.continuation.passages import Passages
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.reach import WHOLE_FILE
from streamdata.sources.leftovers import IsLeft

_FINER = 256  # what is left of a unit may be less than one of its weight
_OPEN_FILES = 256


class Leftovers:
    """Files are numbered as in `listing`, and levels as in the new run."""

    def __init__(self, history: History, listing: Listing) -> None:
        self._history, self._sizes = history, np.array(listing.sizes, dtype=np.int64)
        self.known = np.array(listing.known, dtype=np.int64)  # each file's old number, or -1
        self._earlier = Leftovers(history.earlier, history.listing) if history.earlier else None
        self._passages = passages = Passages(history, self._earlier)
        self._base, self._lowest, self._top = passages.base, passages.lowest, passages.top
        self.depth: int = max(self._top + 1, self._earlier.depth if self._earlier else 0) - self._base
        self._uses: dict[int, list[UnitUse]] = {}
        self._weights: dict[tuple[int, int], list[int]] = {}

    def sizes(self, level: int) -> Indices:
        """About how many bytes of each file are left; 0 only if it is certain that none are."""
        return np.asarray(np.ceil(self._sizes * self.shares(level)), dtype=np.int64)

    def shares(self, level: int) -> np.ndarray:
        return np.where(self.known < 0, 1.0, self._old_shares(level + self._base)[self.known])

    def weights(self, file: int, weights: list[int], level: int) -> list[int]:
        """The weights of what is left of the file's units."""
        if level >= self.depth or (uses := self.uses(file, weights)) is None:
            return weights
        total = sum(weights)
        left = self._weights[file, level] = self._weights.get((file, level)) or [
            int(weight * _FINER * share_left(use, level, _has_marks(use) and weight * WHOLE_FILE // total))
            for weight, use in zip(weights, uses, strict=True)
        ]
        return left

    def uses(self, file: int, weights: list[int]) -> list[UnitUse] | None:
        """Of each unit; None for a file that is new."""
        if (old := int(self.known[file])) < 0:
            return None
        if (uses := self._uses.get(old)) is None:
            if len(self._uses) > _OPEN_FILES:
                self._uses, self._weights = {}, {}
            claims = self._passages.claims_on(old, weights)
            earlier: Sequence[UnitUse | None] = (self._earlier and self._earlier.uses(old, weights)) or ()
            self._uses[old] = uses = [
                UnitUse(claims.get(unit, ()), self._lowest, self._base, earlier[unit] if earlier else None)
                for unit in range(len(weights))
            ]
        return uses

    def is_left(self, file: int, weights: list[int], unit: int, level: int) -> IsLeft | None:
        """None for a file that is new."""
        uses = self.uses(file, weights)
        return None if uses is None else lambda records, _: uses[unit].times(records) <= level

    def _before(self, level: int) -> np.ndarray:
        """The share of each old file that was left for this pass of the old run."""
        return self._earlier.shares(level) if self._earlier else np.ones(len(self._history.listing.sizes))

    def _old_shares(self, level: int) -> np.ndarray:
        if level < self._lowest:
            return np.zeros(len(self._history.listing.sizes))
        return self._left[level - self._lowest] if level <= self._top else self._before(level)

    @cached_property
    def _left(self) -> np.ndarray:
        """For each level from the lowest on, the share of each old file that has been used no more often."""
        left = np.array([self._before(level) for level in range(self._lowest, self._top + 1)])
        for count, covered in enumerate(self._covered(left), 1):
            below = np.concatenate([np.zeros_like(left[:1]), left[: count - 1]])
            left[:count] = (1 - covered) * left[:count] + covered * below
        return left

    def _covered(self, offered: np.ndarray) -> np.ndarray:
        """How much of what each pass offered of each file was used; 1 only if it is certain that all was."""
        whole, partly, doubtful = np.zeros_like(offered), np.zeros_like(offered), np.zeros(offered.shape, dtype=bool)
        for claim, pieces, _, stand in self._passages.lists:
            row, sign = claim.level - self._lowest, 1 if claim.counts else -1
            fractions, done = pieces.weights / pieces.wholes / pieces.stripes, stand.piece if stand else len(pieces)
            whole[row, pieces.files[:done]] += sign * fractions[:done]
            if stand and done < len(pieces):
                edges = offsets_of(pieces.weights)
                within = np.clip((stand.reached * edges[-1] - edges[done]) / pieces.weights[done], 0, 1)
                partly[row, pieces.files[done]] += sign * fractions[done] * within
                doubtful[row, pieces.files[done]] |= not claim.counts
        for file, file_marks in self._passages.marks.items():
            for claim, marks in file_marks:
                row, share = (
                    claim.level - self._lowest,
                    marks.number.bit_count() * marks.portion / marks.count / WHOLE_FILE,
                )
                partly[row, file] += (share if claim.counts else -share) / max(offered[row, file], 1e-6)
                doubtful[row, file] |= not claim.counts
        # The least that a list can lack of a file is one stripe of one byte's part for a lane.
        certain = (1 - whole) * np.array(self._history.listing.sizes) * self._history.lanes * 128 < 1
        return np.where(certain & ~doubtful, 1.0, np.clip(whole + partly, 0, 0.9999))


def _has_marks(use: UnitUse) -> bool:
    return any(claim.marks for claim in use.all_claims())
