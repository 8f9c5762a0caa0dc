"""Lets the lanes of a process that need the same items, each for its own part of them, make the items once.

An item is kept until every lane has had it, within one budget for the process. A lane waits only for an item that is
being made, never for another lane to catch up, and one that falls out of the budget goes on alone.
"""

import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from streamdata.support.processes import PerProcess
from streamdata.support.threads import pause

T = TypeVar("T")

BUDGET_BYTES = 128 << 20
_OVERHEAD_BYTES = 4096  # so that empty items count too
_END: Any = object()


class _Maker:
    def __init__(self, items: Iterator[Any]) -> None:
        self.items, self.busy = items, threading.Lock()
        self.index: int | None = 0  # of its next item; None after a failure


class _Kept(NamedTuple):
    item: Any
    size: int
    maker: _Maker


class _Tee:
    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.parts: list[tuple[float, float]] = []
        self.wanted: dict[tuple[float, float], int] = {}  # the next item of each lane that is reading
        self.kept: dict[int, _Kept] = {}
        self.starter: _Maker | None = None
        self.awaits_lanes = True  # and so keeps its items from the first on


class _Tees:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may close a reader at any point
        self.by_key: dict[Hashable, _Tee] = {}
        self.sizes: dict[_Tee, int] = {}  # of what each keeps

    def join(self, key: Hashable, part: tuple[float, float], make: Callable[[], Iterator[Any]]) -> tuple[_Tee, _Maker]:
        with self.lock:
            earlier = tee = self.by_key.get(key)
            # Later stages may change a record in place, so no two readers may have the same one.
            if tee is None or any(part[0] < stop and start < part[1] for start, stop in tee.parts):
                tee = self.by_key[key] = _Tee(key)
                if earlier is not None:
                    earlier.awaits_lanes = False
                    self.tidy(earlier)
            tee.parts.append(part)
            tee.wanted[part] = 0
            tee.awaits_lanes &= sum(stop - start for start, stop in tee.parts) < 1
            if tee.starter is None or (tee.starter.index != 0 and 0 not in tee.kept):
                tee.starter = _Maker(make())
            return tee, tee.starter

    def keep(self, tee: _Tee, index: int, kept: _Kept) -> None:
        with self.lock:
            self._forget(tee, index)
            while (sizes := self.sizes.copy()) and sum(sizes.values()) + kept.size > BUDGET_BYTES:
                # Going on alone means starting again, so what is kept for lanes that may never come goes first.
                largest = max(sizes, key=lambda other: (other.awaits_lanes, sizes[other]))
                largest.awaits_lanes = False
                self.tidy(largest)
                if self.sizes.get(largest) == sizes[largest]:
                    self._forget(largest, min(largest.kept))
            tee.kept[index], self.sizes[tee] = kept, self.sizes.get(tee, 0) + kept.size

    def tidy(self, tee: _Tee) -> None:
        if tee.awaits_lanes and tee.kept:
            return
        slowest = min(tee.wanted.copy().values(), default=None)
        for index in [index for index in tee.kept.copy() if slowest is None or index < slowest]:
            self._forget(tee, index)
        if slowest is None and self.by_key.get(tee.key) is tee:
            del self.by_key[tee.key]

    def _forget(self, tee: _Tee, index: int) -> None:
        if (kept := tee.kept.pop(index, None)) is not None:
            self.sizes[tee] -= kept.size
            if not tee.kept:
                del self.sizes[tee]


_tees = PerProcess(_Tees)


def shared(
    key: Hashable, part: tuple[float, float], make: Callable[[], Iterator[T]], size_of: Callable[[T], int]
) -> Generator[T, None, None]:
    """The items of `make()`, which must be the same for every reader with this key, whichever thread asks.

    `part` is the stretch of 0 to 1 that stands for what this reader uses of each item. It must leave the rest as it is.
    """
    tees, index, kept = _tees.get(), 0, None
    tee, maker = tees.join(key, part, make)
    try:
        while (kept := tee.kept.get(index) or _made(tees, tee, maker, index, size_of)) is not None:
            if kept.item is _END:
                return
            maker, index = kept.maker, index + 1
            with tees.lock:
                tee.wanted[part] = index
                tees.tidy(tee)
            yield kept.item
    finally:
        with tees.lock:
            del tee.wanted[part]
            if not tee.wanted and (kept is None or kept.item is not _END):
                tee.awaits_lanes = False  # or a half-read file would stay open
            tees.tidy(tee)
    del tee, maker
    yield from islice(make(), index, None)


def _made(tees: _Tees, tee: _Tee, maker: _Maker, index: int, size_of: Callable[[Any], int]) -> _Kept | None:
    """None if the maker has passed this item, and it is no longer kept."""
    while not maker.busy.acquire(timeout=0.1):
        pause(0)
    try:
        if (kept := tee.kept.get(index)) is not None or maker.index != index:
            return kept
        item = next(maker.items, _END)
        tees.keep(tee, index, kept := _Kept(item, _OVERHEAD_BYTES + (0 if item is _END else size_of(item)), maker))
        maker.index = index + 1
        return kept
    except BaseException:
        maker.index = None  # the others meet the failure for themselves, if it is theirs too
        raise
    finally:
        maker.busy.release()
