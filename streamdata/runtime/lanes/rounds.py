"""All lanes advance in rounds of the same rows, on background threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from streamdata.runtime.lanes.blocks import BlockMaker, Position, Round
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.lanes.stage_clock import StageClock
from streamdata.runtime.run import Run
from streamdata.support.threads import Prefetch, available_cores, this_thread

# The size of a round sets the overhead and the memory, never the order.
LANE_ROUND_TOKENS = 1 << 18
RANK_ROUND_TOKENS = 1 << 21
LANE_ROUND_ITEMS = 256
_FIRST_ROUND_PART = 64  # rounds start small and double, so that the first batch comes soon
_MOST_THREADS = 4

T = TypeVar("T")


class Job(NamedTuple):
    """Some of a rank's lanes, from a position on."""

    run: Run
    shards: list[Shard]  # the ranks that it makes blocks for: its own, or under relay all that need these lanes
    start: Position
    lanes: list[int]
    depth: int  # how many rounds to keep ready
    processes: int = 1  # of this rank, which share its cores


def _rounds(job: Job, lanes: list[int], stopped: threading.Event) -> Iterator[Round]:
    run, shard, end = job.run, job.shards[0], job.run.timeline.rows
    per_lane = LANE_ROUND_ITEMS
    if run.program.rows:
        per_lane = min(LANE_ROUND_TOKENS, RANK_ROUND_TOKENS // len(shard.lanes(run.lanes))) // run.program.rows.length
    first, size = job.start.row, max(1, per_lane // _FIRST_ROUND_PART)
    states = job.start.states()
    clock = this_thread.stage_clock = StageClock(run.program.root)
    with ExitStack() as stack:
        makers = [
            stack.enter_context(closing(BlockMaker(run, n, job.start.epoch, states.get(n), stopped))) for n in lanes
        ]
        while not makers[0].ended and (end is None or first < end):
            stop = first + -(-size * run.lanes // shard.world_size) * shard.world_size
            stop = min(stop, run.timeline.next_break(first) or stop)
            timed = ((maker.blocks(first, stop, job.shards), clock.take()) for maker in makers)
            yield [block._replace(stage_seconds=seconds) for blocks, seconds in timed for block in blocks]
            first, size = stop, max(1, min(2 * size, per_lane))


@contextmanager
def on_threads(
    work: Callable[[list[int], threading.Event], Iterator[T]], lanes: list[int], *, depth: int, processes: int = 1
) -> Iterator[list[Iterator[T]]]:
    """Deals the lanes to as many threads as this process has cores for."""
    sharing = processes * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    events = [threading.Event() for _ in range(max(1, min(len(lanes), _MOST_THREADS, available_cores() // sharing)))]
    with ExitStack() as stack:
        groups = (Prefetch(work(lanes[i :: len(events)], event), depth, event) for i, event in enumerate(events))
        yield [stack.enter_context(closing(group)) for group in groups]


def merged(groups: Sequence[Iterator[Round]]) -> Iterator[Round]:
    """Whole rounds, from those of several groups of lanes."""
    for parts in zip(*groups, strict=True):
        yield [block for part in parts for block in part]


@contextmanager
def threaded_rounds(job: Job) -> Iterator[Iterator[Round]]:
    with on_threads(partial(_rounds, job), job.lanes, depth=job.depth, processes=job.processes) as groups:
        yield merged(groups)
