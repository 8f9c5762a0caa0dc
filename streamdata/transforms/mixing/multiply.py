"""`multiply`: several passes over the input, the last of which may be a seeded part of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
from msgspec import structs
from pydantic import Field

from streamdata.core.chunks import Items
from streamdata.core.cursor import Saved, Scope
from streamdata.core.keyed import draw, make_key, stratified
from streamdata.core.lane import Lane
from streamdata.core.reach import Reach
from streamdata.core.stage import Anchor, Output, PerItem, Stage, State, Transform
from streamdata.support.options import Options
from streamdata.transforms.registry import transform


class MultiplyOptions(Options):
    k: float = Field(gt=0, le=2**62, description="How many passes; 2.5 is two and a seeded half.")


@transform(MultiplyOptions, "records", "documents")
def multiply(source: Stage, k: float) -> Stage:
    """`k` passes. 2.5 is two passes and a seeded half; 0.1 is a seeded tenth."""
    return Multiply(source, MultiplyOptions.checked("multiply", {"k": k}).k)


class MultiplyState(State, frozen=True):
    done: int = 0


@dataclass(frozen=True, eq=False)
class Multiply(Transform[Items, Items, MultiplyState]):
    name = "multiply"
    state_type = MultiplyState

    k: float

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}

    @property
    def source_bytes(self) -> float:
        return math.ceil(self.k) * self.input.source_bytes

    def _passes_and_stride(self, lanes: int) -> tuple[int, int]:
        passes = math.ceil(self.k)
        # With a part pass, a lane must meet every share on a whole pass too, or it could find nothing for good.
        return passes, next(n for n in count(passes) if passes == self.k or math.gcd(n, lanes) == 1)

    def lane_for(self, name: str, lane: Lane, own: MultiplyState | None) -> Lane:
        done, (passes, stride) = own.done if own else 0, self._passes_and_stride(lane.count)
        return replace(lane, pass_number=lane.pass_number * stride + done, level=lane.level * passes + done)

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        own = self._passes_and_stride(lane.count)
        return (structs.replace(one, repeats=(*one.repeats, own)) for one in super().reaches(saved, lane))

    def run(self, scope: Scope, own: MultiplyState | None) -> Output[MultiplyState, Items]:
        lane, passes = scope.lane, math.ceil(self.k)
        last_filled = first = own.done if own else 0
        for done in range(first, passes):
            if done - max(last_filled, lane.levels_left_over) > lane.count and not self.redrawn:
                return  # every share has proved empty
            part = min(1.0, self.k - done)
            with scope.open("input", self.input, self.lane_for("input", lane, MultiplyState(done))) as source:
                yield Anchor(MultiplyState(done))
                while (chunk := source.next()) is not None:
                    chunk, last_filled = chunk if part == 1 else self._seeded_part(chunk, part, scope), done
                    tags = chunk.tags
                    due, span = (done + part * tags["due"]) / self.k, tags["span"] / self.k
                    yield chunk.retag(due=due, span=span, copy=tags["copy"] * passes + done)
                    yield Anchor(MultiplyState(done))

    def _seeded_part(self, chunk: Items, part: float, scope: Scope) -> Items:
        key, tags = make_key(scope.lane.seed, self.name, self.ordinal), chunk.tags
        chosen = stratified(draw(key, tags["group"] + tags["copy"].astype(np.uint64)), tags["index"]) < part
        scope.drop(tags[~chosen], "multiply")
        return chunk.pick(np.flatnonzero(chosen))


@dataclass(frozen=True, eq=False)
class Stretch(PerItem[Items, Items]):
    """`multiply` of an input that never ends: one pass now takes in `k` of the input's."""

    name = "stretch"

    k: float

    @property
    def source_bytes(self) -> float:
        return self.k * self.input.source_bytes

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return later

    def apply(self, chunk: Items, scope: Scope) -> Items:
        return chunk.retag(due=chunk.tags["due"] / self.k, span=chunk.tags["span"] / self.k)
