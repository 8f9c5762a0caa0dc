"""`interleave` without weights: every record once, each input spread evenly over the whole."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from streamdata.core.chunks import Items
from streamdata.core.cursor import Scope
from streamdata.core.edition import FIRST, Edition
from streamdata.core.lane import Lane
from streamdata.core.merge import merge
from streamdata.core.stage import Kind, Output, Stage
from streamdata.support.options import Options

Weight = Annotated[float, Field(ge=0)]
Schedule = dict[Annotated[int, Field(ge=0)], Weight]
Cap = Annotated[float, Field(gt=0)]
_Points = tuple[tuple[int, float], ...]  # of a schedule, in order

_STAIRS = 256  # between two steps that a ramp's schedule names
_HIGHEST_STAIR = 0.005  # in any input's share; a higher one is split


class InterleaveOptions(Options):
    weights: dict[str, Weight | Schedule] | None = Field(
        None, description="Each input's share: a number, or a mapping from step to the weight from there on."
    )
    by: Literal["tokens", "documents"] | None = Field(None, description="What the weights are shares of.")
    until: Literal["first_exhausted", "all_exhausted"] | None = Field(
        None, description="When a weighted mix without steps ends. Default: first_exhausted."
    )
    max_passes: Cap | dict[str, Cap] | None = Field(
        None, description="The most passes over an input, spread evenly over the run: one number, or one by name."
    )
    ramp: bool = Field(False, description="Move the weights in straight lines between the steps of their schedules.")

    @model_validator(mode="after")
    def _weights_need_a_unit(self) -> Self:
        if self.weights is None and (self.by or self.until or self.has_caps or self.ramp):
            raise ValueError("by, until, max_passes and ramp need weights; without weights every record comes once")
        if self.weights is not None and self.by is None:
            raise ValueError("say what the weights are shares of: by='tokens' or by='documents'")
        for name, weight in (self.weights or {}).items():
            if isinstance(weight, dict) and 0 not in weight:
                raise ValueError(f"the schedule of '{name}' must begin at step 0")
        for step, weights in self.phases():
            if self.weights is not None and not any(weights):
                raise ValueError(f"at step {step} every weight is 0; at least one must be above it")
        if self.ramp and not any(isinstance(weight, dict) for weight in (self.weights or {}).values()):
            raise ValueError("ramp needs a schedule to follow, such as weights={'math': {0: 0.1, 5000: 0.4}, ...}")
        return self

    def _schedules(self) -> tuple[_Points, ...]:
        given = (weight for _, weight in sorted((self.weights or {}).items()))
        return tuple(tuple(sorted(weight.items())) if isinstance(weight, dict) else ((0, weight),) for weight in given)

    def phases(self) -> list[tuple[int, list[float]]]:
        """Each step at which the weights change, with the weights in the order of the inputs' names.

        A ramp is a flight of small stairs, each at the height of the line in its middle.
        """
        return _phases(self._schedules(), self.ramp)

    def named_steps(self) -> list[int]:
        """The steps that any schedule names."""
        return sorted({step for schedule in self._schedules() for step, _ in schedule})

    def weights_at(self, step: float) -> list[float]:
        return [_weight_at(schedule, step, ramp=self.ramp) for schedule in self._schedules()]

    def caps(self) -> list[float]:
        """The most passes over each input, in the order of their names; infinite where there is no cap."""
        caps = self.max_passes
        return [(caps.get(name) if isinstance(caps, dict) else caps) or math.inf for name in sorted(self.weights or {})]

    @property
    def has_caps(self) -> bool:
        return bool(self.max_passes)


def _weight_at(schedule: _Points, step: float, *, ramp: bool) -> float:
    place = bisect_right(schedule, (step, math.inf))
    start, weight = schedule[place - 1]
    if not ramp or place == len(schedule):
        return weight
    stop, next_weight = schedule[place]
    return weight + (next_weight - weight) * (step - start) / (stop - start)


def _low_stairs(schedules: tuple[_Points, ...], start: int, stop: int) -> list[int]:
    """Where the sum of the weights grows manyfold, equal stairs of weight are very unequal in share."""
    first, last = ([_weight_at(schedule, step, ramp=True) for schedule in schedules] for step in (start, stop - 1))
    totals = sum(first) or 1, sum(last) or 1
    if all(abs(a / totals[0] - b / totals[1]) <= _HIGHEST_STAIR for a, b in zip(first, last, strict=True)):
        return [start]
    middle = (start + stop) // 2
    return _low_stairs(schedules, start, middle) + _low_stairs(schedules, middle, stop)


@lru_cache(maxsize=16)
def _phases(schedules: tuple[_Points, ...], ramp: bool) -> list[tuple[int, list[float]]]:
    named = sorted({step for schedule in schedules for step, _ in schedule})
    cuts = range(_STAIRS if ramp else 1)
    starts = sorted({*named, *(a + (b - a) * cut // _STAIRS for a, b in pairwise(named) for cut in cuts)})
    if ramp:
        starts = [*(start for edges in pairwise(starts) for start in _low_stairs(schedules, *edges)), starts[-1]]
    phases: list[tuple[int, list[float]]] = []
    for start, stop in zip(starts, [*starts[1:], None], strict=False):
        middle = start if stop is None else (start + stop - 1) / 2
        weights = [_weight_at(schedule, middle, ramp=ramp) for schedule in schedules]
        if not phases or weights != phases[-1][1]:
            phases.append((start, weights))
    return phases


@dataclass(frozen=True, eq=False)
class Interleave(Stage[Items, Any]):
    name = "interleave"
    mixes = True

    names: tuple[str, ...]
    streams: tuple[Stage, ...]
    edition: Edition = field(default=FIRST, kw_only=True)

    def in_edition(self, edition: Edition) -> Self:
        return replace(self, edition=edition)

    def amounts(self) -> list[float]:
        """About how much of the mix each input is."""
        return [stage.source_bytes for stage in self.streams]

    @cached_property
    def _portions(self) -> list[float]:
        """No input gets less than half of an even part, as sizes can mislead and weights can rise."""
        amounts, even = self.amounts(), 1 / len(self.names)
        total = sum(amounts)
        return [max(amount / total, even / 2) if 0 < total < math.inf else even for amount in amounts]

    @property
    def kind(self) -> Kind:
        return self.streams[0].kind

    @property
    def inputs(self) -> dict[str, Stage]:
        return dict(zip(self.names, self.streams, strict=True))

    def with_inputs(self, *inputs: Stage) -> Self:
        return replace(self, streams=inputs)

    def settings(self) -> dict[str, Any]:
        return {"inputs": list(self.names)}

    def lane_for(self, name: str, lane: Lane, state: Any = None) -> Lane:
        """An input's name keys its randomness. Naming a lone input changes nothing."""
        if (count := len(self.names)) == 1:
            return lane
        index = self.names.index(name)
        shift = (index + 0.5) / count - 0.5  # which leaves the first lane in the order of the names
        return replace(
            lane,
            names=(*lane.names, name),
            breadth=lane.breadth * count,
            portion=lane.portion * self._portions[index] if self.edition.shuffle_by_share else 1.0,
            phase_shift=lane.phase_shift + shift / lane.breadth if self.edition.staggered_mixes else 0.0,
        )

    def run(self, scope: Scope, state: Any) -> Output[Any, Items]:
        return merge(scope, {name: (stage, self.lane_for(name, scope.lane)) for name, stage in self.inputs.items()})
