"""Finds a position without a state, by running the lanes up to it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import zip_longest

from tqdm import tqdm

from streamdata.core.background import Prefetch
from streamdata.core.log import launched_as
from streamdata.runtime.lanes import LaneRunner, LaneState, Position, rows_before
from streamdata.runtime.rounds import threads_for
from streamdata.runtime.run import Run


def replay(run: Run, lanes: list[int], known: Position, row: int) -> Position:
    """The position at `row`, starting from `known` for each lane that has not passed it."""
    targets = {lane: rows_before(row, lane, run.lanes) for lane in lanes}
    usable = {lane: saved for lane, saved in known.lanes.items() if lane in targets and saved.row <= targets[lane]}
    start, reached = Position(known.epoch, row, usable), dict[int, LaneState]()

    def skip(own: list[int], stopped: threading.Event) -> Iterator[int]:
        for lane in own:
            with closing(LaneRunner(run, lane, start, stopped)) as runner:
                yield from runner.skip_to(row)
                reached[lane] = runner.state()

    total, threads = sum(targets.values()) - sum(saved.row for saved in usable.values()), threads_for(len(lanes))
    hidden = None if launched_as()[0] == 0 else True  # None: shown on a terminal only
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=total, desc="Replaying", unit="row", disable=hidden, leave=False))
        events = [threading.Event() for _ in range(threads)]
        groups = [
            stack.enter_context(closing(Prefetch(skip(lanes[i::threads], e), 64, e))) for i, e in enumerate(events)
        ]
        for amounts in zip_longest(*groups, fillvalue=0):
            bar.update(sum(amounts))
    return Position(known.epoch, row, reached)
