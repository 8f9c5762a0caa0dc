"""The bad records and files that a rehearsal meets."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from streamdata.core.errors import DataError, StorageError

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
