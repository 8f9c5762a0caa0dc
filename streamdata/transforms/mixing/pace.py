"""How far through its run a lane is, which decides how much of a cap it may have used."""

from typing import NamedTuple

import numpy as np

from streamdata.core.timeline import Timeline

Point = tuple[int, float]  # what a lane has put out, in tokens or documents, and the share of the caps due by then


class Pace(NamedTuple):
    """Straight lines from nothing at the start of the run to all of each cap at its end."""

    points: tuple[Point, ...]

    @classmethod
    def up_to(cls, end: int) -> "Pace":
        return cls(((0, 0.0), (end, 1.0)))

    @property
    def end(self) -> int:
        return self.points[-1][0]

    def bent_at(self, done: int, end: int) -> "Pace":
        """The same as far as `done`. What is left of the caps is then spread over a run that ends at `end`."""
        if end == self.end or not done:
            return self if done else Pace.up_to(end)
        past = (point for point in self.points if point[0] < done)
        return Pace((*past, (done, self.share_at(done)), (max(end, done + 1), 1.0)))

    def share_at(self, done: float) -> float:
        amounts, shares = zip(*self.points, strict=True)
        return float(np.interp(done, amounts, shares))

    def when(self, shares: np.ndarray, joined_at: int) -> np.ndarray:
        """What a lane must have put out before it may have used these shares of a cap; infinite for all of it.

        An input that joins the mix late spreads its cap from there on.
        """
        (amounts, due), missed = zip(*self.points, strict=True), self.share_at(joined_at)
        return np.where(shares < 1, np.interp(missed + shares * (1 - missed), due, amounts), np.inf)


class Paced(NamedTuple):
    """The pace that a saved run had, and how much each lane had put out at it."""

    pace: Pace
    done: int


def budget_in_words(amount: float, timeline: Timeline, *, in_tokens: bool) -> str:
    """The run in which each lane puts out this amount."""
    rows = int(amount * timeline.lanes / (timeline.row_length if in_tokens else 1))
    steps = timeline.step_of(rows) - timeline.first_step
    tokens = timeline.row_of(timeline.first_step + steps) * timeline.row_length
    return f"{tokens:,} tokens ({steps:,} steps)" if timeline.row_length > 1 else f"{steps:,} steps"
