"""Runs a stage and knows its place. Starting and resuming are the same code.

A state is the stage's last anchor, its counts at that anchor, and how many items it has put out since. To resume is
to run from the anchor and discard that many. An anchor holds the states of the stage's inputs, so the rule recurs.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streamdata.core.chunks import Tags, join
from streamdata.core.errors import DataError, StateError
from streamdata.core.lane import Lane
from streamdata.core.stage import Anchor, Stage, State

# About how large a chunk is. None of these reaches the order.
CHUNK_ITEMS = 256
CHUNK_BYTES = 1 << 20
_MOST_CHUNKS_AHEAD = 3  # each may be a whole pass over a tiny source

ENDED: State = {"ended": True}

Counts = dict[str, float]  # keyed by "<source number>:<what>"


class Stopped(BaseException):
    """Unwinds a lane whose reader has gone."""


class Scope:
    """One run of one stage: its lane, the inputs that it has open, and what it has counted."""

    def __init__(self, lane: Lane, counts: Counts) -> None:
        self.lane = lane
        self.counts = dict(counts)
        self._inputs: list[Cursor] = []

    @contextmanager
    def open(self, stage: Stage, state: State, **lane_changes: Any) -> Iterator["Cursor"]:
        cursor = Cursor(stage, replace(self.lane, **lane_changes), state)
        self._inputs.append(cursor)
        try:
            yield cursor
        finally:
            cursor.close()
            self._inputs.remove(cursor)
            add_counts(self.counts, cursor.totals())

    def count(self, source: int, what: str, amount: float = 1) -> None:
        if self.lane.counted and amount:
            add_counts(self.counts, {f"{source}:{what}": amount})

    def count_each(self, tags: Tags, what: str) -> None:
        for source, amount in Counter(tags["source"].tolist()).items():
            self.count(source, what, amount)

    def drop(self, tags: Tags, reason: str) -> None:
        self.count_each(tags, f"drop:{reason}")

    def locate(self, tag: np.void) -> str:
        return self.lane.origins[int(tag["source"])].locate(tag)

    def reject(self, tag: np.void, reason: str, message: str) -> None:
        """Stop at a bad record, or count it if its source says `on_error: skip`."""
        limit = self.lane.origins[int(tag["source"])].max_skipped
        if limit is None:
            offer = " To count and pass over bad records, set on_error: skip." if self.lane.may_skip else ""
            raise DataError(f"{self.locate(tag)}: {message}{offer}")
        skipped = self.lane.skipped.setdefault(int(tag["source"]), set())
        skipped.add((int(tag["group"]), int(tag["index"])))  # met again on the next pass, it is no new fault
        if len(skipped) > limit:
            raise DataError(
                f"{self.locate(tag)}: {message} That is more than {limit} bad records: "
                "mend the data, or raise the source's max_errors."
            )
        self.count(int(tag["source"]), f"drop:{reason}")

    def totals(self) -> Counts:
        totals = dict(self.counts)
        for cursor in self._inputs:
            add_counts(totals, cursor.totals())
        return totals


class Cursor:
    """A position in a stage's output: look ahead with `peek`, move with `advance`, save with `state`."""

    def __init__(self, stage: Stage, lane: Lane, state: State = None) -> None:
        state = state or {}
        self.scope = Scope(lane, state.get("counts", {}))
        self._output = stage.run(self.scope, state.get("anchor"))
        self._ended: bool = state.get("ended", False)
        self._failure: Exception | None = None
        self._buffer: Any = None
        self._position: int = state.get("skip", 0)  # items handed on, counted from the first anchor
        self._produced = 0
        self._anchors: deque[tuple[int, State, Counts]] = deque()
        while not self._ended and not self._anchors:
            self._pull()

    def peek(self) -> Any:
        """What lies ahead: at least one item, or None at the end."""
        return self._buffer if self._buffer is not None else self._extend()

    def look_ahead(self, nbytes: int) -> Any:
        """`peek`, but with about `nbytes` in hand if a few more chunks bring that many."""
        self.peek()
        for _ in range(_MOST_CHUNKS_AHEAD):
            if self._ended or self._failure or len(self._buffer) >= CHUNK_ITEMS or self._buffer.nbytes >= nbytes:
                break
            try:
                self._extend()
            except Exception as error:
                # Raised once the items before it are gone: looking ahead must not decide whether a run fails.
                self._failure = error
        return self._buffer

    def advance(self, count: int) -> Any:
        """Take the first `count` items of what `peek` gave."""
        buffer, self._position = self._buffer, self._position + count
        if count == len(buffer):
            self._buffer = None
            return buffer
        self._buffer = buffer.slice(count, len(buffer))
        return buffer.slice(0, count)

    def next(self, limit: int | None = None, nbytes: int | None = None) -> Any:
        """The next chunk, of at most `limit` items and about `nbytes`; None at the end."""
        if (ahead := self.peek()) is None:
            return None
        fitting = max(1, len(ahead) * (nbytes or 2 * CHUNK_BYTES) // max(1, ahead.nbytes))
        return self.advance(min(limit or CHUNK_ITEMS, fitting, len(ahead)))

    def read(self, count: int) -> Any:
        """Exactly `count` items, or all that are left; None at the end."""
        parts = []
        while count and (ahead := self.peek()) is not None:
            parts.append(self.advance(min(count, len(ahead))))
            count -= len(parts[-1])
        return join(parts) if parts else None

    def state(self) -> State:
        if self._ended and self._buffer is None:
            return {**ENDED, "counts": self.totals()}
        self._forget_passed_anchors()
        position, anchor, counts = self._anchors[0]
        state = {"anchor": anchor, "skip": self._position - position, "counts": counts}
        return {key: value for key, value in state.items() if value}

    def totals(self) -> Counts:
        """The counts of this stage and all that feed it, as far as they have read."""
        return self.scope.totals()

    def close(self) -> None:
        self._output.close()

    def _extend(self) -> Any:
        """What lies ahead, with at least one item more than before; None if there is no more."""
        if self._failure is not None:
            raise self._failure
        while not self._ended:
            if (chunk := self._pull()) is not None:
                self._buffer = chunk if self._buffer is None else join([self._buffer, chunk])
                return self._buffer
        return None

    def _pull(self) -> Any:
        if self.scope.lane.stopped.is_set():
            raise Stopped
        found = next(self._output, None)
        if found is None:
            if self._produced < self._position:
                raise StateError(
                    "The data ends before the place that the state was saved at, so it has changed. "
                    "Restore the files, or start from loader.seek(step)."
                )
            self._ended = True
        elif isinstance(found, Anchor):
            self._anchors.append((self._produced, found.state, dict(self.scope.counts)))
            self._forget_passed_anchors()
        else:
            passed = max(0, self._position - self._produced)
            self._produced += len(found)
            if passed < len(found):
                return found.slice(passed, len(found)) if passed else found
        return None

    def _forget_passed_anchors(self) -> None:
        while len(self._anchors) > 1 and self._anchors[1][0] <= self._position:
            self._anchors.popleft()


def add_counts(totals: Counts, more: Counts) -> None:
    for key, amount in more.items():
        totals[key] = totals.get(key, 0) + amount
