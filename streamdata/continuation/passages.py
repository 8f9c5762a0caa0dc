"""Works out from a history which parts of which files its lanes had passed, by cutting the shares as they did."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamdata.continuation.claims import Claim
from streamdata.continuation.history import History, Use
from streamdata.continuation.marks import Marks
from streamdata.core.reach import Stand
from streamdata.sources.leftovers import Offer
from streamdata.sources.shares import Pieces, Shares, reading_lists


class Passage(NamedTuple):
    """A reader's list, and where the reader stood in it; None if it had finished."""

    claim: Claim
    pieces: Pieces
    key: int | None = None
    stand: Stand | None = None


class Passages:
    """Files and levels are numbered as in the history's own run, which was made `offer`."""

    def __init__(self, history: History, offer: Offer | None) -> None:
        self._history, self._offer = history, offer
        self.base, self.lowest, self.top = history.levels(offer.depth if offer else 0)

    def claims_on(self, file: int, weights: list[int]) -> dict[int, tuple[Claim, ...]]:
        """By unit: in the order of levels and stints, and within a stint those that count first."""
        by_unit: dict[int, list[Claim]] = defaultdict(list)
        for unit, claim in self._claims(file, weights):
            by_unit[unit].append(claim)
        return {
            unit: tuple(sorted(claims, key=lambda claim: (claim.level, claim.stint, not claim.counts)))
            for unit, claims in by_unit.items()
        }

    def _claims(self, file: int, weights: list[int]) -> Iterator[tuple[int, Claim]]:
        offered: dict[int, list[int]] = {}  # the weights as the run had them, by level
        for claim, pieces, key, stand in self.lists:
            for piece in np.flatnonzero(pieces.files[: stand and stand.piece + 1] == file).tolist():
                if claim.level not in offered:
                    offered[claim.level] = self._offer.weights(file, weights, claim.level) if self._offer else weights
                shares = pieces.units(piece, offered[claim.level], key)
                turn, record = (stand.turn, stand.record) if stand and stand.piece == piece else (len(shares), 0)
                for place, share in enumerate(shares[: turn + bool(record)]):
                    before = record if place == turn else None
                    yield share.unit, claim._replace(low=share.low, high=share.high, before=before)
        yield from ((marks.unit, claim._replace(marks=marks)) for claim, marks in self.marks.get(file, ()))

    def _sides(self) -> Iterator[tuple[int, int, bool, Use]]:
        for number, stint in enumerate(self._history.stints):
            yield stint.lane, number, True, stint.until
            if stint.since:
                yield stint.lane, number, False, stint.since

    @cached_property
    def marks(self) -> dict[int, list[tuple[Claim, Marks]]]:
        """By file."""
        by_file = defaultdict(list)
        for _, number, counts, use in self._sides():
            for (_, level, _), marks in use.marked.items():
                if level >= self.lowest:
                    by_file[marks.file].append((Claim(level, number, counts), marks))
        return by_file

    @cached_property
    def lists(self) -> list[Passage]:
        history, lists, cuts = self._history, [], dict[int, Shares]()
        sizes = np.array(history.listing.sizes, dtype=np.int64)
        for lane, number, counts, use in self._sides():
            reach = use.reach
            for level in () if reach.kept_levels else range(self.lowest, reach.level + (reach.readers is not None)):
                if level not in cuts:
                    left = self._offer.sizes(level) if self._offer else sizes
                    cuts[level] = Shares(left[: history.listed], history.lanes, reach.deal)
                claim, pieces = Claim(level, number, counts), cuts[level].of(history.share(lane, level))
                if level < reach.level:
                    lists.append(Passage(claim, pieces))
                    continue
                for reader, part in enumerate(reading_lists(pieces, reach.open_units, reach.key)):
                    lists.append(Passage(claim, part, reach.key, (reach.readers or {}).get(reader)))
        return lists
