"""Joins pass after pass of its input, for as long as a run needs."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from streamdata.core.cursor import Scope
from streamdata.core.errors import DataError
from streamdata.core.merge import LAST_DUE
from streamdata.core.stage import Anchor, Output, State, Transform


@dataclass(frozen=True, eq=False)
class Cycle(Transform):
    """An item's `due` gains the number of passes before its own."""

    name = "cycle"

    def run(self, scope: Scope, state: State) -> Output:
        first, saved, empty = state or (0, None, 0)
        for done in count(first):
            with scope.open(self.input, saved if done == first else None, lap=scope.lane.lap + done) as source:
                yield Anchor([done, source.state(), empty])
                while (chunk := source.next()) is not None:
                    yield chunk.retag(due=done + np.clip(chunk.tags["due"], 0, LAST_DUE))
                    empty = -1
                    yield Anchor([done, source.state(), empty])
            # The lane's share rotates, so this many empty passes in a row have covered all the data.
            if (empty := empty + 1) >= scope.lane.count:
                raise DataError(self._nothing_left(scope))

    def _nothing_left(self, scope: Scope) -> str:
        labels = ", ".join(stage.label for stage in self.walk() if hasattr(stage, "label"))
        drops = [f"{key.partition(':drop:')[2]} ({n:.0f})" for key, n in scope.totals().items() if ":drop:" in key]
        cause = f"every record was dropped: {', '.join(drops)}" if drops else "it has no records"
        return f"{labels} gives nothing to repeat, as {cause}. Check its files, filters and lengths."
