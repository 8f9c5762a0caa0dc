"""The passes that the `multiply` stages above a source make over it, told apart by what they select."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from streamdata.core.ragged import Indices

_MOST_TOLD_APART = 4096


class Factors(NamedTuple):
    """Those of the `multiply` stages above a source, the nearest first."""

    values: tuple[float, ...] = ()
    selected: int = 0  # so many are, or lie below, a stage that chooses other records of each of their passes

    @property
    def passes_in_lap(self) -> int:
        return math.prod(map(math.ceil, self.values))


class Passes(NamedTuple):
    """Whole passes are all of one kind, and each chosen part of a pass is of its own. Use is counted for each kind."""

    kinds: tuple[int, ...] = (0,)  # of each pass in one round through all the `multiply` stages

    @property
    def kind_count(self) -> int:
        return max(self.kinds) + 1

    def before(self, level: int | Indices) -> Indices:
        """How many passes of each kind come before this one; the kinds are the last axis."""
        within = _counts_within(self.kinds)
        rounds, place = np.divmod(level, len(self.kinds))
        return np.asarray(np.multiply.outer(rounds, within[-1]) + within[place])

    def place_of(self, level: int) -> tuple[int, int]:
        """The pass's kind, and how many of that kind come before it."""
        kind = self.kinds[level % len(self.kinds)]
        return kind, int(self.before(level)[kind])

    def first_offering(self, times: Indices) -> int:
        """From this pass on, a record that has been used so often in each kind always comes."""
        levels = np.arange((int(times.max(initial=0)) + 1) * len(self.kinds))
        return int((self.before(levels) >= times).all(axis=1).argmax())

    def recounted(self, times: Indices, earlier: "Passes") -> Indices:
        """Uses that were counted by the `earlier` kinds. Where those differ, they stand for as many first passes."""
        return times if earlier == self else self.before(times.sum(axis=-1))


@lru_cache
def _counts_within(kinds: tuple[int, ...]) -> Indices:
    return np.vstack(
        [np.zeros(max(kinds) + 1, np.int64), np.eye(max(kinds) + 1, dtype=np.int64)[list(kinds)].cumsum(0)]
    )


def passes_of(given: Factors) -> Passes:
    factors, selected = given
    all_whole = not selected and all(factor == int(factor) for factor in factors)
    if all_whole or math.prod(map(math.ceil, factors)) > _MOST_TOLD_APART:
        return Passes()
    numbers: dict[tuple[int, ...], int] = {}
    kinds = []
    for outermost_first in product(*(range(math.ceil(factor)) for factor in reversed(factors))):
        digits = outermost_first[::-1]
        # A seeded part depends on which copy a record is, and so on the passes of the stages below it.
        parts = [stage for stage, factor in enumerate(factors) if digits[stage] + 1 > factor]
        kinds.append(numbers.setdefault(digits[: max([selected - 1, *parts]) + 1], len(numbers)))
    return Passes(tuple(kinds))
