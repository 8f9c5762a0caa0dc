"""All lanes advance in rounds of the same rows, on background threads."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from streamdata.core.background import Prefetch, available_cores
from streamdata.runtime.lanes import LaneRunner, Position, Round
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

# The size of a round sets the overhead and the memory, never the order.
LANE_ROUND_TOKENS = 1 << 18
RANK_ROUND_TOKENS = 1 << 21
LANE_ROUND_ITEMS = 256
_FIRST_ROUND_PART = 64  # rounds start small and double, so that the first batch comes soon
_MOST_THREADS = 4


def rounds(
    run: Run, shard: Shard, position: Position, lanes: list[int], stopped: threading.Event | None = None
) -> Iterator[Round]:
    """The blocks of these lanes, round by round from `position` to the end."""
    per_lane = LANE_ROUND_ITEMS
    if run.packing:
        per_lane = min(LANE_ROUND_TOKENS, RANK_ROUND_TOKENS // len(shard.lanes(run.lanes))) // run.packing.length
    first, size = position.row, max(1, per_lane // _FIRST_ROUND_PART)
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(LaneRunner(run, lane, position, stopped))) for lane in lanes]
        while not runners[0].ended:
            stop = first + -(-size * run.lanes // shard.world_size) * shard.world_size
            if run.steps and first >= (stop := min(stop, run.steps.rows)):
                return
            yield [runner.block(first, stop, shard) for runner in runners]
            first, size = stop, max(1, min(2 * size, per_lane))


def threads_for(lanes: int, processes: int = 1) -> int:
    sharing = processes * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(lanes, _MOST_THREADS, available_cores() // sharing))


def merged(groups: Sequence[Iterator[Round]]) -> Iterator[Round]:
    """Whole rounds, from those of several groups of lanes."""
    for parts in zip(*groups, strict=True):
        yield [block for part in parts for block in part]


@contextmanager
def threaded_rounds(
    run: Run, shard: Shard, position: Position, lanes: list[int] | None = None, *, threads: int = 0, depth: int = 2
) -> Iterator[Iterator[Round]]:
    """`rounds` at most `depth` ahead: by default of all the rank's lanes, on as many threads as it has cores for."""
    lanes = lanes or shard.lanes(run.lanes)
    threads = threads or threads_for(len(lanes))
    with ExitStack() as stack:
        groups = []
        for thread in range(threads):
            stopped = threading.Event()
            group = Prefetch(rounds(run, shard, position, lanes[thread::threads], stopped), depth, stopped)
            groups.append(stack.enter_context(closing(group)))
        yield merged(groups)
