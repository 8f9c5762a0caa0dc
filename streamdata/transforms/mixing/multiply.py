"""`multiply`: several passes over the input, the last of which may be a seeded part of it."""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Self, cast

import numpy as np
from msgspec import structs
from pydantic import Field, StrictStr, field_validator, model_validator

from streamdata.core.chunks import Items, Records
from streamdata.core.cursor import Saved, Scope
from streamdata.core.edition import FIRST, Edition
from streamdata.core.keyed import draw, make_key, stratified
from streamdata.core.lane import Lane
from streamdata.core.reach import Reach
from streamdata.core.stage import Anchor, Output, PerItem, Stage, State, Transform
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.transforms.records.columns import field_columns, fields_of, with_column
from streamdata.transforms.registry import transform


class MultiplyOptions(Options):
    k: float | None = Field(None, gt=0, le=2**62, description="How many passes; 2.5 is two and a seeded half.")
    by: str | None = Field(None, description="The field that decides each record's copies; dots reach into it.")
    factors: dict[StrictStr | float, Annotated[float, Field(ge=0, le=1000)]] | None = Field(
        None, description="Copies by value. A number takes those of the greatest key that is not above it."
    )

    @field_validator("factors", mode="before")
    @classmethod
    def _lowest_key_as_a_number(cls, given: Any) -> Any:
        """Minus infinity catches all lower values, but a saved state cannot hold it."""
        if not isinstance(given, Mapping):
            return given
        return {-sys.float_info.max if key == -math.inf else key: factor for key, factor in given.items()}

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.by is None) != (self.factors is None) or (self.k is None) == (self.by is None):
            raise ValueError(
                "give either a number of passes, or by and factors, as in by='score', factors={0: 1, 3: 2}"
            )
        if self.factors is not None and not any(self.factors.values()):
            raise ValueError("no factor is above 0, so no record would come")
        return self


@transform(MultiplyOptions, "records", "documents")
def multiply(
    source: Stage, k: float | None = None, *, by: str | None = None, factors: Mapping[Any, float] | None = None
) -> Stage:
    """`k` passes: 2.5 is two and a seeded half, and 0.1 is a seeded tenth. Or each record's own number of copies.

    `factors` gives those by the value of the field `by`. A number takes the factor of the greatest key that is not
    above it, and text that of its own key.

        sd.source("corpus/").multiply(by="score", factors={0: 0, 3: 1, 4: 2.5})
    """
    options = MultiplyOptions.from_call("multiply", locals())
    if options.by is None or options.factors is None:
        return Multiply(source, options.k or 1)
    if source.kind != "records":
        raise ConfigError("multiply: by reads a field of records. Put it before tokenizing.")
    return MultiplyBy(source, math.ceil(max(options.factors.values())), options.by, options.factors)


class MultiplyState(State, frozen=True):
    done: int = 0


@dataclass(frozen=True, eq=False)
class Multiply(Transform[Items, Items, MultiplyState]):
    name = "multiply"
    state_type = MultiplyState
    restarts_input = True

    k: float
    edition: Edition = field(default=FIRST, kw_only=True)

    def in_edition(self, edition: Edition) -> Self:
        return replace(self, edition=edition)

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}

    @property
    def copies(self) -> float:
        return self.k

    @property
    def source_bytes(self) -> float:
        return math.ceil(self.k) * self.input.source_bytes

    def _passes_and_stride(self, lanes: int) -> tuple[int, int]:
        passes = math.ceil(self.k)
        # A lane must meet every share in each of the passes, as this stage or a later one may thin them unevenly.
        any_stride = passes == self.k and not self.edition.alike_shares
        return passes, next(n for n in count(passes) if any_stride or math.gcd(n, lanes) == 1)

    def lane_for(self, name: str, lane: Lane, state: MultiplyState | None) -> Lane:
        done, (passes, stride) = state.done if state else 0, self._passes_and_stride(lane.count)
        return replace(lane, pass_number=lane.pass_number * stride + done, level=lane.level * passes + done)

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        repeat = self._passes_and_stride(lane.count)
        return (structs.replace(reach, repeats=(*reach.repeats, repeat)) for reach in super().reaches(saved, lane))

    def run(self, scope: Scope, state: MultiplyState | None) -> Output[MultiplyState, Items]:
        lane, passes = scope.lane, math.ceil(self.k)
        last_filled = first = state.done if state else 0
        for done in range(first, passes):
            if done - max(last_filled, lane.levels_left_over) > lane.count and not self.redrawn:
                return  # every share has proved empty
            part = min(1.0, self.k - done)
            with scope.open("input", self.input, self.lane_for("input", lane, MultiplyState(done))) as source:
                yield Anchor(MultiplyState(done))
                while (chunk := source.next()) is not None:
                    chunk, last_filled = self._of_pass(chunk, done, scope), done
                    tags = chunk.tags
                    due, span = (done + part * tags["due"]) / self.k, tags["span"] / self.k
                    yield chunk.retag(due=due, span=span, copy=tags["copy"] * passes + done)
                    yield Anchor(MultiplyState(done))

    def _of_pass(self, chunk: Items, done: int, scope: Scope) -> Items:
        """Those of the items that come in the pass after `done` others."""
        part = self.k - done
        return chunk if part >= 1 else self._chosen(chunk, self._lots(chunk, scope) < part, scope)

    def _lots(self, chunk: Items, scope: Scope) -> np.ndarray:
        """For each item a number from 0 to 1 that is the same in every lane and pass."""
        key, tags = make_key(scope.lane.seed, self.name, self.ordinal), chunk.tags
        return stratified(draw(key, tags["group"] + tags["copy"].astype(np.uint64)), tags["index"])

    def _chosen(self, chunk: Items, chosen: np.ndarray, scope: Scope) -> Items:
        scope.drop(chunk.tags[~chosen], "multiply")
        return chunk.pick(np.flatnonzero(chosen))


@dataclass(frozen=True, eq=False)
class MultiplyBy(Multiply):
    """Makes as many passes as the greatest factor. A record's copies are spread evenly over them, from a seeded offset.

    So every pass has the same make-up, and a run that ends within the first has its upsampling too.
    """

    thins_every_pass = True

    by: str
    factors: Mapping[str | float, float]

    def settings(self) -> dict[str, Any]:
        return {"by": self.by, "factors": sorted(map(list, self.factors.items()), key=str)}

    @property
    def moves_onto_inputs(self) -> bool:
        return self.holds_weighted_mix  # which cannot be gone through again

    def lane_for(self, name: str, lane: Lane, state: MultiplyState | None) -> Lane:
        return replace(super().lane_for(name, lane, state), columns=with_column(lane.columns, *field_columns(self.by)))

    def _of_pass(self, chunk: Items, done: int, scope: Scope) -> Items:
        chunk, factors = self._factors_of(cast(Records, chunk), scope)
        lots, lane = self._lots(chunk, scope), scope.lane
        before, after = (np.floor(lots + factors * passes / self.k) for passes in (done, done + 1))
        chosen = after > before
        if lane.level * self.k < lane.levels_left_over and not lane.selecting and not self.ordinal:
            # What an earlier run gave without these factors stands for a record's first copies, in whatever pass.
            copy_numbers = before + lane.level * np.floor(lots + factors)
            recounted = np.array([origin.used_without_factors for origin in lane.origins])[chunk.tags["source"]]
            chosen &= ~recounted | lane.unused(chunk.retag(level=copy_numbers).tags)
        return self._chosen(chunk, chosen, scope)

    def _factors_of(self, chunk: Records, scope: Scope) -> tuple[Records, np.ndarray]:
        """The records that have a factor, and those factors. Any other is a bad record."""
        chunk, values = fields_of(chunk, self.by, scope, "Correct multiply's by.")
        factors = np.array(list(map(self._factor_of, values)), dtype=np.float64)
        for position in np.flatnonzero(lacking := np.isnan(factors)).tolist():
            keys = ", ".join(f"{key:g}" if isinstance(key, float) else repr(key) for key in self.factors)
            message = f"its '{self.by}' is {values[position]!r:.60}, and multiply has factors only for {keys:.200}."
            quoted = isinstance(values[position], int | float) and not self._thresholds
            remedy = "Write the keys as numbers." if quoted else "Add one, or filter such records out."
            scope.reject(chunk.tags[position], "no_factor", f"{message} {remedy}")
        return (chunk.pick(np.flatnonzero(~lacking)), factors[~lacking]) if lacking.any() else (chunk, factors)

    @cached_property
    def _thresholds(self) -> list[float]:
        return sorted(key for key in self.factors if not isinstance(key, str))

    def _factor_of(self, value: Any) -> float:
        """NaN if there is none."""
        if isinstance(value, str) and value in self.factors:
            return self.factors[value]
        try:
            number = float(value)  # numbers in CSV are text
        except (TypeError, ValueError, OverflowError):
            return math.nan
        reached = 0 if math.isnan(number) else bisect_right(self._thresholds, number)
        return self.factors[self._thresholds[reached - 1]] if reached else math.nan


@dataclass(frozen=True, eq=False)
class Stretch(PerItem[Items, Items]):
    """`multiply` of an input that never ends: one pass now takes in `k` of the input's."""

    name = "stretch"

    k: float

    @property
    def copies(self) -> float:
        return self.k

    @property
    def source_bytes(self) -> float:
        return self.k * self.input.source_bytes

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return later

    def apply(self, chunk: Items, scope: Scope) -> Items:
        return chunk.retag(due=chunk.tags["due"] / self.k, span=chunk.tags["span"] / self.k)
