"""The one place that turns steps, rows and token positions into one another.

Steps and token positions are absolute. Rows are counted from the run's first, whose absolute number is `first_row`.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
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
    skips: tuple[tuple[int, int], ...] = ()  # each step before which rows are thrown away, and how many steps' rows
    epoch_starts: tuple[int, ...] = ()  # under `epochs`: each one's first step, and the step after the last whole one
    origin: tuple[int, int] | None = None  # the rows and tokens that the runs before this one have trained on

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
    def _scheduled_rows(self) -> int:
        """How many the batch sizes give to the steps before the first."""
        return self._absolute_row(self.first_step)

    @property
    def first_row(self) -> int:
        return self.origin[0] if self.origin else self._scheduled_rows

    @property
    def first_token(self) -> int:
        return self.origin[1] if self.origin else self._scheduled_rows * self.row_length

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
        return self._absolute_row(step) - self._scheduled_rows

    def step_of(self, row: int) -> int:
        steps, rows, sizes = self._changes
        phase = bisect_right(rows, row + self._scheduled_rows) - 1
        return steps[phase] + (row + self._scheduled_rows - rows[phase]) // sizes[phase]

    def steps_at(self, positions: Indices) -> Indices:
        """The step of each token."""
        steps, rows, sizes = map(np.array, self._changes)
        absolute = np.maximum(0, self.row_at(positions) + self._scheduled_rows)
        phases = np.searchsorted(rows, absolute, side="right") - 1
        return np.asarray(steps[phases] + (absolute - rows[phases]) // sizes[phases])

    def batch_size(self, step: int) -> int:
        return self.row_of(step + 1) - self.row_of(step)

    def token_of(self, row: N) -> N:
        """The position of the row's first token."""
        return self.first_token + row * self.row_length

    def offset_in(self, absolute_row: int, position: int) -> int:
        """Where the token lies, counted from the start of this row."""
        return position - self.token_of(absolute_row - self.first_row)

    def row_at(self, position: N) -> N:
        return (position - self.first_token) // self.row_length

    def with_epoch_of(self, rows: int, *, whole_steps_only: bool) -> "Timeline":
        """One epoch longer. Its last step is filled up, or else left out."""
        starts = self.epoch_starts or (self.first_step,)
        stop = self.row_of(starts[-1]) + rows
        end = self.step_of(stop) if whole_steps_only else self.step_of(stop - 1) + 1
        return replace(self, epoch_starts=(*starts, end), end_step=end)

    @property
    def steps_per_epoch(self) -> list[int]:
        return [stop - start for start, stop in pairwise([*self.epoch_starts[:-1], self.end_step or 0])]

    def epoch_of(self, row: int) -> int:
        return bisect_right(self.epoch_starts, self.step_of(row)) - 1

    def rows_of_epoch(self, epoch: int) -> tuple[int, int]:
        return self.row_of(self.epoch_starts[epoch]), self.row_of(self.epoch_starts[epoch + 1])

    def rows_of_lane(self, lane: int, first: int, stop: int) -> range:
        """Row `g` of a run is lane `g % lanes`'s."""
        return range(first + (lane - first) % self.lanes, stop, self.lanes)

    @cached_property
    def lane_skips(self) -> dict[int, int]:
        """The rows before which each lane throws some away, and how many. All throw away alike, to keep their ranks."""
        return {self.row_of(s): -((self.row_of(s) - self.row_of(s + count)) // self.lanes) for s, count in self.skips}

    def lane_row(self, row: int, lane: int) -> int:
        """How many rows the lane has made, skipped ones too, once all rows before this one are handed out."""
        return len(self.rows_of_lane(lane, 0, row)) + sum(n for before, n in self.lane_skips.items() if before < row)

    def lane_share(self, step: int, per_row: int) -> int:
        """What one lane puts out before this step, on average, in units of which a row has `per_row`."""
        if (row := self.row_of(step)) <= 0:
            return 0
        skipped = sum(count for before, count in self.lane_skips.items() if before <= row)
        return -(-row * per_row // self.lanes) + skipped * per_row

    def next_break(self, row: int) -> int | None:
        """The first row after this one at which an epoch or the run ends, or rows are skipped."""
        later = self.epoch_starts[self.epoch_of(row) + 1 :][:1]
        breaks = [*map(self.row_of, later), *(before for before in self.lane_skips if before > row), self.rows]
        return min((edge for edge in breaks if edge is not None), default=None)
