"""`multiply`: several passes over the input, the last of which may be a seeded part of it."""

import math
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from pydantic import Field

from streamdata.core.chunks import Items
from streamdata.core.cursor import Scope
from streamdata.core.keyed import draw, make_key, stratified
from streamdata.core.options import Options
from streamdata.core.stage import Anchor, Output, State, Transform


class MultiplyOptions(Options):
    k: float = Field(gt=0, description="How many passes; 2.5 is two and a seeded half.")


@dataclass(frozen=True, eq=False)
class Multiply(Transform):
    name = "multiply"

    k: float

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}

    def run(self, scope: Scope, state: State) -> Output:
        passes = math.ceil(self.k)
        # With a part pass, a lane must meet every share on a whole pass too, or it could find nothing for good.
        stride = next(n for n in count(passes) if passes == self.k or math.gcd(n, scope.lane.count) == 1)
        first, saved = state or (0, None)
        for done in range(first, passes):
            part = min(1.0, self.k - done)
            with scope.open(self.input, saved if done == first else None, lap=scope.lane.lap * stride + done) as source:
                yield Anchor([done, source.state()])
                while (chunk := source.next()) is not None:
                    chunk = chunk if part == 1 else self._seeded_part(chunk, part, scope)
                    tags = chunk.tags
                    due, span = (done + part * tags["due"]) / self.k, tags["span"] / self.k
                    yield chunk.retag(due=due, span=span, copy=tags["copy"] * passes + done)
                    yield Anchor([done, source.state()])

    def _seeded_part(self, chunk: Items, part: float, scope: Scope) -> Items:
        key, tags = make_key(scope.lane.seed, self.name, self.ordinal), chunk.tags
        chosen = stratified(draw(key, tags["group"] + tags["copy"].astype(np.uint64)), tags["index"]) < part
        scope.drop(tags[~chosen], "multiply")
        return chunk.pick(np.flatnonzero(chosen))
