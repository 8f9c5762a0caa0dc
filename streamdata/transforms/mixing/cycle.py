"""Joins pass after pass of its input, for as long as a run needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np
from msgspec import structs

from streamdata.core.chunks import Items
from streamdata.core.cursor import Saved, Scope
from streamdata.core.lane import Lane
from streamdata.core.merge import LAST_DUE
from streamdata.core.reach import Reach, child_numbers
from streamdata.core.stage import Anchor, Output, State, Transform
from streamdata.support.errors import DataError

_MANY = np.array(1 << 24)


class CycleState(State, frozen=True):
    done: int = 0
    empty: int = 0  # passes in a row that gave nothing; -1 once the present one has given something


@dataclass(frozen=True, eq=False)
class Cycle(Transform[Items, Items, CycleState]):
    """An item's `due` gains the number of passes before its own."""

    name = "cycle"
    restarts_input = True
    state_type = CycleState

    may_be_empty: bool = False  # as an input of a mix without weights may
    in_selection: bool = False  # a pass over that holds several of these, so their records count as children

    def as_selected(self) -> Self:
        return replace(self, in_selection=True)

    def lane_for(self, name: str, lane: Lane, state: CycleState | None) -> Lane:
        done = state.done if state else 0
        return replace(lane, pass_number=lane.pass_number + done, level=lane.level + done * (not self.in_selection))

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        laps = None if self.in_selection else self.lane_for("input", lane, saved.state_of(self)).level
        return (structs.replace(one, laps=laps) if one.laps is None else one for one in super().reaches(saved, lane))

    def run(self, scope: Scope, state: CycleState | None) -> Output[CycleState, Items]:
        lane, state = scope.lane, state or CycleState()
        empty = state.empty
        for done in count(state.done):
            with scope.open("input", self.input, self.lane_for("input", lane, CycleState(done))) as source:
                yield Anchor(CycleState(done, empty))
                while (chunk := source.next()) is not None:
                    if self.in_selection:
                        chunk = chunk.retag(child=child_numbers(chunk.tags["child"], _MANY, np.array(done)))
                    yield chunk.retag(due=done + np.clip(chunk.tags["due"], 0, LAST_DUE))
                    yield Anchor(CycleState(done, empty := -1))
            # The lane's share rotates, so this many empty passes in a row have covered all the data.
            if (empty := (empty + 1) * (lane.level + done >= lane.levels_left_over)) >= lane.count:
                if self.may_be_empty:
                    return
                raise DataError(self._nothing_left(scope))

    def _nothing_left(self, scope: Scope) -> str:
        labels = ", ".join(stage.label for stage in self.walk() if hasattr(stage, "label"))
        drops = [f"{key.reason} ({n:.0f})" for key, n in scope.totals().items() if key.what == "drop"]
        cause = f"every record was dropped: {', '.join(drops)}" if drops else "it has no records"
        return f"{labels} gives nothing to repeat, as {cause}. Check its files, filters and lengths."
