"""What stages count, by source."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

What = Literal[
    "records", "added", "held", "passes", "given", "delivered", "tokens", "drop", "repair", "shortfall", "fitted"
]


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


def kept(source: int, counts: Counts) -> float:
    """How many of the records read so far have been, or will be, delivered, less those that a stage still holds."""
    signs = {"records": 1, "added": 1, "drop": -1, "held": -1}
    return sum(signs.get(key.what, 0) * amount for key, amount in counts.items() if key.source == source)


def holding_back(read: Counts, given: dict[int, float]) -> Counts:
    """What to add to the counts of a stage's input, so that `passes` and `kept` cover only the items `given`."""
    corrections: Counts = {}
    for source in {key.source for key in read}:
        held = (whole := kept(source, read)) - given.get(source, 0)
        if held > 0:
            corrections[Count(source, "held")] = held
            corrections[Count(source, "passes")] = -read.get(Count(source, "passes"), 0) * held / whole
    return corrections
