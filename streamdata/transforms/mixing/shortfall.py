"""Foresees, from what a lane has drawn so far, whether the caps will fill its run."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.ragged import Indices
from streamdata.core.stage import State
from streamdata.transforms.mixing.pace import Pace

LEAST_SHORTFALL = 0.02
_FIRST_LOOK, _BETWEEN_LOOKS = 0.08, 0.04  # of the run
_SLICES = 64


class Drawn(State, frozen=True, array_like=True):
    """What each input has given, and the sizes in their files of all those items."""

    documents: tuple[int, ...]
    tokens: tuple[int, ...]
    size: int = 0
    squared_size: int = 0

    def with_more(self, chunk: Items, inputs: Indices) -> "Drawn":
        lengths, sizes = getattr(chunk, "lengths", np.ones(len(chunk))), chunk.tags["size"].tolist()
        documents, tokens = (
            tuple((known + np.bincount(inputs, amounts, len(known)).astype(np.int64)).tolist())
            for known, amounts in ((self.documents, None), (self.tokens, lengths))
        )
        return Drawn(documents, tokens, self.size + sum(sizes), self.squared_size + sum(n * n for n in sizes))

    @property
    def doubt(self) -> float:
        """How far the items so far may differ from the rest, in the unluckiest lane."""
        count = sum(self.documents) or 1
        spread = math.sqrt(max(0.0, self.squared_size * count / (self.size**2 or 1) - 1))
        return LEAST_SHORTFALL + max(1.5, 3.5 * spread) / math.sqrt(count)


def next_look(elapsed: int, end: int) -> float:
    looks = max(0, math.floor((elapsed / max(1, end) - _FIRST_LOOK) / _BETWEEN_LOOKS) + 1)
    return max(elapsed + 1, end * (_FIRST_LOOK + looks * _BETWEEN_LOOKS))


class Outlook(NamedTuple):
    """Amounts and times are by the mix's clock."""

    capacities: np.ndarray  # what each input has within its cap; infinite without one, or if that is not yet known
    joined_at: np.ndarray  # when each first has a weight
    changes_at: list[int]  # when any input gets or loses its weight
    shares_at: Callable[[float], np.ndarray]

    def fills(self, pace: Pace, scale: float) -> bool:
        """Whether the run would reach its end if the inputs had `scale` times as much."""
        capacities, used = self.capacities * scale, np.zeros(len(self.capacities))
        capped, missed = np.isfinite(capacities), np.array(list(map(pace.share_at, self.joined_at)))
        edges = {*np.linspace(0, pace.end, _SLICES + 1).tolist(), *(at for at in self.changes_at if at < pace.end)}
        for start, stop in pairwise(sorted(edges)):
            shares, rooms = self.shares_at((start + stop) / 2), capacities.copy()
            rooms[capped] *= np.clip((pace.share_at(stop) - missed) / np.maximum(1 - missed, 1e-9), 0, 1)[capped]
            given, _ = divided(stop - start, shares, np.maximum(0, rooms - used))
            used += given
            if (lacking := stop - start - given.sum()) > 1e-6 * (stop - start):  # so all go ahead of their caps
                left = np.where(shares > 0, capacities - used, 0)
                if left.sum() < lacking:
                    return False
                used += left * lacking / left.sum()
        return True

    def longest_run(self, too_long: float) -> float:
        fitting = 0.0
        while too_long - fitting > max(1, fitting / 1000):
            middle = (fitting + too_long) / 2
            fits = middle < 1 or self.fills(Pace.up_to(int(middle)), 1 / (1 + LEAST_SHORTFALL))
            fitting, too_long = (middle, too_long) if fits else (fitting, middle)
        return fitting


def divided(amount: float, shares: np.ndarray, rooms: np.ndarray, slack: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """By the shares, with what an input has no room for going to the others; and which inputs that holds back."""
    given, free = np.zeros(len(shares)), shares > 0
    while free.any():
        given[free] = (amount - given[~free].sum()) * shares[free] / shares[free].sum()
        if not (over := free & (given > rooms * (1 + slack))).any():
            break
        given[over], free = rooms[over], free & ~over
    return given, (shares > 0) & ~free
