"""A whole run as one rank would receive it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streamdata.core.errors import ConfigError
from streamdata.core.log import Progress
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.loading.feed import open_feed
from streamdata.runtime.run import Run

_ROWS_AT_ONCE = 256


class Stretch(NamedTuple):
    first: int  # the absolute number of its first row
    content: Any
    written: list[Written]


def replay_all(run: Run, progress: Progress, *, epoch: int = 0, rows: int | None = None) -> Iterator[Stretch]:
    """The run's rows in order, or its first `rows`."""
    rows, done = run.timeline.rows if rows is None else rows, 0
    with open_feed(run, Shard(), Position(epoch)) as feed:
        while (content := feed.take(_ROWS_AT_ONCE if rows is None else min(_ROWS_AT_ONCE, rows - done))) is not None:
            yield Stretch(run.timeline.first_row + done, content, feed.written)
            done += len(content)
            progress(done, rows)


def rows_until(run: Run, step: int | None) -> int | None:
    """How many rows come before this step."""
    if step is None:
        return None
    if run.length is None:
        raise ConfigError("This stream has no steps. Add training to the config, or leave out the step.")
    first, last = run.timeline.first_step, run.timeline.end_step or 0
    if not first <= step <= last:
        raise ConfigError(
            f"Step {step} is outside the run, which has steps {first} to {last - 1}. Choose one of those."
        )
    return run.timeline.row_of(step)
