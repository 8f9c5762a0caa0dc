"""Folds what a run has used into what the runs before it had, so that the next one starts from a flat account.

The estimates reach the row order of a continued run, so they must never change.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamdata.continuation.account import (
    WHOLE_SHARE,
    WHOLE_UNIT,
    AccountLeftovers,
    FileAccount,
    UnitAccount,
    exceptions_of,
    left_weights,
)
from streamdata.continuation.claims import FAR, Claim, used_by_level
from streamdata.continuation.history import History
from streamdata.continuation.leftovers import Leftovers
from streamdata.continuation.marks import Children, sibling_counts
from streamdata.continuation.passages import Passages
from streamdata.continuation.passes import Factors, Passes, passes_of
from streamdata.core.keyed import POINTS, golden_points
from streamdata.core.ragged import Indices, packed_numbers
from streamdata.core.reach import WHOLE_FILE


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
        whole = (Children(records := unit_marks.records, np.zeros_like(records)) for unit_marks in marks)
        return Children.union(exceptions_of(self.earlier)[0], *whole, *(unit_marks.children for unit_marks in marks))

    def estimated_records(self) -> int:
        marks = [claim.marks for claim in self.claims if claim.marks]
        by_marks = self.portion * sum(mark.count for mark in marks) // max(1, sum(mark.portion for mark in marks))
        return max(by_marks or self.earlier.records, *(claim.before or 0 for claim in self.claims), 0)


class Settlement:
    """One history as the use of each of its files. `factors` are those of the `multiply`s above the source now."""

    def __init__(self, history: History, factors: Factors) -> None:
        self._history, self._account = history, history.account or None
        self._earlier = Settlement(history.earlier, factors) if history.earlier else None
        self.lineage = history.reaches[0].lineage
        if self._account:
            self._passages = Passages(history, AccountLeftovers(self._account, history.listing.sizes))
        else:
            self._passages = Passages(history, Leftovers(history.earlier, history.listing) if history.earlier else None)
        same_passes = [passes for passes, _ in history.reaches[0].repeats] == list(map(math.ceil, factors.values))
        self.passes: Passes = (
            self._account.passes if self._account else passes_of(factors if same_passes else Factors())
        )

    def laps(self, factors: Factors) -> float:
        """How often all of the source had come before the next run's first pass. Copies that are gone count as laps."""
        size = self._history.passes_in_lap
        earlier = self._account.laps if self._account else self._earlier.laps(factors) if self._earlier else 0
        return (earlier + self._passages.base / size) * max(1, size / factors.passes_in_lap)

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
        return np.zeros((count, self.passes.kind_count), np.int64), np.zeros(count, dtype=bool)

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
            unit_claims = claims.get(unit, ())
            portion = weight * WHOLE_FILE // total if any(claim.marks for claim in unit_claims) else 0
            folds.append(UnitFold(account, unit_claims, self.passes, passages.lowest, passages.base, portion))
        return folds


@lru_cache(maxsize=1024)
def flattened(folds: tuple[UnitFold, ...], passes: Passes, same_children: tuple[bool, ...]) -> UnitAccount:
    """The greatest use in any of the folds. `same_children` says for each whether its parents are still split alike."""
    first = folds[0]
    untouched = (len(folds), first.claims, first.lowest, first.base, first.passes) == (1, (), 0, 0, passes)
    if untouched and all(same_children):
        return first.earlier if first.earlier.left else _estimated(first.earlier, passes)
    listed = [fold.exceptions() for fold in folds]

    def times(records: Indices, children: Indices | None) -> Indices:
        by_fold = [
            passes.recounted(fold.times(records, children) if same else _least(fold, named, records), fold.passes)
            for fold, named, same in zip(folds, listed, same_children, strict=True)
        ]
        return np.asarray(np.max(by_fold, axis=0))

    account = _grid_of(folds, passes)
    parents = (Children(named.records, np.zeros_like(named.records)) for named in listed)
    named = Children.union(*parents, *compress(listed, same_children))
    counted = times(*named)
    usual = np.where((named.numbers == 0)[:, None], account.times(named.records), times(named.records, None))
    differs = (counted != usual).any(axis=1)
    exceptions, exception_times = named.pick(differs).packed(), packed_numbers(counted[differs])
    return _estimated(replace(account, exceptions=exceptions, exception_times=exception_times), passes)


def _least(fold: UnitFold, named: Children, records: Indices) -> Indices:
    """A parent whose children are others now is as used as the least used of the old ones."""
    parents, places = np.unique(records, return_inverse=True)
    children = named.pick(np.isin(named.records, parents) & (named.numbers != 0))
    least, owners = fold.times(parents), np.searchsorted(parents, children.records)
    # Where all its children are named, no other one can be less used.
    least[owners[np.bincount(owners)[owners] == sibling_counts(children.numbers)]] = FAR
    np.minimum.at(least, owners, fold.times(*children))
    return np.asarray(least[places])


def _grid_of(folds: tuple[UnitFold, ...], passes: Passes) -> UnitAccount:
    """Cut wherever a claim or an earlier grid is, and joined again where that makes no difference."""
    claims, grids = [claim for fold in folds for claim in fold.claims], [fold.earlier for fold in folds]
    stretches = np.unique([*(claim.before or 0 for claim in claims), *(at for grid in grids for at in grid.stretches)])
    bounds = (bound % POINTS for claim in claims for bound in (claim.low, claim.high))
    bands = np.unique([*bounds, *(at for grid in grids for at in grid.bands)])
    records, points = stretches.repeat(len(bands)), np.tile(bands, len(stretches))
    by_fold = [passes.recounted(fold.times(records, None, points), fold.passes) for fold in folds]
    grid = np.max(by_fold, axis=0).reshape(len(stretches), len(bands), -1)
    rows, columns = (np.append(True, np.diff(grid, axis=axis).any(axis=(1 - axis, 2))) for axis in (0, 1))
    return UnitAccount(
        tuple(grid[rows][:, columns].ravel().tolist()),
        tuple(stretches[rows].tolist()),
        tuple(bands[columns].tolist()),
        records=max(fold.estimated_records() for fold in folds),
    )


def _estimated(unit: UnitAccount, passes: Passes) -> UnitAccount:
    """With how much of it is left for each pass."""
    samples = np.arange(WHOLE_UNIT) * unit.records // WHOLE_UNIT if unit.records else FAR + np.arange(WHOLE_UNIT)
    counted = np.vstack([np.reshape(unit.grid, (-1, passes.kind_count)), exceptions_of(unit)[2]])
    sampled, least, left = unit.times(samples), counted.min(axis=0), []
    for level in range(passes.first_offering(counted.max(axis=0))):
        kind, rank = passes.place_of(level)
        left.append(max(int(least[kind] <= rank), int(np.count_nonzero(sampled[:, kind] <= rank))))
    plain = len(unit.grid) == passes.kind_count and not unit.exceptions
    return replace(unit, left=tuple(left), records=0 if plain else unit.records)


def file_account(units: Sequence[UnitAccount], weights: list[int]) -> FileAccount:
    forms = {form: number for number, form in enumerate(dict.fromkeys(units))}
    whole = max(1, sum(weights)) * WHOLE_UNIT
    levels = range(max((len(form.left) for form in forms), default=0))
    left = [-(-sum(left_weights(list(units), weights, level)) * WHOLE_SHARE // whole) for level in levels]
    return FileAccount(list(forms), packed_numbers([forms[unit] for unit in units]), left)
