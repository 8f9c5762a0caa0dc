"""`interleave` with caps or a ramp. It picks one item at a time, as each pick moves the clock that the next depends on.

As in any weighted mix, an input's turn comes at what it has given so far over its weight. But an input with a cap waits
until the run has come as far as its next item is through the cap, and meanwhile the others take its turns. Only the
outermost mix knows how far the run is, so it also does the picking for the mixes with caps that lie within it.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from heapq import heappop, heappush
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.lane import Lane
from streamdata.core.merge import look_ahead, take_in_order
from streamdata.core.stage import Anchor, Output, Stage, State
from streamdata.core.timeline import Timeline
from streamdata.support.errors import DataError
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.pace import Pace, budget_in_words
from streamdata.transforms.mixing.shortfall import Drawn, Outlook, next_look
from streamdata.transforms.mixing.weighted import Clock, Weighted


class Branch(NamedTuple):
    """A mix as the user wrote it. Each input is another one, or the number of a stream."""

    mix: Weighted
    inputs: tuple["Branch | int", ...]

    def paths(self) -> Iterator[tuple[tuple[Weighted, str], ...]]:
        """For each stream in turn, the mixes that lead to it, each with the name of the input to take."""
        for name, inner in zip(self.mix.names, self.inputs, strict=True):
            for rest in inner.paths() if isinstance(inner, Branch) else [()]:
                yield ((self.mix, name), *rest)


class Turns(State, frozen=True, array_like=True):
    """Of one mix. Time is counted in amounts over weights."""

    now: float  # when the last item that it gave was due
    given: tuple[float, ...]  # up to when each input has had its share; at a weight of 0, the amount that it is ahead
    inner: tuple["Turns | None", ...]


class BudgetState(State, frozen=True):
    turns: Turns | None = None
    phase: int = 0
    elapsed: int = 0  # by the clock
    drawn: Drawn | None = None


@dataclass(frozen=True, eq=False)
class Budgeted(Interleave):
    """`streams` never end, and `names` are their paths through the tree."""

    state_type = BudgetState

    tree: Branch
    caps: tuple[float, ...]
    clock: Clock
    pace: Pace
    timeline: Timeline

    @property
    def holds_weighted_mix(self) -> bool:
        return True

    def lane_for(self, name: str, lane: Lane, state: Any = None) -> Lane:
        for mix, input_name in self._paths[name]:
            lane = mix.lane_for(input_name, lane)
        return lane

    @cached_property
    def _paths(self) -> dict[str, tuple[tuple[Weighted, str], ...]]:
        return dict(zip(self.names, self.tree.paths(), strict=True))

    def run(self, scope: Scope, state: BudgetState | None) -> Output[BudgetState, Items]:
        with ExitStack() as stack:
            picker = _Picker(self, scope, stack, state or BudgetState())
            while True:
                yield Anchor(picker.state())
                if (chunk := picker.next()) is None:
                    return
                yield chunk


class _Stream:
    """One input's items in hand, as plain lists."""

    def __init__(self, number: int, stage: Stage, lane: Lane, cap: float, unit: Any) -> None:
        self.number, self.phase, self.cap, self._unit = number, lane.phase, cap, unit
        self.cursor: Cursor[Items] | None = None
        self.place = 0
        self.sizes: list[int] = []  # in the unit of its mix
        self.amounts: dict[str | None, list[int]] = {}  # in each unit
        self.shares = np.zeros(0)  # of its cap, that each item lies at
        self.releases: list[float] = []  # the time by the clock from which each item may be given
        origins = (lane.origins[leaf.number] for leaf in stage.walk() if hasattr(leaf, "number"))
        self._passes_made = [origin.passes_made() for origin in origins] if cap < math.inf else []

    def refill(self, pace: Pace, joined_at: int, among: int) -> None:
        assert self.cursor is not None
        chunk, self.place = look_ahead(self.cursor, among), 0
        if chunk is None:
            self.amounts, self.shares = {"tokens": [1], "documents": [1]}, np.ones(1)
        else:
            self.amounts = {"documents": [1] * len(chunk)}
            self.amounts["tokens"] = chunk.lengths.tolist() if hasattr(chunk, "lengths") else []
            shares = (_share_of_cap(chunk.tags["due"], made, self.cap) for made in self._passes_made)
            self.shares = np.max([np.zeros(len(chunk)), *shares], axis=0)
        self.sizes, self.releases = self.amounts[self._unit], pace.when(self.shares, joined_at).tolist()


def _share_of_cap(dues: np.ndarray, made: list[float], cap: float) -> np.ndarray:
    """How much of what this run has of the cap is used at these times. `made` is as `Origin.passes_made` gives it."""
    laps, last = np.arange(len(made) + 1), len(made) - 1
    if made[0] >= cap:
        return np.ones(len(dues))
    passes = np.interp(dues, laps[:-1], made) + np.maximum(0, dues - last)
    # What earlier runs have used is an estimate, but which pass a record is on is exact.
    beyond = made[-1] - last + np.floor(dues) >= math.ceil(cap)
    return np.where(beyond, 1.0, (passes - made[0]) / (cap - made[0]))


class _Mix:
    """Each input that has a weight is ready, or waiting for the clock, or lacking an item in hand."""

    def __init__(self, inputs: list["_Mix | _Stream"], unit: Any, weights: list[float], turns: Turns | None) -> None:
        self.inputs, self.unit, self.weights = inputs, unit, weights
        self.now, self.given = (turns.now, list(turns.given)) if turns else (0.0, [0.0] * len(inputs))
        self.ready: list[tuple[float, int]] = []  # by when it is due
        self.waiting: list[tuple[float, int]] = []  # by when it is released

    def turns(self) -> Turns:
        inner = tuple(each.turns() if isinstance(each, _Mix) else None for each in self.inputs)
        return Turns(self.now, tuple(self.given), inner)

    def streams(self, weights: list[float] | None = None) -> Iterator[_Stream]:
        """Those that it draws on."""
        for each, weight in zip(self.inputs, weights or self.weights, strict=True):
            if weight:
                yield from each.streams() if isinstance(each, _Mix) else [each]

    def shares(self, sizes: Mapping[Any, np.ndarray], unit: Any, weights: list[float] | None = None) -> np.ndarray:
        """Each stream's, in `unit`, if no cap held any back. `sizes` are those of its mean item in each unit."""
        shares = np.zeros(len(sizes[unit]))
        for each, weight in zip(self.inputs, weights or self.weights, strict=True):
            within = each.shares(sizes, unit) if isinstance(each, _Mix) else np.arange(len(shares)) == each.number
            shares += weight * within / (within @ (sizes[self.unit] / sizes[unit]))
        return np.asarray(shares / shares.sum())

    def reweigh(self, weights: list[float]) -> None:
        """Each input stays as far ahead or behind as it is, so that a small weight adds up over many short phases."""
        ahead = (
            given if not old else (given - self.now) * old for given, old in zip(self.given, self.weights, strict=True)
        )
        self.given = [amount / (new or 1) for amount, new in zip(ahead, weights, strict=True)]
        self.now, self.weights = 0.0, weights

    def line_up(self) -> float:
        """Starts a round, in which every stream has an item in hand. Returns when the first is released."""
        inputs = ((number, each) for number, each in enumerate(self.inputs) if self.weights[number])
        self.ready = []
        self.waiting = sorted(
            (each.line_up() if isinstance(each, _Mix) else each.releases[each.place], n) for n, each in inputs
        )
        return self.waiting[0][0]

    def pick(self, elapsed: int) -> tuple[_Stream, float | None]:
        """Takes an item. Returns its stream, and when the next is released; None if that stream has no more in hand."""
        ready, waiting, given, inputs = self.ready, self.waiting, self.given, self.inputs
        # If all must wait, the first goes early: a row cannot stay empty.
        while waiting and (waiting[0][0] <= elapsed or not ready):
            each = inputs[number := heappop(waiting)[1]]
            lead = each.phase * each.sizes[each.place] / self.weights[number] if isinstance(each, _Stream) else 0
            heappush(ready, (max(given[number] + lead, self.now), number))  # it gets back no turn that it has missed
        self.now, number = heappop(ready)
        if isinstance(each := inputs[number], _Stream):
            stream, size = each, (1 - each.phase) * each.sizes[each.place]
            each.place += 1
            release = each.releases[each.place] if each.place < len(each.releases) else None
        else:
            stream, release = each.pick(elapsed)
            size = stream.amounts[self.unit][stream.place - 1]
        given[number] = self.now + size / self.weights[number]
        if release is None:
            return stream, None
        heappush(waiting, (release, number))
        return stream, 0 if ready else waiting[0][0]


class _Picker:
    def __init__(self, stage: Budgeted, scope: Scope, stack: ExitStack, state: BudgetState) -> None:
        self._stage, self._scope, self._stack = stage, scope, stack
        self._phases, self._changes_at = stage.tree.mix.options.phases(), stage.clock.changes_at
        self._phase, self._elapsed, nothing = state.phase, state.elapsed, (0,) * len(stage.streams)
        self._drawn, self._look_at = state.drawn or Drawn(nothing, nothing), next_look(state.elapsed, stage.pace.end)
        self._mix = self._built(stage.tree, state.turns, state.phase)
        self._casts = self._casts_over_time()
        self._joined_at = {stream.number: at for at, streams in reversed(self._casts.items()) for stream in streams}
        self._open_streams()

    def _casts_over_time(self) -> dict[int, list[_Stream]]:
        """The streams that have a weight, from each time on at which those change."""
        weights_from = {at: weights for at, (_, weights) in zip(self._changes_at, self._phases, strict=True)}
        alike = groupby(weights_from.items(), lambda phase: list(map(bool, phase[1])))
        return {at: list(self._mix.streams(weights)) for at, weights in (next(phases) for _, phases in alike)}

    def _built(self, branch: Branch, turns: Turns | None, phase: int = 0) -> _Mix:
        stage, options = self._stage, branch.mix.options
        inputs: list[_Mix | _Stream] = []
        for place, inner in enumerate(branch.inputs):
            if isinstance(inner, Branch):
                inputs.append(self._built(inner, turns.inner[place] if turns else None))
            else:
                lane = stage.lane_for(stage.names[inner], self._scope.lane)
                inputs.append(_Stream(inner, stage.streams[inner], lane, stage.caps[inner], options.by))
        return _Mix(inputs, options.by, options.phases()[phase][1], turns)

    def _open_streams(self) -> None:
        """An input is opened when it first has a weight."""
        self._streams = list(self._mix.streams())
        for stream in self._streams:
            if stream.cursor is None:
                name, stage = self._stage.names[stream.number], self._stage.streams[stream.number]
                opened = self._scope.open(name, stage, self._stage.lane_for(name, self._scope.lane))
                stream.cursor = self._stack.enter_context(opened)

    def state(self) -> BudgetState:
        return BudgetState(self._mix.turns(), self._phase, self._elapsed, self._drawn)

    def next(self) -> Items | None:
        """The items up to where a stream has no more in hand, or the streams change, or it is time to look ahead."""
        if (phase := bisect_right(self._changes_at, self._elapsed) - 1) != self._phase:
            self._phase = phase
            self._mix.reweigh(self._phases[phase][1])
            self._open_streams()
        for stream in self._streams:
            if stream.place == len(stream.releases):
                stream.refill(self._stage.pace, self._joined_at[stream.number], len(self._streams))
        if (release := self._mix.line_up()) == math.inf:
            return None if self._elapsed >= self._stage.pace.end else self._stop()
        if self._elapsed >= self._look_at:
            self._look_at = next_look(self._elapsed, self._stage.pace.end)
            if self._falls_short():
                self._stop()
        picked = self._picked(release)
        numbers, order = np.unique(picked, return_inverse=True)
        cursors = {stream.number: stream.cursor for stream in self._streams if stream.cursor}
        chunk = take_in_order([cursors[number] for number in numbers.tolist()], order)
        self._drawn = self._drawn.with_more(chunk, numbers[order])
        return chunk

    def _picked(self, release: float | None) -> list[int]:
        """Each item's stream. It goes on over a ramp's stairs, which would otherwise make many small chunks."""
        picked: list[int] = []
        pick, unit, elapsed = self._mix.pick, self._stage.clock.unit, self._elapsed
        while True:
            until = min([self._look_at, *self._changes_at[self._phase + 1 : self._phase + 2]])
            while release is not None and release < math.inf and elapsed < until:
                stream, release = pick(elapsed)
                elapsed += stream.amounts[unit][stream.place - 1]
                picked.append(stream.number)
            self._elapsed, phase = elapsed, bisect_right(self._changes_at, elapsed) - 1
            same_streams = list(map(bool, self._phases[phase][1])) == list(map(bool, self._mix.weights))
            if release is None or elapsed >= self._look_at or phase == self._phase or not same_streams:
                return picked
            self._phase = phase
            self._mix.reweigh(self._phases[phase][1])
            release = self._mix.line_up()

    def _falls_short(self) -> bool:
        pace, casts = self._stage.pace, (streams for at, streams in self._casts.items() if at < self._stage.pace.end)
        if self._elapsed >= pace.end or all(any(stream.cap == math.inf for stream in streams) for streams in casts):
            return False
        return not self._outlook().fills(pace, 1 + self._drawn.doubt)

    def _outlook(self) -> Outlook:
        """The rest of each stream is taken to be like what it has given."""
        unit, documents, tokens = self._stage.clock.unit, np.array(self._drawn.documents), np.array(self._drawn.tokens)
        mean_tokens = np.where(
            documents, tokens / np.maximum(documents, 1), max(1, tokens.sum()) / (documents.sum() or 1)
        )
        sizes = {"documents": np.ones(len(documents)), "tokens": mean_tokens}
        given, capacities = tokens if unit == "tokens" else documents, np.full(len(documents), math.inf)
        for stream in self._streams:
            if stream.cap < math.inf and (used := min(1.0, float(stream.shares[stream.place]))):
                begun = stream.phase * stream.amounts[unit][stream.place] * (used < 1)  # its next item is due so far in
                capacities[stream.number] = (given[stream.number] + begun) / used
        in_phase = cache(lambda phase: self._mix.shares(sizes, unit, self._phases[phase][1]))
        joined_at = np.array([self._joined_at.get(number, 0) for number in range(len(documents))])
        changes_at = self._changes_at
        return Outlook(capacities, joined_at, list(self._casts), lambda at: in_phase(bisect_right(changes_at, at) - 1))

    def _stop(self) -> NoReturn:
        stage = self._stage
        fitting = self._outlook().longest_run(stage.pace.end)
        whole, most = (
            budget_in_words(amount, stage.timeline, in_tokens=stage.clock.unit == "tokens")
            for amount in (stage.pace.end, fitting)
        )
        names = ", ".join(name for name, cap in zip(stage.names, stage.caps, strict=True) if cap < math.inf)
        raise DataError(
            f"interleave: within their max_passes, the inputs ({names:.200}) cannot fill the run of {whole}. The "
            f"largest budget that fits is about {most}. Shorten the run, raise max_passes, or add data. The figure "
            "assumes that the rest of the data is like what has been read, so shuffle files that are sorted."
        )
