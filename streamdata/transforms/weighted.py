"""`interleave` with weights: an input's next item is due at what it has given so far over its weight."""

from bisect import bisect_right
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.errors import DataError
from streamdata.core.merge import LAST_DUE, look_ahead, merge_order, take_in_order
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.stage import Anchor, Output, State
from streamdata.transforms.cycle import Cycle
from streamdata.transforms.interleave import Interleave, InterleaveOptions

Unit = Literal["tokens", "documents"] | None


class Clock(NamedTuple):
    """How a mix tells the step from what it has put out."""

    unit: Unit
    per_step: int  # over all lanes
    first_step: int


class _Ahead(NamedTuple):
    input: int
    chunk: Items
    sizes: Indices
    dues: np.ndarray


def _sizes(chunk: Any, unit: Unit) -> Indices:
    return np.asarray(chunk.lengths) if unit == "tokens" else np.ones(len(chunk), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Weighted(Interleave):
    options: InterleaveOptions
    endless: bool = False  # its inputs never end
    clock: Clock | None = None

    @property
    def repeats(self) -> bool:
        """Whether inputs start over until the last one has been used once."""
        return self.options.until == "all_exhausted" and not self.endless

    def settings(self) -> dict[str, Any]:
        scheduled = {} if self.clock else {"weights": self.options.phases()}  # the past of these is checked apart
        return super().settings() | self.options.changed(leave_out={"weights"}) | scheduled

    def summary(self) -> str:
        return f"interleave({', '.join(f'{key}={value!r}' for key, value in self.options.changed().items())})"

    def run(self, scope: Scope, state: State) -> Output:
        inputs = [Cycle(stage) if self.repeats else stage for stage in self.streams]
        saved = state["inputs"] if state else [None] * len(inputs)
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(scope.open(stage, own, names=path))
                for stage, own, path in zip(inputs, saved, self.paths(scope), strict=True)
            ]
            mixer = _Mixer(self, scope, cursors, state)
            while True:
                yield Anchor(mixer.state())
                if (chunk := mixer.next()) is None:
                    return
                yield chunk


class _Mixer:
    def __init__(self, stage: Weighted, scope: Scope, cursors: list[Cursor], state: State) -> None:
        self._stage, self._lane, self._cursors = stage, scope.lane, cursors
        self._phases, clock = stage.options.phases(), stage.clock
        self._changes_at = [
            max(0, -(-(step - clock.first_step) * clock.per_step // scope.lane.count)) if clock else 0
            for step, _ in self._phases
        ]
        state = state or {}
        self._elapsed: int = state.get("elapsed", 0)
        self._since: int = state.get("since", 0)  # when the present weights took effect
        self._given: list[int] = list(state.get("given", [0] * len(cursors)))  # by each input since then
        self._used_up: list[float | None] = list(state.get("used_up", [None] * len(cursors)))
        self._reached: list[float] = list(state.get("reached", [0.0] * len(cursors)))

    def state(self) -> State:
        state = {"elapsed": self._elapsed, "since": self._since, "given": list(self._given)}
        ending = {} if self._stage.endless else {"used_up": list(self._used_up), "reached": list(self._reached)}
        return {"inputs": [cursor.state() for cursor in self._cursors], **state, **ending}

    def next(self) -> Items | None:
        phase = bisect_right(self._changes_at, self._elapsed) - 1
        if self._changes_at[phase] != self._since:
            self._since, self._given = self._changes_at[phase], [0] * len(self._cursors)
        weights = self._phases[phase][1]
        ahead = [found for i, weight in enumerate(weights) if weight and (found := self._look(i, weight))]
        if not ahead:
            return None
        inputs, places = merge_order([one.dues for one in ahead])

        def in_order(arrays: list[np.ndarray]) -> np.ndarray:
            return np.asarray(np.concatenate(arrays)[offsets_of(list(map(len, arrays)))[inputs] + places])

        count = int(np.searchsorted(in_order([one.dues for one in ahead]), self._end(weights)))
        if clock := self._stage.clock:
            times = self._elapsed + offsets_of(in_order([_sizes(one.chunk, clock.unit) for one in ahead]))
            if phase + 1 < len(self._phases):
                count = min(count, int(np.searchsorted(times, self._changes_at[phase + 1])))
            self._elapsed = int(times[count])
        if not count:
            return None
        inputs = inputs[:count]
        for place, one in enumerate(ahead):
            self._given[one.input] += int(one.sizes[: np.count_nonzero(inputs == place)].sum())
        chunk = take_in_order([self._cursors[one.input] for one in ahead], inputs)
        return chunk if self._stage.endless else self._paced(chunk, inputs, [one.input for one in ahead])

    def _look(self, index: int, weight: float) -> _Ahead | None:
        chunk = look_ahead(self._cursors[index], len(self._cursors))
        if chunk is None:
            self._used_up[index] = self._given[index] / weight
            if not self._given[index] and self._lane.count == 1:
                raise DataError(f"Input '{self._stage.names[index]}' of the mix is empty. Check its files and filters.")
            return None
        sizes = _sizes(chunk, self._stage.options.by)
        before = self._given[index] + offsets_of(sizes)[:-1]
        if self._stage.repeats and self._used_up[index] is None and (again := chunk.tags["due"] >= 1).any():
            self._used_up[index] = int(before[again.argmax()]) / weight
        return _Ahead(index, chunk, sizes, (before + self._lane.phase * sizes) / weight)

    def _end(self, weights: list[float]) -> float:
        """The due time at which the first input, or the last, has been used once. Items due before it are delivered."""
        ends = [np.inf if end is None else end for end, weight in zip(self._used_up, weights, strict=True) if weight]
        return max(ends) if self._stage.repeats else min(ends)

    def _paced(self, chunk: Items, inputs: Indices, numbers: list[int]) -> Items:
        """The mix has come as far as the input that will end it."""
        progress, furthest = [], max(self._reached)
        for place, number in enumerate(numbers):
            own = np.maximum(np.where(inputs == place, chunk.tags["due"], 0), self._reached[number])
            progress.append(np.maximum.accumulate(own))
            self._reached[number] = float(progress[-1][-1])
        due = np.min(progress, axis=0) if self._stage.repeats else np.maximum(np.max(progress, axis=0), furthest)
        return chunk.retag(due=np.minimum(due, LAST_DUE), span=0)
