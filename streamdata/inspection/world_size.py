"""`check --world-size`: what a job of that size would cost, worked out from the listing and not from a run."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.core.cursor import chunk_bytes
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.runtime.lanes.sharding import Shard, check_batch, repeated_work
from streamdata.runtime.run import Run
from streamdata.sources.files import LEAST_REQUEST_BYTES, REMOTE_BLOCK_BYTES
from streamdata.sources.read_ahead import WINDOW_BYTES
from streamdata.sources.reader import shrink_in
from streamdata.sources.source import Source

_MOST_LANES_WITHOUT_RELAY = 64
_RANKS_A_LANE = 32  # one core makes about 10 M tokens a second

# Rough sizes, in bytes.
_PROCESS = 150 << 20  # rounds in flight and the tokenizer's word cache, beside Python and torch
_REMOTE_PROCESS = 150 << 20
_CHUNKS_HELD = 3
_WINDOW_OVERHEAD = 1.3
_LISTING_PAGE = 1000


def prediction(run: Run, world_size: int, record_bytes: float) -> dict[str, Any]:
    check_batch(run, world_size)
    shard, times = Shard(world_size=world_size), repeated_work(run.lanes, world_size)
    stages = list(_with_lanes(run.program.root, run.lane(0)))
    sources = list(zip(run.program.sources, (lane for stage, lane in stages if not stage.inputs), strict=True))
    remote = [(source, lane) for source, lane in sources if source.location.catalog.remote]
    lane_bytes = sum(_held_by(stage, lane, record_bytes) for stage, lane in stages)
    process = _PROCESS + _REMOTE_PROCESS * bool(remote)
    own, hosted = len(shard.lanes(run.lanes)), -(-len(shard.lanes(run.lanes)) // times)
    requests = sum(_requests(source, lane) for source, lane in remote)
    lanes = _lanes_for(world_size) if run.length else 1
    return {
        "world_size": world_size,
        "lanes_per_rank": own,
        "times_read": times,
        "lanes_without_repeats": math.lcm(run.lanes, world_size) if run.length else None,
        "memory_bytes": round(process + own * lane_bytes),
        "memory_bytes_with_relay": round(process + hosted * lane_bytes),
        "requests_per_pass": requests * times,
        "requests_per_pass_with_relay": requests,
        "listing_requests": sum(-(-len(source.location.catalog.sizes) // _LISTING_PAGE) for source, _ in remote),
        "recommended": {"lanes": lanes, "relay": repeated_work(lanes, world_size) > 1},
    }


def _lanes_for(world_size: int) -> int:
    """A lane for each rank while those are few. Beyond that, few lanes that relay to equal groups of ranks."""
    if world_size <= _MOST_LANES_WITHOUT_RELAY:
        return -(-8 // world_size) * world_size
    most = max(_MOST_LANES_WITHOUT_RELAY, world_size // _RANKS_A_LANE)
    return next((lanes for lanes in range(most, most // 2, -1) if world_size % lanes == 0), most)


def _with_lanes(stage: Stage, lane: Lane) -> Iterator[tuple[Stage, Lane]]:
    for name, inner in stage.inputs.items():
        yield from _with_lanes(inner, stage.lane_for(name, lane, None))
    yield stage, lane


def _held_by(stage: Stage, lane: Lane, record_bytes: float) -> float:
    if window := getattr(stage, "window", None):
        items, nbytes = window(lane)
        return _WINDOW_OVERHEAD * float(min(items * record_bytes, nbytes))
    return 0.0 if stage.inputs else _CHUNKS_HELD * chunk_bytes(lane)


def _requests(source: Source, lane: Lane) -> int:
    """For one pass by all lanes. Only plain files of lines or tokens are shuffled in small parts."""
    catalog = source.location.catalog
    in_parts = lane.open_units and catalog.name(0).endswith((".jsonl", ".txt", ".bin", ".npy", ".ds"))
    size = max(REMOTE_BLOCK_BYTES // shrink_in(lane), LEAST_REQUEST_BYTES) if in_parts else WINDOW_BYTES
    return int(np.sum(-(-catalog.sizes // size)) + len(catalog.sizes))
