"""What a running stage knows of its surroundings."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from streamdata.core.chunks import Record, Tags
from streamdata.core.keyed import POINTS, golden_points, make_key
from streamdata.core.reach import by_visit
from streamdata.support.errors import DataError, StorageError
from streamdata.support.log import Notices
from streamdata.support.threads import Flag

MOST_LISTED = 1000  # for each lane; all are counted

T = TypeVar("T")


class BadData(NamedTuple):
    source: int | None  # None for a fault that no `on_error` passes over
    message: str


class Faults:
    def __init__(self, known: Iterable[BadData], *, go_on: bool) -> None:
        self.found = dict.fromkeys(known)
        self.go_on = go_on  # whether to pass over what would stop a run

    def add(self, source: int | None, message: str) -> None:
        if source is None or len(self.found) < MOST_LISTED:
            self.found[BadData(source, message)] = None


def past_faults(items: Iterator[T], faults: Faults | None) -> Iterator[T]:
    """The items of one file or unit, up to a fault if the rehearsal is to go on after those."""
    try:
        yield from items
    except (DataError, StorageError) as error:
        if faults is None or not faults.go_on:
            raise
        faults.add(None, str(error))


@cache
def _phase_of(lane: int) -> float:
    return int(golden_points(lane)[0]) / POINTS


class Origin(Protocol):
    """A source, as later stages need it to report on a record."""

    @property
    def label(self) -> str: ...

    @property
    def max_skipped(self) -> int | None:
        """How many bad records a lane may skip; None if the first one stops the run."""

    @property
    def used_without_factors(self) -> bool:
        """Whether the run that this one continues gave all its records alike, which now come by their own factors."""

    def passes_made(self) -> list[float]:
        """How many passes over it have been made, earlier runs included, when this run begins each of its first ones.

        After the last of these, each pass is a whole one.
        """

    def locate(self, tag: np.void) -> str:
        """The file and line of the record with this tag."""

    def unused(self, tags: Tags, *, in_part: bool) -> np.ndarray:
        """Which records of one visit an earlier run has left for their pass; with `in_part`, left any child of."""

    def as_written(self, tag: np.void, value: Any) -> Any:
        """A value of the record with this tag, without the nulls that a table's schema filled in."""

    def as_in_file(self, tag: np.void, record: Record) -> Record:
        """The record with this tag, without the columns that the names of its folders have added."""


@dataclass(frozen=True, kw_only=True)
class Lane:
    """One of `count` independent copies of a pipeline, on one pass. A stage may vary it for its input."""

    seed: int
    origins: Sequence[Origin]
    index: int = 0
    count: int = 1
    pass_number: int = 0  # keys its randomness and chooses its share
    level: int = 0  # how many passes over its sources this run has made before
    levels_left_over: int = 0  # so many first passes give only what an earlier run has left, which may be nothing
    selecting: bool = False  # below `take` or `sample`, which choose among all records, used or not
    split_later: bool = False  # below a `flat_map`, so that what is delivered is not these records but their children
    names: tuple[str, ...] = ()  # of the interleave inputs that lead here
    breadth: int = 1  # how many inputs the mixes have that it runs in
    portion: float = 1.0  # this input's part of the units and records that shuffling may hold
    phase_shift: float = 0.0  # sets the inputs of a mix apart
    open_units: int = 0  # how many units a source reads side by side, in seeded order; 0 is file order
    columns: frozenset[str] | None = None  # all that later stages read; None if that is not known
    counted: bool = True  # False where another lane reads, and counts, the very same records
    may_skip: bool = True  # False for files that are read without an `on_error` to set
    notices: Notices = field(default_factory=Notices)
    skipped: dict[int, set[int]] = field(default_factory=dict)  # bad records, by source
    faults: Faults | None = None  # in a rehearsal
    discarded: list[Any] | None = None  # if a list, it gets the chunks that a resume passes over
    handed_over: list[Any] = field(default_factory=list)  # gets the place where the next epoch begins, if it has one
    signatures: Mapping[tuple[int, int], int] = field(default_factory=dict)  # that a state knows, by source and file
    stopped: Flag = field(default_factory=threading.Event)

    @property
    def share(self) -> int:
        """Which part of each source this pass reads. It rotates, so that no filter can starve a lane for good."""
        return (self.index + self.pass_number) % self.count

    @property
    def phase(self) -> float:
        """Where within its own span an item falls due. Lanes differ, so a small source does not come in bursts."""
        return (_phase_of(self.index) + self.phase_shift) % 1

    def unused(self, tags: Tags) -> np.ndarray:
        """Which of these items the run that this one continues has left for the pass that each is on."""
        left = np.ones(len(tags), dtype=bool)
        for (source, _, _), places in by_visit(tags):
            left[places] = self.origins[source].unused(tags[places], in_part=self.split_later)
        return left

    def key(self, *purpose: object) -> int:
        """A random key for this lane and pass."""
        return make_key(self.seed, self.names, *purpose, self.index, self.pass_number)
