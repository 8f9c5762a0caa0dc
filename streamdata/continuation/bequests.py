"""Use follows the files: a source takes over the use of each of its files from the last sources that had it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamdata.continuation.account import Account, UnitAccount
from streamdata.continuation.history import History, Listing, Stint, Use
from streamdata.continuation.matching import same_files
from streamdata.continuation.passes import Factors, Passes, passes_of
from streamdata.continuation.settlement import Settlement, file_account, flattened
from streamdata.core.ragged import Indices, packed_numbers
from streamdata.core.reach import short_signature
from streamdata.sources.catalog import Catalog
from streamdata.sources.formats.base import DataFile, UnreadableError
from streamdata.support.errors import DataError
from streamdata.support.prefetch import flat_ahead

Generation = dict[str, History]  # the sources of one run, by name

_OPENED_AT_ONCE = 16


class Bequest(NamedTuple):
    """An earlier source that has the name of a present one, or some of its files."""

    generation: int
    name: str
    history: History
    known: Indices  # each present file's number in the history, or -1
    taken: np.ndarray  # the files whose use comes from here


class Heir(NamedTuple):
    name: str
    filters: tuple[int, ...]
    listing: Listing
    catalog: Catalog
    present_names: tuple[str, ...]  # of all sources of its run

    def distance(self, name: str, history: History, has_namesake: bool) -> int:
        """Sources that filter one set of files in several ways have each passed other parts of them."""
        if history.filters == self.filters:
            return int(name != self.name)
        return 2 if name == self.name or (has_namesake and name not in self.present_names) else 3


def bequests(generations: Sequence[Generation], heir: Heir) -> list[Bequest]:
    """The newest run that had a file counts, and in it the sources that are nearest to the heir."""
    bequeathed, open_files = [], np.ones(len(heir.listing.names), dtype=bool)
    for number, generation in enumerate(generations):
        distances = {
            name: heir.distance(name, history, heir.name in generation) for name, history in generation.items()
        }
        for _, names in groupby(sorted(generation, key=distances.__getitem__), distances.__getitem__):
            offered = open_files.copy()
            for name in names:
                numbers = same_files(heir.listing, heir.catalog, generation[name], namesake=name == heir.name)
                known = np.array(numbers, dtype=np.int64)
                open_files &= known < 0
                if name == heir.name or (known >= 0).any():
                    bequeathed.append(Bequest(number, name, generation[name], known, offered & (known >= 0)))
    return bequeathed


def account_of(given: Sequence[Bequest], catalog: Catalog, factors: Factors, lineage: int) -> Account:
    """Only the files that were used in part are opened."""
    passes, count = passes_of(factors), len(catalog.sizes)
    sources = [(bequest, Settlement(bequest.history, factors)) for bequest in given if bequest.taken.any()]
    times, uneven = np.zeros((count, passes.kind_count), np.int64), np.zeros(count, dtype=bool)
    for (_, _, _, known, taken), settlement in sources:
        old_times, old_uneven = (array[known[taken]] for array in settlement.whole_files)
        times[taken] = np.maximum(times[taken], passes.recounted(old_times, settlement.passes))
        uneven[taken] |= old_uneven
    # At least one used file is opened, for its signature.
    opened = np.flatnonzero(uneven if uneven.any() else times.any(axis=1))[: None if uneven.any() else 1]
    files, signatures = {}, {}
    for file, data_file in flat_ahead(lambda n: _opened(catalog, n), opened.tolist(), _OPENED_AT_ONCE * catalog.remote):
        signatures[file], weights = short_signature(data_file.signature), data_file.weights
        testators = [(int(bequest.known[file]), settlement) for bequest, settlement in sources if bequest.taken[file]]
        same_children = tuple(settlement.lineage == lineage for _, settlement in testators)
        by_unit = zip(*(settlement.folds(old, weights) for old, settlement in testators), strict=True)
        units = [flattened(folds, passes, same_children) for folds in by_unit]
        if (whole := _whole_file(units, weights)) is None:
            files[file] = file_account(units, weights)
        times[file] = whole or 0
    depth = max([passes.first_offering(times.max(axis=0)), *(len(file.left) for file in files.values())])
    kept = [file for file in signatures if file in files][:_OPENED_AT_ONCE] or list(signatures)[:1]
    laps = max(settlement.laps(factors) for _, settlement in sources)
    recounted = all(settlement.passes == Passes() != passes for _, settlement in sources)
    some_signatures = {file: signatures[file] for file in kept}
    return Account(passes, lineage, depth, packed_numbers(times), files, some_signatures, laps, recounted)


def _opened(catalog: Catalog, file: int) -> Iterator[tuple[int, DataFile]]:
    try:
        yield file, catalog.open(file)
    except UnreadableError as fault:
        raise DataError(f"{catalog.show(file)}: {fault}") from None


def _whole_file(units: list[UnitAccount], weights: list[int]) -> tuple[int, ...] | None:
    """The times that all its records were used, if they are alike in that."""
    forms = {unit for unit, weight in zip(units, weights, strict=True) if weight}
    if len(forms) > 1 or any(form.exceptions or len(form.stretches) * len(form.bands) > 1 for form in forms):
        return None
    return next((form.grid for form in forms), ())


def unclaimed(generations: Sequence[Generation], claimed: Sequence[Bequest]) -> list[Generation]:
    """What is known of the files that no present source has, in case a later run brings them back."""
    kept: list[Generation] = [{} for _ in generations]
    for number, generation in enumerate(generations):
        for name, history in generation.items():
            heirs = (bequest.known.tolist() for bequest in claimed if bequest[:2] == (number, name))
            if gone := set(range(len(history.listing.names))).difference(*heirs):
                kept[number][name] = _of_files(history, gone)
    return list(filter(None, kept))


def _of_files(history: History, files: set[int]) -> History:
    """Without the bulk of what it says of other files, for which a newer account will be asked."""

    def of_files(use: Use) -> Use:
        return Use(use.reach, {key: marks for key, marks in use.marked.items() if marks.file in files})

    stints = [
        Stint(stint.lane, of_files(stint.until), stint.since and of_files(stint.since)) for stint in history.stints
    ]
    if not (account := history.account):
        return replace(history, stints=stints)
    others = {n: replace(file, forms=[], form_of_unit=b"") for n, file in account.files.items() if n not in files}
    return replace(history, stints=stints, account=replace(account, files=account.files | others))
