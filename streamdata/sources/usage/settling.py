"""Folds what a run has used into what the runs before it had, so that the next one starts from a flat account.

The estimates reach the row order of a continued run, so they must never change.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamdata.core.keyed import POINTS, golden_points
from streamdata.core.ragged import Indices, packed_numbers
from streamdata.core.usage import WHOLE_FILE, Children
from streamdata.sources.usage.account import (
    WHOLE_SHARE,
    WHOLE_UNIT,
    AccountLeftovers,
    FileAccount,
    UnitAccount,
    exceptions_of,
    left_weights,
)
from streamdata.sources.usage.history import History
from streamdata.sources.usage.leftovers import Leftovers
from streamdata.sources.usage.passages import Passages
from streamdata.sources.usage.passes import Passes, passes_of
from streamdata.sources.usage.units import FAR, Claim, used_by_level

_NO_CHILDREN = Children(np.zeros(0, np.int64), np.zeros(0, np.int64))


class UnitFold(NamedTuple):
    """One run's claims on a unit, on top of the account that the run began with."""

    earlier: UnitAccount
    claims: tuple[Claim, ...]
    passes: Passes
    lowest: int  # every record has had so many passes
    base: int  # the pass that the next run counts as its first
    portion: int  # how much of its file the unit is, if marks tell the size of its records

    def times(self, records: Indices, children: Indices | None = None, points: Indices | None = None) -> Indices:
        """With `points`, as the grid has it, without regard to marks and exceptions."""
        if points is None:
            times, claims, points = self.earlier.times(records, children), self.claims, golden_points(records)
        else:
            times, claims = self.earlier.on_grid(records, points), tuple(c for c in self.claims if c.marks is None)
        times = np.maximum(times, self.passes.before(self.lowest))
        for level, used in used_by_level(claims, records, points, children):
            kind, rank = self.passes.place_of(level)
            times[:, kind] += used & (times[:, kind] <= rank)
        return np.asarray(np.maximum(0, times - self.passes.before(self.base)))

    def exceptions(self) -> Children:
        """All records and children that may differ from the grid."""
        marks = [claim.marks for claim in self.claims if claim.marks]
        whole = (Children(records := each.records, np.zeros_like(records)) for each in marks)
        return Children.union(exceptions_of(self.earlier)[0], *whole, *(each.children for each in marks))

    def estimated_records(self) -> int:
        marks = [claim.marks for claim in self.claims if claim.marks]
        by_marks = self.portion * sum(each.count for each in marks) // max(1, sum(each.portion for each in marks))
        return max(by_marks or self.earlier.records, *(claim.before or 0 for claim in self.claims), 0)


class Settlement:
    """One history as the use of each of its files. `factors` are those of the `multiply`s above the source now."""

    def __init__(self, history: History, factors: tuple[float, ...]) -> None:
        self._history, self._account = history, history.account or None
        self._earlier = history.earlier and Settlement(history.earlier, factors)
        self.lineage = history.reaches[0].lineage
        if self._account:
            self._passages = Passages(history, AccountLeftovers(self._account, history.listing.sizes))
        else:
            self._passages = Passages(history, history.earlier and Leftovers(history.earlier, history.listing))
        same_passes = [passes for passes, _ in history.reaches[0].repeats] == list(map(math.ceil, factors))
        self.passes: Passes = self._account.passes if self._account else passes_of(factors if same_passes else ())

    @cached_property
    def whole_files(self) -> tuple[Indices, np.ndarray]:
        """The times that each file was used, and whether its records may differ in that, so that it must be opened."""
        times, uneven = self._before
        times, uneven = np.maximum(times, self.passes.before(self._passages.lowest)), uneven.copy()
        uneven[list(self._passages.marks)] = True
        passed: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))  # by level and stint
        for claim, pieces, _, stand in self._passages.lists:  # those that count come before those that do not
            done = stand.piece if stand else len(pieces)
            whole = (pieces.weights == pieces.wholes) & (pieces.stripes == 1) & (np.arange(len(pieces)) < done)
            begun = done + bool(stand and (stand.turn or stand.record))
            uneven[pieces.files[:begun][~whole[:begun]]] = True
            files = passed[claim.level][claim.stint]
            (files.update if claim.counts else files.difference_update)(pieces.files[whole].tolist())
        for level, by_stint in sorted(passed.items()):
            (kind, rank), used = self.passes.place_of(level), list(set().union(*by_stint.values()))
            times[used, kind] += times[used, kind] <= rank
        return np.maximum(0, times - self.passes.before(self._passages.base)), uneven

    @cached_property
    def _before(self) -> tuple[Indices, np.ndarray]:
        """`whole_files` as the run found them."""
        count = len(self._history.listing.sizes)
        if self._account:
            return self._account.whole_files(), np.isin(np.arange(count), list(self._account.files))
        if self._earlier:
            known, (times, uneven) = np.array(self._history.listing.known), self._earlier.whole_files
            return self.passes.recounted(times, self._earlier.passes)[known] * (known >= 0)[:, None], uneven[known] & (
                known >= 0
            )
        return np.zeros((count, self.passes.count), np.int64), np.zeros(count, dtype=bool)

    def folds(self, file: int, weights: list[int]) -> list[UnitFold]:
        """For each unit."""
        passages, (times, uneven), total = self._passages, self._before, sum(weights)
        if not uneven[file]:
            earlier = [UnitAccount(tuple(times[file].tolist()))] * len(weights)
        elif self._account:
            earlier = self._account.files[file].units()
        else:
            assert self._earlier is not None
            before = self._earlier.folds(self._history.listing.known[file], weights)
            earlier = [flattened((fold,), self.passes, (self._earlier.lineage == self.lineage,)) for fold in before]
        claims, folds = passages.claims_on(file, weights), []
        for unit, (weight, account) in enumerate(zip(weights, earlier, strict=True)):
            own = claims.get(unit, ())
            portion = weight * WHOLE_FILE // total if any(claim.marks for claim in own) else 0
            folds.append(UnitFold(account, own, self.passes, passages.lowest, passages.base, portion))
        return folds


@lru_cache(maxsize=1024)
def flattened(folds: tuple[UnitFold, ...], passes: Passes, same_children: tuple[bool, ...]) -> UnitAccount:
    """The greatest use in any of the folds. A parent whose children are others now is as used as the least of them."""
    first = folds[0]
    if (len(folds), first.claims, first.lowest, first.base, first.passes) == (1, (), 0, 0, passes) and all(
        same_children
    ):
        return first.earlier if first.earlier.left or not any(first.earlier.grid) else _estimated(first.earlier, passes)
    listed = [fold.exceptions() for fold in folds]

    def times(records: Indices, children: Indices | None = None, points: Indices | None = None) -> Indices:
        by_fold = []
        for fold, own, same in zip(folds, listed, same_children, strict=True):
            counted = fold.times(records, children if same else None, points)
            if not same and points is None:
                inside = own.pick(np.isin(own.records, records))
                least = counted[order := np.unique(records, return_index=True)[1]]
                np.minimum.at(least, np.searchsorted(records[order], inside.records), fold.times(*inside))
                counted = least[np.searchsorted(records[order], records)]
            by_fold.append(passes.recounted(counted, fold.passes))
        return np.asarray(np.max(by_fold, axis=0))

    claims = [claim for fold in folds for claim in fold.claims]
    stretches = np.unique([*(c.before or 0 for c in claims), *(at for fold in folds for at in fold.earlier.stretches)])
    bounds = (bound % POINTS for claim in claims for bound in (claim.low, claim.high))
    bands = np.unique([*bounds, *(at for fold in folds for at in fold.earlier.bands)])
    grid = times(stretches.repeat(len(bands)), None, np.tile(bands, len(stretches))).reshape(
        len(stretches), len(bands), -1
    )
    rows, columns = (np.append(True, np.diff(grid, axis=axis).any(axis=(1 - axis, 2))) for axis in (0, 1))
    account = UnitAccount(
        *(tuple(array.ravel().tolist()) for array in (grid[rows][:, columns], stretches[rows], bands[columns])),
        records=max(fold.estimated_records() for fold in folds),
    )
    parents = (Children(own.records, np.zeros_like(own.records)) for own in listed)
    named = Children.union(
        _NO_CHILDREN, *parents, *(own for own, same in zip(listed, same_children, strict=True) if same)
    )
    counted = times(*named)
    usual = np.where((named.numbers == 0)[:, None], account.times(named.records), times(named.records))
    differs = (counted != usual).any(axis=1)
    account = replace(
        account, exceptions=named.pick(differs).packed(), exception_times=packed_numbers(counted[differs])
    )
    return _estimated(account, passes)


def _estimated(unit: UnitAccount, passes: Passes) -> UnitAccount:
    """With how much of it is left for each pass."""
    samples = np.arange(WHOLE_UNIT) * unit.records // WHOLE_UNIT if unit.records else FAR + np.arange(WHOLE_UNIT)
    counted = np.vstack([np.reshape(unit.grid, (-1, passes.count)), exceptions_of(unit)[2]])
    sampled, least, left = unit.times(samples), counted.min(axis=0), []
    for level in range(passes.first_offering(counted.max(axis=0))):
        kind, rank = passes.place_of(level)
        left.append(max(int(least[kind] <= rank), int(np.count_nonzero(sampled[:, kind] <= rank))))
    plain = len(unit.grid) == passes.count and not unit.exceptions
    return replace(unit, left=tuple(left), records=0 if plain else unit.records)


def file_account(units: Sequence[UnitAccount], weights: list[int]) -> FileAccount:
    forms = {form: number for number, form in enumerate(dict.fromkeys(units))}
    whole = max(1, sum(weights)) * WHOLE_UNIT
    levels = range(max((len(form.left) for form in forms), default=0))
    left = [-(-sum(left_weights(list(units), weights, level)) * WHOLE_SHARE // whole) for level in levels]
    return FileAccount(list(forms), packed_numbers([forms[unit] for unit in units]), left)
