"""What the states of a run say about one source, in terms that outlive its pipeline."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from streamdata.continuation.account import Account
from streamdata.continuation.marks import Marked
from streamdata.core.reach import MOST_LEVELS, Reach


class Listing(Struct, frozen=True):
    names: list[str]
    sizes: list[int]
    reading: dict[str, Any]  # all else that decides which record has which number
    known: list[int] = []


class Withholding(NamedTuple):
    """What the `holdout` above a source keeps back."""

    fraction: float = 0.0
    column: str | None = None
    changes: int | None = None  # a digest of the stages that change a record before it is hashed, if that is known
    code: tuple[str, int] | None = None  # the same with their code, which only one Python version can compare


class Use(Struct, frozen=True):
    reach: Reach
    marked: Marked


class Stint(Struct, frozen=True):
    """What some consecutive rows of a lane have used: `until`, less `since` if they are not its first."""

    lane: int
    until: Use
    since: Use | None = None


class History(Struct, frozen=True):
    listing: Listing
    listed: int  # the files after these are known only to the `earlier` history
    lanes: int
    first_pass: int
    laps: int  # finished by every lane, where the stints do not say
    stints: list[Stint]
    earlier: "History | None" = None  # what that run continued, in edition 1
    account: Account | UnsetType = UNSET  # the same in later editions
    home: int | UnsetType = UNSET  # a digest of the folder that the files were in
    filters: tuple[int, ...] | UnsetType = UNSET  # a digest of each
    withheld: Withholding | UnsetType = UNSET  # the least that any run has kept back that trained on these files

    @property
    def has_begun(self) -> bool:
        """Whether its own run has used any record."""
        return bool(self.laps) or any(
            stint.until.marked or stint.until.reach.level or stint.until.reach.readers is not None
            for stint in self.stints
        )

    @property
    def reaches(self) -> list[Reach]:
        return [stint.until.reach for stint in self.stints]

    @property
    def passes_in_lap(self) -> int:
        return math.prod(passes for passes, _ in self.reaches[0].repeats)

    def share(self, lane: int, level: int) -> int:
        """Which share the lane read on that pass."""
        digits = []
        for passes, stride in self.reaches[0].repeats:
            level, digit = divmod(level, passes)
            digits.append((stride, digit))
        number = self.first_pass + level
        for stride, digit in reversed(digits):
            number = number * stride + digit
        return (lane + number) % self.lanes

    def levels(self, earlier_depth: int) -> tuple[int, int, int]:
        """The level that the next run counts as 0, the first that is not finished in every lane, and the highest."""
        reaches, size = self.reaches, self.passes_in_lap
        floors = [size * (self.laps if reach.laps is None else reach.laps) for reach in reaches]
        top = max(max([stint.until.reach.level, *(key[1] for key in stint.until.marked)]) for stint in self.stints)
        if kept := reaches[0].kept_levels:
            lowest = max(min(floors), max(reach.level for reach in reaches) - kept)
            return max(min(floors), min(max(floors), lowest) // size * size), lowest, top
        # Lanes that are ahead have read other lanes' shares, and may have covered all of them.
        least = max(min(floors), max(floors) - MOST_LEVELS)
        covered = np.zeros(self.lanes, dtype=np.int64)
        for stint, floor in zip(self.stints, floors, strict=True):
            np.add.at(covered, [self.share(stint.lane, level) for level in range(least, floor)], 1)
        whole = 0 if least < earlier_depth or len(self.stints) != self.lanes else int(covered.min())
        begun = [(stint.since or stint.until).reach.level for stint in self.stints]
        return (least + whole) // size * size, max(min(begun), top - MOST_LEVELS), top

    @property
    def depth(self) -> int:
        """From this pass of the next run on, every record comes."""
        base, _, top = self.levels(earlier_depth := self.earlier.depth if self.earlier else 0)
        return max(top + 1, earlier_depth) - base

    def after(self, earlier: "History | None") -> "History":
        """With what the run itself continued, as long as that matters."""
        if earlier is None or self.levels(0)[1] >= earlier.depth:
            return self
        known, present = earlier.listing, self.listing
        if known.reading != present.reading:
            return self
        matched = set(present.known)
        gone = [file for file in range(len(known.names)) if file not in matched]
        names, sizes = [known.names[file] for file in gone], [known.sizes[file] for file in gone]
        return replace(
            self,
            earlier=earlier,
            listing=Listing(present.names + names, present.sizes + sizes, present.reading, present.known + gone),
        )
