"""What stages count, by source."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

What = Literal["records", "added", "passes", "delivered", "tokens", "drop", "repair", "shortfall", "fitted"]


class Count(NamedTuple):
    source: int
    what: What
    reason: str = ""  # of a drop or a repair; the size of a shortfall


Counts = dict[Count, float]
FrozenCounts = tuple[tuple[Count, float], ...]  # as states hold them


def summed(*parts: Iterable[tuple[Count, float]]) -> Counts:
    totals: Counts = {}
    for part in parts:
        for count, amount in part:
            totals[count] = totals.get(count, 0) + amount
    return totals
