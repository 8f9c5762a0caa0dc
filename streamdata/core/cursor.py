"""Runs a stage and knows its place. Starting and resuming are the same code.

What is saved is the stage's last anchor, and how many items it has put out since. To resume is to run from the anchor
and discard that many. An anchor comes with what the stage's inputs would save at that moment, so the rule recurs.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from streamdata.core.chunks import Chunk, Tags, join
from streamdata.core.counts import Count, Counts, FrozenCounts, What, summed
from streamdata.core.lane import MOST_LISTED, Lane
from streamdata.core.reach import Reach
from streamdata.core.stage import Anchor, Stage, State
from streamdata.support.errors import DataError, StateError
from streamdata.support.threads import Stopped, this_thread

# About how large a chunk is. None of these reaches the order.
CHUNK_ITEMS = 4096
CHUNK_BYTES = 1 << 20
_LEAST_CHUNK_BYTES = 1 << 17
_MOST_CHUNKS_AHEAD = 3  # each may be a whole pass over a tiny source

C = TypeVar("C", bound=Chunk)


def chunk_bytes(lane: Lane) -> int:
    """Each input of a mix holds a few chunks, so those of a wide one are smaller."""
    return max(CHUNK_BYTES // max(1, lane.breadth // 2), min(CHUNK_BYTES, _LEAST_CHUNK_BYTES))


class Saved(State, frozen=True):
    """A stage's place: its last anchor, with its inputs' places at that moment, and how many items it gave since."""

    state: object = msgspec.field(default=None, name="own")  # the anchor's; plain values until the stage is known
    inputs: dict[str, "Saved"] = {}  # noqa: RUF012 - msgspec copies it
    skip: int = 0
    counts: FrozenCounts = ()
    ended: bool = False

    def state_of(self, stage: Stage) -> Any:
        return self.state if isinstance(self.state, State | None) else msgspec.convert(self.state, stage.state_type)

    def later(self, items: int) -> "Saved":
        return msgspec.structs.replace(self, skip=self.skip + items) if items else self

    def reaches(self, stage: Stage, lane: Lane) -> Iterator[Reach]:
        """How far the stage had come in each of its sources."""
        return stage.reaches(START, replace(lane, level=lane.level + 1)) if self.ended else stage.reaches(self, lane)

    def input(self, name: str) -> "Saved":
        return self.inputs.get(name, START)

    def totals(self) -> Counts:
        return summed(self.counts, *(saved.totals().items() for saved in self.inputs.values()))


START = Saved()


class Scope:
    """One run of one stage: its lane, its inputs, and what it has counted."""

    def __init__(self, lane: Lane, saved: Saved) -> None:
        self.lane = lane
        self.counts = dict(saved.counts)
        self.unopened = dict(saved.inputs)
        self.read_ahead: Counts = {}  # what the counts of the moment have beyond those that are saved
        self._open: dict[str, Cursor[Any]] = {}

    @contextmanager
    def open(self, name: str, stage: Stage[C, Any], lane: Lane | None = None) -> Iterator["Cursor[C]"]:
        """The first time, an input goes on from what was saved under its name. After that it starts anew."""
        self._open[name] = cursor = Cursor(stage, lane or self.lane, self.unopened.pop(name, START))
        try:
            yield cursor
        finally:
            cursor.close()
            del self._open[name]
            self.counts = summed(self.counts.items(), cursor.totals().items())

    def saved(self, state: State | None) -> Saved:
        inputs = self.unopened | {name: cursor.saved() for name, cursor in self._open.items()}
        return Saved(state, inputs, 0, tuple(self.counts.items()))

    def totals(self) -> Counts:
        inputs: list[Saved | Cursor[Any]] = [*self.unopened.values(), *self._open.values()]
        return summed(self.counts.items(), self.read_ahead.items(), *(part.totals().items() for part in inputs))

    def count(self, source: int, what: What, amount: float = 1, reason: str = "") -> None:
        if self.lane.counted and amount:
            key = Count(source, what, reason)
            self.counts[key] = self.counts.get(key, 0) + amount

    def count_each(self, tags: Tags, what: What, reason: str = "") -> None:
        for source, amount in enumerate(np.bincount(tags["source"]).tolist()):
            self.count(source, what, amount, reason)

    def drop(self, tags: Tags, reason: str) -> None:
        self.count_each(tags, "drop", reason)

    def repair(self, tags: Tags, reason: str) -> None:
        self.count_each(tags, "repair", reason)

    def locate(self, tag: np.void) -> str:
        return self.lane.origins[int(tag["source"])].locate(tag)

    def reject(self, tag: np.void, reason: str, message: str) -> None:
        """Stop at a bad record, or count it if its source says `on_error: skip`."""
        source, faults = int(tag["source"]), self.lane.faults
        limit, stops = self.lane.origins[source].max_skipped, faults is None or not faults.go_on
        if limit is None and stops:
            offer = " To count and pass over bad records, set on_error: skip." if self.lane.may_skip else ""
            raise DataError(f"{self.locate(tag)}: {message}{offer}")
        skipped = self.lane.skipped.setdefault(source, set())
        skipped.add((int(tag["group"]) + int(tag["index"])) % (1 << 40))  # met again, it is no new fault
        if faults is not None and len(faults.found) < MOST_LISTED:
            faults.add(source, f"{self.locate(tag)}: {message}")
        if stops and len(skipped) > (limit or 0):
            raise DataError(
                f"{self.locate(tag)}: {message} That is more than {limit} bad records: "
                "mend the data, or raise the source's max_errors."
            )
        self.count(source, "drop", 1, reason)


class Cursor(Generic[C]):
    """A place in a stage's output: look ahead with `peek`, move with `advance`, and keep it with `saved`."""

    def __init__(self, stage: Stage[C, Any], lane: Lane, saved: Saved = START) -> None:
        self.scope, self._stage = Scope(lane, saved), stage
        self._output = stage.run(self.scope, saved.state_of(stage))
        self._ended = saved.ended
        self._failure: Exception | None = None
        self._buffer: C | None = None
        self._position = saved.skip  # items handed on, counted from the first anchor
        self._produced = 0
        self._anchors: deque[tuple[int, Saved]] = deque()
        while not self._ended and not self._anchors:
            self._pull()

    def peek(self) -> C | None:
        """What lies ahead: at least one item, or None at the end."""
        return self._buffer if self._buffer is not None else self._extend()

    @property
    def ahead(self) -> C:
        """What `peek` found."""
        assert self._buffer is not None
        return self._buffer

    def look_ahead(self, nbytes: int) -> C | None:
        """`peek`, but with about `nbytes` in hand if a few more chunks bring that many."""
        self.peek()
        for _ in range(_MOST_CHUNKS_AHEAD):
            if self._ended or self._failure or len(self.ahead) >= CHUNK_ITEMS or self.ahead.nbytes >= nbytes:
                break
            try:
                self._extend()
            except Exception as error:
                # Raised once the items before it are gone: looking ahead must not decide whether a run fails.
                self._failure = error
        return self._buffer

    def advance(self, count: int) -> C:
        """Take the first `count` items of what lies ahead."""
        buffer, self._position = self.ahead, self._position + count
        if count == len(buffer):
            self._buffer = None
            return buffer
        self._buffer = buffer.slice(count, len(buffer))
        return buffer.slice(0, count)

    def portion(self, nbytes: int | None = None) -> int:
        """How many of the items ahead make a chunk."""
        most = 2 * chunk_bytes(self.scope.lane)
        fitting = max(1, len(self.ahead) * min(nbytes or most, most) // max(1, self.ahead.nbytes))
        return min(CHUNK_ITEMS, fitting, len(self.ahead))

    def next(self, limit: int | None = None) -> C | None:
        """The next chunk, of at most `limit` items; None at the end."""
        return None if self.peek() is None else self.advance(min(self.portion(), limit or len(self.ahead)))

    def saved(self) -> Saved:
        if self._ended and self._buffer is None:
            return Saved(counts=tuple(self.totals().items()), ended=True)
        self._forget_passed_anchors()
        position, saved = self._anchors[0]
        return saved.later(self._position - position)

    def totals(self) -> Counts:
        """The counts of this stage and all that feed it, as far as they have read."""
        return self.scope.totals()

    def close(self) -> None:
        self._output.close()

    def _extend(self) -> C | None:
        """What lies ahead, with at least one item more than before; None if there is no more."""
        if self._failure is not None:
            raise self._failure
        while not self._ended:
            if (chunk := self._pull()) is not None:
                self._buffer = chunk if self._buffer is None else join([self._buffer, chunk])
                return self._buffer
        return None

    def _pull(self) -> C | None:
        if self.scope.lane.stopped.is_set():
            raise Stopped
        clock = getattr(this_thread, "stage_clock", None)  # a loader's threads have one, to name the slowest stage
        output = clock.next_of(self._stage, self._output) if clock else next(self._output, None)
        if output is None:
            if self._produced < self._position:
                raise StateError(
                    "The data ends before the place that the state was saved at, so it has changed. "
                    "Restore the files, or give the changed one a new name and use continue_from(state)."
                )
            self._ended = True
        elif isinstance(output, Anchor):
            self._anchors.append((self._produced, self.scope.saved(output.state)))
            self._forget_passed_anchors()
        else:
            passed = max(0, self._position - self._produced)
            self._produced += len(output)
            if passed and self.scope.lane.discarded is not None:
                self.scope.lane.discarded.append(output.slice(0, min(passed, len(output))))
            if passed < len(output):
                return output.slice(passed, len(output)) if passed else output
        return None

    def _forget_passed_anchors(self) -> None:
        while len(self._anchors) > 1 and self._anchors[1][0] <= self._position:
            self._anchors.popleft()
