"""Puts a stream where a framework's process stands: at its rank."""

import copy

from streamdata.runtime.program.length import Tail
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError


def unsharded(stream: Stream, rank: int, world_size: int) -> Stream:
    if (shard := stream._shard) and (shard.rank, shard.world_size) != (rank, world_size):
        raise ConfigError(
            f"The stream is sharded as rank {shard.rank} of {shard.world_size}, but the trainer runs as rank "
            f"{rank} of {world_size}. Hand it over without shard()."
        )
    whole = copy.copy(stream)
    whole._shard = None
    return whole


def tail_of(stream: Stream) -> Tail | None:
    return stream._shard.tail if stream._shard and stream._shard.tail != "short" else None


def for_training(stream: Stream, rank: int, world_size: int) -> Stream:
    return unsharded(stream, rank, world_size).shard(rank, world_size, tail=tail_of(stream))


def for_evaluation(stream: Stream, rank: int, world_size: int) -> Stream:
    """Ranks are evened out with rows that have no labels, so that no row counts twice."""
    tail = tail_of(stream) if stream._run.root.kind == "records" else "pad"
    sharded = unsharded(stream, rank, world_size).shard(rank, world_size, tail=tail)
    sharded._is_evaluated_on = True
    return sharded
