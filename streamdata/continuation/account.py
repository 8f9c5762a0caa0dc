"""How often each record of a source has been used by all earlier runs, in a form that refers to none of them.

Which records are left is exact. How much that is, is estimated, and decides only how the lanes share it.
"""

from functools import cached_property, lru_cache, partial

import numpy as np
from msgspec import Struct

from streamdata.continuation.marks import Children
from streamdata.continuation.passes import Passes
from streamdata.core.keyed import golden_points
from streamdata.core.ragged import Indices, unpacked_numbers
from streamdata.sources.leftovers import IsLeft

WHOLE_UNIT = 256  # what the shares that are left are out of
WHOLE_SHARE = 1 << 20  # the same of a file


class UnitAccount(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A grid of stretches of records by bands of golden points, and the records and children that differ from it."""

    grid: tuple[int, ...]  # the times used, by stretch, band and kind of pass
    stretches: tuple[int, ...] = (0,)  # where each begins
    bands: tuple[int, ...] = (0,)
    left: tuple[int, ...] = ()  # about how much is left for each pass; 0 only if nothing is; all for later ones
    records: int = 0  # about how many the unit has, if that is known
    exceptions: tuple[bytes, ...] = ()  # as `Children`, in which 0 stands for the record itself
    exception_times: bytes = b""

    def on_grid(self, records: Indices, points: Indices) -> Indices:
        grid = np.array(self.grid).reshape(len(self.stretches), len(self.bands), -1)
        stretches, bands = (
            np.searchsorted(a, b, side="right") - 1 for a, b in [(self.stretches, records), (self.bands, points)]
        )
        return np.asarray(grid[stretches, bands])

    def times(self, records: Indices, children: Indices | None = None) -> Indices:
        """For each record, or each of these children of theirs, and for each kind of pass."""
        times = self.on_grid(records, golden_points(records))
        if self.exceptions:
            _, keys, known = exceptions_of(self)
            for numbers in [np.zeros_like(records)] if children is None else [np.zeros_like(records), children]:
                wanted = Children(records, numbers).keys
                places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
                times = np.where((keys[places] == wanted)[:, None], known[places], times)
        return times

    def is_left(self, kind: int, rank: int, records: Indices, children: Indices | None) -> np.ndarray:
        left = self.times(records, children)[:, kind] <= rank
        if children is None and self.exceptions:
            listed, _, times = exceptions_of(self)
            left |= np.isin(records, listed.records[(times[:, kind] <= rank) & (listed.numbers != 0)])
        return np.asarray(left)


@lru_cache(maxsize=512)
def exceptions_of(unit: UnitAccount) -> tuple[Children, np.ndarray, Indices]:
    """Each exception, its key and its times, in the order of the keys."""
    listed, kinds = Children.unpacked(unit.exceptions), len(unit.grid) // len(unit.stretches) // len(unit.bands)
    order = np.argsort(keys := listed.keys)
    return listed.pick(order), keys[order], unpacked_numbers(unit.exception_times).reshape(-1, kinds)[order]


class FileAccount(Struct, frozen=True, array_like=True):
    """Of a file whose records differ in their use."""

    forms: list[UnitAccount]  # most units of a large file are alike
    form_of_unit: bytes
    left: list[int]  # for each pass, as in a unit

    def units(self) -> list[UnitAccount]:
        return [self.forms[form] for form in unpacked_numbers(self.form_of_unit).tolist()]


class Account(Struct, frozen=True):
    """Files are numbered as in the source that it was made for. Passes are counted from that run's first."""

    passes: Passes
    lineage: int  # of the children that it names
    depth: int  # from this pass on, every record comes
    times: bytes  # by file and kind of pass, for the files that are not in `files`
    files: dict[int, FileAccount]
    signatures: dict[int, int]  # of some of the files, to know them by
    laps: float = 0.0  # how often all of the source had come before the pass that is counted as the first
    recounted: bool = False  # the use was counted in whole passes, and the passes now choose among the records

    def whole_files(self) -> Indices:
        return unpacked_numbers(self.times).reshape(-1, self.passes.kind_count)


class AccountLeftovers:
    """What an account leaves for each pass."""

    def __init__(self, account: Account, sizes: list[int]) -> None:
        self._account, self._sizes, self.depth = account, np.array(sizes, dtype=np.int64), account.depth
        self._units: dict[int, list[UnitAccount]] = {}

    @cached_property
    def _times(self) -> Indices:
        return self._account.whole_files()

    def sizes(self, level: int) -> Indices:
        """About how many bytes of each file are left; 0 only if it is certain that none are."""
        kind, rank = self._account.passes.place_of(level)
        sizes = np.where(self._times[:, kind] <= rank, self._sizes, 0)
        for number, file in self._account.files.items():
            left = file.left[level] if level < len(file.left) else WHOLE_SHARE
            sizes[number] = -(-int(self._sizes[number]) * left // WHOLE_SHARE)
        return sizes

    def weights(self, file: int, weights: list[int], level: int) -> list[int]:
        """The weights of what is left of the file's units."""
        if level >= self.depth or (units := self._units_of(file)) is None:
            return weights
        return left_weights(units, weights, level)

    def is_left(self, file: int, weights: list[int], unit: int, level: int) -> IsLeft | None:
        """None where every record is."""
        kind, rank = self._account.passes.place_of(level)
        units = self._units_of(file)
        form = units[unit] if units else UnitAccount(tuple(self._times[file].tolist()))
        return partial(form.is_left, kind, rank) if form.exceptions or max(form.grid) > rank else None

    def _units_of(self, file: int) -> list[UnitAccount] | None:
        if file not in self._units and file in self._account.files:
            self._units[file] = self._account.files[file].units()
        return self._units.get(file)


def left_weights(units: list[UnitAccount], weights: list[int], level: int) -> list[int]:
    lefts = (unit.left[level] if level < len(unit.left) else WHOLE_UNIT for unit in units)
    return [weight * left for weight, left in zip(weights, lefts, strict=True)]
