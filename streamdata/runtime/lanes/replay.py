"""Finds a position without a state, by running the lanes up to it."""

import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest

from streamdata.core.log import progress_bar
from streamdata.runtime.lanes.blocks import Block, BlockMaker, Position
from streamdata.runtime.lanes.rounds import on_threads
from streamdata.runtime.run import Run


def replay(run: Run, lanes: list[int], known: Position, row: int) -> Position:
    """The position at `row`, starting from `known` for each lane that has not passed it."""
    targets = {lane: run.timeline.lane_row(row, lane) for lane in lanes}
    usable = {lane: s for lane, s in known.states(run.timeline).items() if s.row <= targets.get(lane, -1)}
    blocks, done = [], sum(state.row for state in usable.values())

    def skip(own: list[int], stopped: threading.Event) -> Iterator[int]:
        for lane in own:
            with closing(BlockMaker(run, lane, Position(known.epoch, row, usable), stopped)) as maker:
                yield from maker.skip_to(row)
                blocks.append(Block(lane, maker.runner.measure()))

    with progress_bar("Replaying") as progress, on_threads(skip, lanes, depth=64) as groups:
        for amounts in zip_longest(*groups, fillvalue=0):
            progress(done := done + sum(amounts), sum(targets.values()))
    return Position(known.epoch, row, blocks=blocks)
