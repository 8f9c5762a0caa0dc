"""The one place that turns steps, rows and token positions into one another.

Steps and token positions are absolute. Rows are counted from the run's first, whose absolute number is `first_row`.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from streamdata.core.ragged import Indices

N = TypeVar("N", int, Indices)


@dataclass(frozen=True)
class Timeline:
    """A stream without a length has a step for each row, and no end."""

    row_length: int = 1
    lanes: int = 1
    batch_sizes: tuple[tuple[int, int], ...] = ((0, 1),)  # each step at which the size changes, with the size
    first_step: int = 0
    end_step: int | None = None

    @cached_property
    def _changes(self) -> tuple[list[int], list[int], list[int]]:
        steps, sizes = map(list, zip(*self.batch_sizes, strict=True))
        rows = accumulate(((b - a) * size for (a, b), size in zip(pairwise(steps), sizes, strict=False)), initial=0)
        return steps, list(rows), sizes

    def _absolute_row(self, step: int) -> int:
        steps, rows, sizes = self._changes
        phase = bisect_right(steps, step) - 1
        return rows[phase] + (step - steps[phase]) * sizes[phase]

    @cached_property
    def first_row(self) -> int:
        return self._absolute_row(self.first_step)

    @property
    def rows(self) -> int | None:
        """How many the run has."""
        return None if self.end_step is None else self.row_of(self.end_step)

    @property
    def tokens(self) -> tuple[int, int | None]:
        """Where the run starts and ends."""
        return self.token_of(0), None if self.rows is None else self.token_of(self.rows)

    def row_of(self, step: int) -> int:
        """The step's first row."""
        return self._absolute_row(step) - self.first_row

    def step_of(self, row: int) -> int:
        steps, rows, sizes = self._changes
        phase = bisect_right(rows, row + self.first_row) - 1
        return steps[phase] + (row + self.first_row - rows[phase]) // sizes[phase]

    def steps_at(self, positions: Indices) -> Indices:
        """The step of each token."""
        steps, rows, sizes = map(np.array, self._changes)
        absolute = positions // self.row_length
        phases = np.searchsorted(rows, absolute, side="right") - 1
        return np.asarray(steps[phases] + (absolute - rows[phases]) // sizes[phases])

    def batch_size(self, step: int) -> int:
        return self.row_of(step + 1) - self.row_of(step)

    def token_of(self, row: N) -> N:
        """The position of the row's first token."""
        return (self.first_row + row) * self.row_length

    def row_at(self, position: N) -> N:
        return position // self.row_length - self.first_row

    def lane_row(self, row: int, lane: int) -> int:
        """How many rows the lane gives before this one. Row `g` of a run is lane `g % lanes`'s."""
        return (row - lane + self.lanes - 1) // self.lanes

    def lane_share(self, step: int, per_row: int) -> int:
        """What one lane puts out before this step, on average, in units of which a row has `per_row`."""
        return max(0, -(-self.row_of(step) * per_row // self.lanes))
