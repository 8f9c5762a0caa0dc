"""`interleave` with weights: an input's next item is due at what it has given so far over its weight."""

from bisect import bisect_right
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.merge import LAST_DUE, look_ahead, merge_order, take_in_order
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.stage import Anchor, Output, Stage, State
from streamdata.support.errors import DataError
from streamdata.transforms.mixing.interleave import Interleave, InterleaveOptions
from streamdata.transforms.mixing.rota import turns_of

Unit = Literal["tokens", "documents"] | None


class Clock(NamedTuple):
    """How a mix tells the step from what it has put out."""

    unit: Unit
    changes_at: list[int]  # for each phase of the weights, what a lane has put out when it begins


class WeightedState(State, frozen=True):
    given: tuple[int, ...]  # by each input, since the present weights took effect
    since: int = 0  # when that was, by the clock
    elapsed: int = 0
    used_up: tuple[float | None, ...] = ()  # in a mix that ends: the due time at which each input had been used once
    reached: tuple[float, ...] = ()


class _Ahead(NamedTuple):
    input: int
    chunk: Items
    sizes: Indices
    starts: np.ndarray  # each item stands for the time from its start to the next one's, and is due within that
    dues: np.ndarray


def _sizes(chunk: Any, unit: Unit) -> Indices:
    return np.asarray(chunk.lengths) if unit == "tokens" else np.ones(len(chunk), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Weighted(Interleave):
    state_type = WeightedState

    options: InterleaveOptions
    endless: bool = False  # its inputs never end
    clock: Clock | None = None
    tells_passes: bool = False  # an endless mix whose items' `due` a later stage reads
    by_rota: bool = False  # each of its documents becomes one row of a run of steps

    @property
    def holds_weighted_mix(self) -> bool:
        return True

    @property
    def counts_tokens(self) -> bool:
        return self.options.by == "tokens"

    def amounts(self) -> list[float]:
        return self.options.phases()[0][1]  # later weights may change on a resume

    @property
    def repeats(self) -> bool:
        """Whether inputs start over until the last one has been used once."""
        return self.options.until == "all_exhausted" and not self.endless

    def settings(self) -> dict[str, Any]:
        return super().settings() | self.options.changed(leave_out={"ramp"}) | {"weights": self.options.phases()}

    def summary(self) -> str:
        return f"interleave({', '.join(f'{key}={value!r}' for key, value in self.options.changed().items())})"

    def run(self, scope: Scope, state: WeightedState | None) -> Output[WeightedState, Items]:
        with ExitStack() as stack:
            mixer = _Mixer(self, scope, stack, state or WeightedState((0,) * len(self.names)))
            while True:
                weights = mixer.enter_phase()
                yield Anchor(mixer.state())
                if (chunk := mixer.next(weights)) is None:
                    return
                yield chunk


def weighted_mix(stage: Stage) -> Weighted | None:
    """The stage itself, if it is one."""
    return stage if isinstance(stage, Weighted) else None


class _Mixer:
    def __init__(self, stage: Weighted, scope: Scope, stack: ExitStack, state: WeightedState) -> None:
        self._stage, self._scope, self._lane, self._stack = stage, scope, scope.lane, stack
        self._cursors: dict[int, Cursor[Items]] = {}
        self._phases = stage.options.phases()
        self._changes_at = stage.clock.changes_at if stage.clock else [0]
        self._elapsed, self._since, self._given = state.elapsed, state.since, list(state.given)
        self._used_up = list(state.used_up or [None] * len(state.given))
        self._reached = list(state.reached or [0.0] * len(state.given))

    def state(self) -> WeightedState:
        used_up = () if self._stage.endless else tuple(self._used_up)
        reached = tuple(self._reached) if self._stage.tells_passes or not self._stage.endless else ()
        return WeightedState(tuple(self._given), self._since, self._elapsed, used_up, reached)

    def enter_phase(self) -> list[float]:
        """The weights that now hold. An input is opened when it first has one."""
        self._phase = bisect_right(self._changes_at, self._elapsed) - 1
        if self._changes_at[self._phase] != self._since:
            self._since, self._given = self._changes_at[self._phase], [0] * len(self._given)
        weights = self._phases[self._phase][1]
        for index, weight in enumerate(weights):
            if weight and index not in self._cursors:
                name, stage = self._stage.names[index], self._stage.streams[index]
                opened = self._scope.open(name, stage, self._stage.lane_for(name, self._lane))
                self._cursors[index] = self._stack.enter_context(opened)
        return weights

    def next(self, weights: list[float]) -> Items | None:
        ahead = [found for i, weight in enumerate(weights) if weight and (found := self._look(i, weight))]
        if not ahead:
            return None
        inputs, places = self._by_rota(ahead, weights) if self._stage.by_rota else merge_order([a.dues for a in ahead])

        def in_order(arrays: list[np.ndarray]) -> np.ndarray:
            return np.asarray(np.concatenate(arrays)[offsets_of(list(map(len, arrays)))[inputs] + places])

        dues = in_order([one.dues for one in ahead])
        count = len(dues) if self._stage.endless else int(np.searchsorted(dues, self._end(weights)))
        if clock := self._stage.clock:
            times = self._elapsed + offsets_of(in_order([_sizes(one.chunk, clock.unit) for one in ahead]))
            if self._phase + 1 < len(self._phases):
                count = min(count, int(np.searchsorted(times, self._changes_at[self._phase + 1])))
            self._elapsed = int(times[count])
        if not count:
            return None
        inputs = inputs[:count]
        for place, one in enumerate(ahead):
            self._given[one.input] += int(one.sizes[: np.count_nonzero(inputs == place)].sum())
        chunk = take_in_order([self._cursors[one.input] for one in ahead], inputs)
        if self._stage.tells_passes:
            return chunk.retag(due=self._passes_at(dues[:count], inputs, ahead), span=0)
        return chunk if self._stage.endless else self._paced(chunk, inputs, [one.input for one in ahead])

    def _by_rota(self, ahead: list[_Ahead], weights: list[float]) -> tuple[Indices, Indices]:
        """As `merge_order`."""
        turns = turns_of([weights[one.input] for one in ahead], self._lane.index, self._lane.count, sum(self._given))
        places = np.empty_like(turns)
        places[np.argsort(turns, kind="stable")] = np.concatenate(list(map(np.arange, np.bincount(turns))))
        lacking = places >= np.array([len(one.chunk) for one in ahead])[turns]
        known = int(lacking.argmax()) if lacking.any() else len(turns)
        return turns[:known], places[:known]

    def _passes_at(self, times: np.ndarray, inputs: Indices, ahead: list[_Ahead]) -> np.ndarray:
        """The mix has made as many passes as its fastest input, or under `all_exhausted` as its slowest."""
        passes = []
        for place, one in enumerate(ahead):
            reached = np.maximum.accumulate(np.append(self._reached[one.input], one.chunk.tags["due"]))
            passes.append(reached[np.searchsorted(one.starts, times, side="right")])
            self._reached[one.input] = float(reached[np.count_nonzero(inputs == place)])
        return np.asarray((np.min if self._stage.options.until == "all_exhausted" else np.max)(passes, axis=0))

    def _look(self, index: int, weight: float) -> _Ahead | None:
        chunk = look_ahead(self._cursors[index], len(self._cursors))
        if chunk is None:
            self._used_up[index] = self._given[index] / weight
            if not self._given[index] and self._lane.count == 1 and self._lane.level >= self._lane.levels_left_over:
                raise DataError(f"Input '{self._stage.names[index]}' of the mix is empty. Check its files and filters.")
            return None
        sizes = _sizes(chunk, self._stage.options.by)
        before = self._given[index] + offsets_of(sizes)[:-1]
        if self._stage.repeats and self._used_up[index] is None and (again := chunk.tags["due"] >= 1).any():
            self._used_up[index] = int(before[again.argmax()]) / weight
        phase = self._cursors[index].scope.lane.phase
        return _Ahead(index, chunk, sizes, before / weight, (before + phase * sizes) / weight)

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
