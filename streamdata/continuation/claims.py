"""How often each record of one unit has been used."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streamdata.continuation.marks import Marks
from streamdata.core.keyed import POINTS, golden_points
from streamdata.core.ragged import Indices

FAR = 1 << 40  # beyond every record that a run has reached
_SAMPLES = 256


class Claim(NamedTuple):
    """Records that a lane had passed on one pass: those marked, or those of `low:high` before the record `before`."""

    level: int
    stint: int
    counts: bool  # False for what was used before the stint began
    low: int = 0
    high: int = POINTS
    before: int | None = None
    marks: Marks | None = None

    def holds(self, records: Indices, points: Indices, children: Indices | None) -> np.ndarray:
        if self.marks is not None:
            return self.marks.hold(records, children)
        inside = (self.low <= points) & (points < self.high)
        return inside if self.before is None else inside & (records < self.before)


def used_by_level(
    claims: tuple[Claim, ...], records: Indices, points: Indices, children: Indices | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Which of the records, or of these children of theirs, each pass has used."""
    for level, of_level in groupby(claims, lambda claim: claim.level):
        used = np.zeros(len(records), dtype=bool)
        for _, of_stint in groupby(of_level, lambda claim: claim.stint):
            by_stint = np.zeros(len(records), dtype=bool)
            for claim in of_stint:
                held = claim.holds(records, points, children)
                by_stint = by_stint | held if claim.counts else by_stint & ~held
            used |= by_stint
        yield level, used


class UnitUse(NamedTuple):
    claims: tuple[Claim, ...]  # by level and stint, and within a stint those that count first
    lowest: int  # every record has been used at least this often
    base: int
    earlier: "UnitUse | None"

    def times(self, records: Indices, points: Indices | None = None) -> Indices:
        """Counted from `base`. A pass of the next run gives the records that were used no more often than its level."""
        points = golden_points(records) if points is None else points
        times = np.maximum(self.earlier.times(records, points) if self.earlier else np.zeros_like(records), self.lowest)
        for level, used in used_by_level(self.claims, records, points):
            times += used & (times <= level)
        return times - self.base

    def all_claims(self) -> tuple[Claim, ...]:
        return self.claims + (self.earlier.all_claims() if self.earlier else ())


@lru_cache(maxsize=1024)  # most units of a large file are alike
def share_left(use: UnitUse, level: int, portion: int) -> float:
    """About how much of the unit is left for this pass; 0 only if it is certain that nothing is.

    `portion` is how much of its file the unit is, or 0 if the unit has no marks to tell its records' size.
    """
    claims = use.all_claims()
    bounds = np.array([0, *(bound % POINTS for claim in claims for bound in (claim.low, claim.high))])
    gaps = any(not claim.counts and (claim.marks or claim.before) for claim in claims)
    if not gaps and use.times(np.full(len(bounds), FAR), bounds).min() > level:
        return 0.0
    marks = [claim.marks for claim in claims if claim.marks]
    estimate = portion * sum(mark.count for mark in marks) // max(1, sum(mark.portion for mark in marks))
    count = max(estimate, *(claim.before or 0 for claim in claims), 0)
    records = np.arange(_SAMPLES) * count // _SAMPLES if count else FAR + np.arange(_SAMPLES)
    return max(1, int(np.count_nonzero(use.times(records) <= level))) / _SAMPLES
