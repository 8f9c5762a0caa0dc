"""A whole run as one rank would receive it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.lanes.replay import replay
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.loading.feed import open_feed
from streamdata.runtime.run import Run
from streamdata.runtime.states import resume as resuming
from streamdata.runtime.states.read_use import read_state
from streamdata.support.errors import ConfigError
from streamdata.support.log import Progress

_ROWS_AT_ONCE = 256


class Stretch(NamedTuple):
    first: int  # the absolute number of its first row
    content: Any
    written: list[Written]
    blocks: Round  # that its rows are from


def replay_all(
    run: Run, progress: Progress, start: Position | None = None, rows: int | None = None
) -> Iterator[Stretch]:
    """The run's rows in order from `start`, up to the row `rows` or its end."""
    start = start or Position()
    rows, done = run.timeline.rows if rows is None else rows, start.row
    with open_feed(run, Shard(), start) as feed:
        while (content := feed.take(_ROWS_AT_ONCE if rows is None else min(_ROWS_AT_ONCE, rows - done))) is not None:
            yield Stretch(run.timeline.first_row + done, content, feed.written, feed.blocks)
            done += len(content)
            progress(done - start.row, rows and rows - start.row)


def with_state(run: Run, state: str | None) -> tuple[Run, Position]:
    """The run as the state has it, and where the state is. Lanes that it lacks are replayed."""
    return (run, Position()) if state is None else resuming.load(run, read_state(state), [])


def start_at(run: Run, known: Position, step: int | None, until: int | None) -> Position:
    """The start of `step`, or else the known position."""
    row, stop = known.row if step is None else rows_until(run, step) or 0, rows_until(run, until)
    if stop is not None and stop < row:
        raise ConfigError(f"--until-step {until} lies before the start. Raise it, or give an earlier --from-step.")
    run.prepare()
    return replay(run, list(range(run.lanes)), [known], row) if row else Position(known.epoch)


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
