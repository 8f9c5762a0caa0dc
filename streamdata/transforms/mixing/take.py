"""`take` and `sample`: a selection that is the same in every lane and on every pass."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import structs
from pydantic import Field

from streamdata.core.chunks import Items
from streamdata.core.counts import Count
from streamdata.core.cursor import START, Saved, Scope
from streamdata.core.edition import FIRST, Edition
from streamdata.core.keyed import POINTS, golden_points
from streamdata.core.lane import Lane
from streamdata.core.merge import LAST_DUE
from streamdata.core.reach import MOST_LEVELS, Reach
from streamdata.core.stage import Anchor, Output, Stage, State, Transform
from streamdata.support.options import Options
from streamdata.support.processes import PerProcess
from streamdata.transforms.mixing.draw import Draw, Surveys
from streamdata.transforms.mixing.selection import selected
from streamdata.transforms.mixing.shuffle import Shuffle, ShuffleOptions
from streamdata.transforms.registry import transform

# Of a sample that is not uniform.
_CLUSTERS = FIRST._replace(open_units=8)
_CLUSTER_WINDOW = ShuffleOptions(buffer=2048, max_bytes=16 << 20)


class TakeOptions(Options):
    n: int = Field(ge=0, lt=2**64, description="How many records.")


@transform(TakeOptions, "records", "documents")
def take(source: Stage, n: int) -> Stage:
    """The first `n` records, the same in every epoch.

    sd.source("corpus/").take(1000)
    """
    return Take(source, TakeOptions.checked("take", {"n": n}).n)


@transform(TakeOptions, "records", "documents")
def sample(source: Stage, n: int) -> Stage:
    """`n` random records, the same in every epoch.

    The sample is uniform in a source of up to 256 MiB, and is drawn from many parts of a larger one.

        sd.source("corpus/").sample(1000)
    """
    return Sample(source, TakeOptions.checked("sample", {"n": n}).n)


class TakeState(State, frozen=True):
    taken: int = 0
    first_due: float | None = None  # of the first record that an earlier run has left


@dataclass(frozen=True, eq=False)
class Take(Transform[Items, Items, TakeState]):
    name = "take"
    selects = True
    state_type = TakeState

    n: int

    @property
    def paced(self) -> bool:
        return True

    @property
    def holds_weighted_mix(self) -> bool:
        return False  # a selection is meant to be the same each time

    def settings(self) -> dict[str, Any]:
        return {"n": self.n}

    def candidates(self) -> Stage[Items]:
        return self.input

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        # Every lane reads the whole selection, so what it has read says nothing of what is used.
        kept = max(2, min(MOST_LEVELS, (1 << 17) // (self.n or 1)))
        return (structs.replace(one, kept_levels=kept) for one in START.reaches(self.input, lane))

    def run(self, scope: Scope, state: TakeState | None) -> Output[TakeState, Items]:
        lane, state = scope.lane, state or TakeState()
        taken, first_due = state.taken, state.first_due
        levels = np.zeros(len(lane.origins), dtype=np.int64)
        for reach in START.reaches(self.input, lane) if lane.level else ():
            levels[reach.source] = reach.level
        numbers_of_sources = [stage.number for stage in self.walk() if hasattr(stage, "number")]

        def count_passes(reached: float) -> None:
            """A pass is one through the selection, whatever part of its sources that is."""
            for source in numbers_of_sources:
                scope.count(
                    source, "passes", max(0, reached / lane.count - scope.counts.get(Count(source, "passes"), 0))
                )

        yield Anchor(state)
        with closing(selected(scope, self, self.candidates(), self.n - taken)) as chunks:
            for chunk in chunks:
                numbers = np.arange(taken, taken + len(chunk))
                taken += len(chunk)
                # If the input is the shorter, its own pace holds, so that a shortfall is still spread evenly.
                due = np.maximum(chunk.tags["due"] * self.input.paced, (numbers + lane.phase) / self.n)
                span = np.maximum(chunk.tags["span"] * self.input.paced, 1 / self.n)
                chunk = chunk.retag(level=chunk.tags["level"] + levels[chunk.tags["source"]]) if lane.level else chunk
                mine = golden_points(numbers) * lane.count // POINTS == lane.share
                if lane.level < lane.levels_left_over and not lane.selecting:
                    used = chunk.tags[mine & ~(left := lane.unused(chunk.tags))]
                    scope.count_each(used, "added")
                    scope.drop(used, "used_before")
                    mine &= left
                    first_due = min(float(due[left][0]), LAST_DUE) if first_due is None and left.any() else first_due
                    due = (due - (first_due or 0)) / (1 - (first_due or 0))
                chunk = chunk.retag(due=np.clip(due, 0, LAST_DUE), span=span, group=self.n, index=numbers, copy=0)
                count_passes(max(taken / self.n, float(chunk.tags["due"][-1])))
                chunk = chunk if mine.all() else chunk.pick(np.flatnonzero(mine))
                scope.count_each(chunk.tags, "added")
                yield chunk
                yield Anchor(TakeState(taken, first_due))
        count_passes(1)
        if taken < self.n:
            origins = [lane.origins[source] for source in numbers_of_sources]
            scope.count(numbers_of_sources[0], "shortfall", 1, str(self.n - taken))
            lane.notices.warn(
                f"{self.name}({self.n}) found only {taken} records in {', '.join(o.label for o in origins)}: "
                f"a shortfall of {self.n - taken}. All of them are used."
            )


@dataclass(frozen=True, eq=False)
class Sample(Take):
    name = "sample"

    uniform: bool = False
    surveys: PerProcess[Surveys] = field(default_factory=lambda: PerProcess(Surveys), init=False)

    def in_edition(self, edition: Edition) -> "Sample":
        return replace(self, uniform=edition.uniform_sample)

    def candidates(self) -> Stage[Items]:
        return (
            Draw(self.input, self.n, self.surveys) if self.uniform else Shuffle(self.input, _CLUSTER_WINDOW, _CLUSTERS)
        )
