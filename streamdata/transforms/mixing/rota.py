"""Which input of a mix supplies each row, where a row is one document.

Two things must hold at once: any run of consecutive rows has each input's share to within two rows, and so has each
lane over time, or the lanes would go through their shares of a source at different speeds. The rota is made of blocks
that each hold a whole number of rows of each input, so any place in it can be reached without the rows before.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from streamdata.core.ragged import Indices

_BLOCK_ROWS, _LEAST_ROUNDS = 4096, 64
_HORIZON = 32  # how many rows ahead an input's deadline is seen


def turns_of(weights: Sequence[float], lane: int, lanes: int, first: int) -> Indices:
    """The input of the lane's row number `first`, and of some of its next rows. Row `g` is lane `g % lanes`'s."""
    # One row more than whole rounds, so that the lanes change places from block to block.
    size = lanes * max(_LEAST_ROUNDS, _BLOCK_ROWS // lanes) + 1
    block, place = divmod(first * lanes + lane, size)
    before, after = (_apportioned(tuple(weights), number * size) for number in (block, block + 1))
    return _block(tuple(stop - start for start, stop in zip(before, after, strict=True)), lanes)[place::lanes]


@lru_cache(maxsize=64)
def _apportioned(weights: tuple[float, ...], rows: int) -> list[int]:
    """How many of the first `rows` rows each input has. No count ever falls as `rows` grows."""
    counts, rest = [0] * len(weights), sum(map(Fraction, weights))
    for index in sorted(range(len(weights)), key=weights.__getitem__):
        counts[index] = int(rows * Fraction(weights[index]) / rest + Fraction(1, 2))
        rows, rest = rows - counts[index], rest - Fraction(weights[index])
    return counts


@lru_cache(maxsize=64)
def _block(counts: tuple[int, ...], lanes: int) -> Indices:
    """Each row goes to the input that its lane is owed most, of those that keep every input within a row of its due."""
    rates, size = np.array(counts), sum(counts)
    owed, owed_by_lane = np.zeros_like(rates), np.zeros((lanes, len(rates)), np.int64)  # in rows times `size`
    steps = np.arange(_HORIZON)
    coming, turns = steps[:, None] * rates, np.empty(size, np.int64)
    for row in range(size):
        owed_here = owed_by_lane[row % lanes]
        owed += rates
        owed_here += rates
        falling_due = np.maximum(0, (owed + coming) // size)
        no_slack = falling_due.sum(axis=1) > steps
        allowed = (owed > 0) & (falling_due[no_slack.argmax()] > 0) if no_slack.any() else owed > 0
        turns[row] = chosen = np.where(allowed, owed + owed_here, np.iinfo(np.int64).min).argmax()
        owed[chosen] -= size
        owed_here[chosen] -= size
    return turns
