"""Finds a position without its state, by running the lanes from the nearest bookmark or known position."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import zip_longest

from streamdata.runtime.lanes.blocks import Block, BlockMaker, Position
from streamdata.runtime.lanes.rounds import on_threads
from streamdata.runtime.run import Run
from streamdata.support.log import progress_bar


def replay(run: Run, lanes: list[int], known: Sequence[Position], row: int) -> Position:
    """The position at `row`, in the epoch of the first of the `known` ones."""
    run.prepare()
    epoch, blocks = known[0].epoch, []
    usable = sorted(
        (place for place in known if place.row <= row and place.epoch == epoch), key=lambda place: place.row
    )
    states = {lane: state for position in usable for lane, state in position.states().items()}
    done, total = 0, (row - (usable[-1].row if usable else 0)) * len(lanes) // run.lanes

    def go(lanes_of_thread: list[int], stopped: threading.Event) -> Iterator[int]:
        for lane in lanes_of_thread:
            with closing(BlockMaker(run, lane, epoch, states.get(lane), stopped)) as maker:
                yield from maker.span.go_to(row)
                blocks.append(Block(lane, maker.span.read(row, row)[1]))

    with progress_bar("Replaying") as progress, on_threads(go, lanes, depth=64) as groups:
        for amounts in zip_longest(*groups, fillvalue=0):
            progress(done := min(total, done + sum(amounts)), total)
    blocks.sort(key=lambda block: block.lane)
    return Position(epoch, row, blocks=blocks, earlier_epochs=known[0].earlier_epochs)
