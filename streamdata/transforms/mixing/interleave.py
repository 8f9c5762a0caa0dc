"""`interleave` without weights: every record once, each input spread evenly over the whole."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypedDict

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


class InterleaveOptions(Options):
    weights: dict[str, Weight | Schedule] | None = Field(
        None, description="Each input's share: a number, or a mapping from step to the weight from there on."
    )
    by: Literal["tokens", "documents"] | None = Field(None, description="What the weights are shares of.")
    until: Literal["first_exhausted", "all_exhausted"] | None = Field(
        None, description="When a weighted mix without steps ends. Default: first_exhausted."
    )

    @model_validator(mode="after")
    def _weights_need_a_unit(self) -> Self:
        if self.weights is None and (self.by or self.until):
            raise ValueError("by and until need weights; without weights every record comes once")
        if self.weights is not None and self.by is None:
            raise ValueError("say what the weights are shares of: by='tokens' or by='documents'")
        for name, weight in (self.weights or {}).items():
            if isinstance(weight, dict) and 0 not in weight:
                raise ValueError(f"the schedule of '{name}' must begin at step 0")
        for step, weights in self.phases():
            if self.weights is not None and not any(weights):
                raise ValueError(f"at step {step} every weight is 0; at least one must be above it")
        return self

    def phases(self) -> list[tuple[int, list[float]]]:
        """Each step at which the weights change, with the weights in the order of the inputs' names."""
        schedules = [w if isinstance(w, dict) else {0: w} for _, w in sorted((self.weights or {}).items())]
        phases: list[tuple[int, list[float]]] = []
        for step in sorted({step for schedule in schedules for step in schedule}):
            weights = [schedule[max(s for s in schedule if s <= step)] for schedule in schedules]
            if not phases or weights != phases[-1][1]:
                phases.append((step, weights))
        return phases


class InterleaveKeywords(TypedDict, total=False):
    weights: Mapping[str, float | Mapping[int, float]] | None
    by: Literal["tokens", "documents"] | None
    until: Literal["first_exhausted", "all_exhausted"] | None


@dataclass(frozen=True, eq=False)
class Interleave(Stage[Items, Any]):
    name = "interleave"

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

    def lane_for(self, name: str, lane: Lane, own: Any = None) -> Lane:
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

    def run(self, scope: Scope, own: Any) -> Output[Any, Items]:
        return merge(scope, {name: (stage, self.lane_for(name, scope.lane)) for name, stage in self.inputs.items()})
