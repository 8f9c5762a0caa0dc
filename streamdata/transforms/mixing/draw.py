"""The candidates of `sample`: a uniform draw from a small source, and the starts of many units of a large one."""

import pickle
import threading
from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.core.chunks import Items, Tags, pool
from streamdata.core.counts import Count, Counts, kept, summed
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.keyed import draw, make_key
from streamdata.core.lane import Lane
from streamdata.core.stage import Anchor, Output, PerItem, Stage, State, Transform
from streamdata.support.processes import PerProcess
from streamdata.support.threads import pause
from streamdata.transforms.mixing.shuffle import Shuffle, ShuffleOptions

# All of these reach the order.
MOST_UNIFORM_BYTES = 256 << 20
_OPEN_UNITS = 320  # of a larger source; rounding leaves at least 256
_MOST_HELD_BYTES = 64 << 20
_ITEM_OVERHEAD_BYTES = 150
_HELD_CHUNK_ITEMS = 1024

_MOST_PARTS = 64


class Survey(NamedTuple):
    """What one process has found out about a sample."""

    drawn: Stage[Items]  # gives it from the files
    held: list[bytes] | None  # its pickled chunks, if it is small enough to keep; each use gets a copy of its own
    counts: Counts


class Surveys:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_key: dict[Hashable, Survey] = {}


class DrawState(State, frozen=True):
    chunk: int = 0


@dataclass(frozen=True, eq=False)
class Draw(Transform[Items, Items, DrawState]):
    name = "draw"
    state_type = DrawState

    n: int
    surveys: PerProcess[Surveys]

    def run(self, scope: Scope, state: DrawState | None) -> Output[DrawState, Items]:
        yield Anchor(state or DrawState())
        drawn, held, counts = self._survey(scope.lane)
        if held is None:
            with scope.open("input", drawn, self._lane_below(scope.lane)) as source:
                while (chunk := source.next()) is not None:
                    yield chunk
                    yield Anchor(DrawState())
            return
        scope.counts = dict(counts)
        for number in range(state.chunk if state else 0, len(held)):
            yield Anchor(DrawState(number))
            yield pickle.loads(held[number])

    @property
    def _is_uniform(self) -> bool:
        return self.input.source_bytes <= MOST_UNIFORM_BYTES

    def _lane_below(self, lane: Lane) -> Lane:
        return lane if self._is_uniform else replace(lane, open_units=_OPEN_UNITS)

    def _survey(self, lane: Lane) -> Survey:
        surveys, key = self.surveys.get(), (lane.seed, lane.columns, lane.faults is None)
        while not surveys.lock.acquire(timeout=0.1):
            pause(0)
        try:
            if key not in surveys.by_key:
                surveys.by_key[key] = self._surveyed(self._lane_below(lane))
            return surveys.by_key[key]
        finally:
            surveys.lock.release()

    def _surveyed(self, lane: Lane) -> Survey:
        lowest = LowestLots(self.input)
        drawn: Stage[Items] = self.input
        if self._is_uniform:
            limit, found, counts = lowest.search(self.n, lane)
            drawn = replace(lowest, limit=limit)
            if found is not None and sum(map(_held_bytes, found)) <= _MOST_HELD_BYTES:
                return Survey(drawn, list(_pickled(found, lowest, lane)), counts)
        parts: list[Items] = []
        with closing(Cursor(drawn, lane)) as cursor:
            left, room = self.n, _MOST_HELD_BYTES
            while left and (chunk := cursor.next(left)) is not None:
                parts.append(chunk)
                left, room = left - len(chunk), room - _held_bytes(chunk)
                if room < 0:
                    return Survey(Shuffle(drawn, ShuffleOptions()) if self._is_uniform else drawn, None, {})
            return Survey(drawn, list(_pickled(parts, lowest, lane)), counts if self._is_uniform else cursor.totals())


def _held_bytes(chunk: Items) -> int:
    return chunk.nbytes + _ITEM_OVERHEAD_BYTES * len(chunk)


def _pickled(parts: list[Items], lowest: "LowestLots", lane: Lane) -> Iterator[bytes]:
    """In the order of their lots, and evenly paced."""
    if parts:
        lots = np.concatenate([lowest.lots(part.tags, lane) for part in parts])
        items, order = pool(parts), np.argsort(lots, kind="stable")
        for start in range(0, len(order), _HELD_CHUNK_ITEMS):
            chosen = order[start : start + _HELD_CHUNK_ITEMS]
            dues = np.arange(start, start + len(chosen)) / len(order)
            yield pickle.dumps(items.pick(chosen).retag(due=dues, span=1 / len(order)))


@dataclass(frozen=True, eq=False)
class LowestLots(PerItem[Items, Items]):
    """Keeps the items whose lot, which their identity and the seed decide, is at most `limit`."""

    name = "lots"

    limit: int = 0

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return later

    def lots(self, tags: Tags, lane: Lane) -> NDArray[np.uint64]:
        stages = list(self.walk())
        key = make_key(lane.seed, "sample", sum(stage.name == "sample" for stage in stages))
        # Counted from the first source below, so that other sources of the run move no draw.
        sources = tags["source"] - next(stage.number for stage in stages if hasattr(stage, "number"))
        return draw(draw(draw(draw(key, sources), tags["group"]), tags["copy"]), tags["index"])

    def search(self, n: int, lane: Lane) -> tuple[int, list[Items] | None, Counts]:
        """The limit that keeps `n` items; those items, unless too many bytes were in the running; and the counts."""
        lots, limit, sources = [np.zeros(0, np.uint64)], (1 << 64) - 1, [np.zeros(0, np.int32)]
        parts: list[Items] | None = []
        with closing(Cursor(self.input, lane)) as cursor:
            for chunk in chain(iter(cursor.next, None), [None]):
                if chunk is not None:
                    chosen = np.flatnonzero((drawn := self.lots(chunk.tags, lane)) <= limit)
                    lots, sources = [*lots, drawn[chosen]], [*sources, chunk.tags["source"][chosen]]
                    parts = None if parts is None else [*parts, chunk.pick(chosen)]
                if chunk is None or sum(map(len, lots)) > 2 * n or len(lots) > _MOST_PARTS:
                    order = np.argsort(joined := np.concatenate(lots), kind="stable")[:n]
                    lots, sources = [joined[order]], [np.concatenate(sources)[order]]
                    limit, parts = int(lots[0][-1]) if len(order) == n else limit, parts and [pool(parts).pick(order)]
                if parts and sum(map(_held_bytes, parts)) > 3 * _MOST_HELD_BYTES:
                    parts = None
            counts = cursor.totals()
        passed_over = {
            Count(source, "drop", "sample"): kept(source, counts) - np.count_nonzero(sources[0] == source)
            for source in {key.source for key in counts}
        }
        return limit, parts, summed(counts.items(), ((key, float(n)) for key, n in passed_over.items() if n > 0))

    def apply(self, chunk: Items, scope: Scope) -> Items:
        chosen = self.lots(chunk.tags, scope.lane) <= self.limit
        scope.drop(chunk.tags[~chosen], "sample")
        return chunk.pick(np.flatnonzero(chosen))
