"""`take` and `sample`: a selection that is the same in every lane and on every pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from streamdata.core.cursor import Scope
from streamdata.core.keyed import POINTS, golden_points
from streamdata.core.merge import LAST_DUE
from streamdata.core.options import Options
from streamdata.core.stage import Anchor, Output, Stage, State, Transform
from streamdata.transforms.shuffle import Shuffle, ShuffleOptions

# Every lane reads the whole selection, so these are smaller than a shuffle's.
_SAMPLE_OPEN_UNITS = 8
_SAMPLE_WINDOW = ShuffleOptions(buffer=2048, max_bytes=16 << 20)


class TakeOptions(Options):
    n: int = Field(ge=0, description="How many records.")


@dataclass(frozen=True, eq=False)
class Take(Transform):
    name = "take"

    n: int

    @property
    def paced(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        return {"n": self.n}

    def candidates(self) -> Stage:
        return self.input

    def run(self, scope: Scope, state: State) -> Output:
        lane = scope.lane
        saved, taken = state or (None, 0)
        alone = {"index": 0, "count": 1, "lap": 0, "names": (), "open_units": 0}
        with scope.open(self.candidates(), saved, counted=lane.counted and lane.share == 0, **alone) as source:
            while True:
                yield Anchor([source.state(), taken])
                if taken == self.n or (chunk := source.next(self.n - taken)) is None:
                    break
                numbers = np.arange(taken, taken + len(chunk))
                taken += len(chunk)
                # If the input is the shorter, its own pace holds, so that a shortfall is still spread evenly.
                due = np.maximum(chunk.tags["due"] * self.input.paced, (numbers + lane.phase) / self.n)
                span = np.maximum(chunk.tags["span"] * self.input.paced, 1 / self.n)
                chunk = chunk.retag(due=np.minimum(due, LAST_DUE), span=span, group=self.n, index=numbers, copy=0)
                own = golden_points(numbers) * lane.count // POINTS == lane.share
                yield chunk if own.all() else chunk.pick(np.flatnonzero(own))
        if taken < self.n:
            origins = [lane.origins[stage.number] for stage in self.walk() if hasattr(stage, "number")]
            scope.count(lane.origins.index(origins[0]), f"shortfall:{self.n - taken}")  # the same on every pass
            lane.notices.warn(
                f"{self.name}({self.n}) found only {taken} records in {', '.join(o.label for o in origins)}: "
                f"a shortfall of {self.n - taken}. All of them are used."
            )


@dataclass(frozen=True, eq=False)
class Sample(Take):
    name = "sample"

    def candidates(self) -> Stage:
        return Shuffle(self.input, _SAMPLE_WINDOW, open_units=_SAMPLE_OPEN_UNITS)
