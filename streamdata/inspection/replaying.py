"""A whole run as one rank would receive it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from streamdata.core.errors import ConfigError
from streamdata.insertion.overwrite import Written
from streamdata.runtime.feed import Feed
from streamdata.runtime.lanes import Position
from streamdata.runtime.rounds import threaded_rounds
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

Progress = Callable[[float, float | None], None]  # how much is done, and out of how much if that is known

_ROWS_AT_ONCE = 256


class Stretch(NamedTuple):
    first: int  # the absolute number of its first row
    content: Any
    written: list[Written]


def replay_all(run: Run, progress: Progress, *, epoch: int = 0, rows: int | None = None) -> Iterator[Stretch]:
    """The run's rows in order, or its first `rows`."""
    run.prepare()
    rows = run.steps.rows if rows is None and run.steps else rows
    start, done = Position(epoch), 0
    with threaded_rounds(run, Shard(), start) as rounds:
        feed = Feed(run, Shard(), start, rounds)
        while (content := feed.take(_ROWS_AT_ONCE if rows is None else min(_ROWS_AT_ONCE, rows - done))) is not None:
            yield Stretch(run.first_row + done, content, feed.written)
            done += len(content)
            progress(done, rows)


def rows_until(run: Run, step: int | None) -> int | None:
    """How many rows come before this step."""
    if step is None:
        return None
    if run.steps is None:
        raise ConfigError("This stream has no steps. Add training to the config, or leave out the step.")
    first, last = run.steps.step_offset, run.steps.step_offset + run.steps.num_steps
    if not first <= step <= last:
        raise ConfigError(
            f"Step {step} is outside the run, which has steps {first} to {last - 1}. Choose one of those."
        )
    return (step - first) * run.steps.global_batch_size


def require_rows(run: Run, command: str) -> int:
    if run.packing is None:
        raise ConfigError(f"{command} works on rows, and this stream has none. Add tokenize, and pack or pad.")
    return run.packing.length
