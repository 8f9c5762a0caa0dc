"""Puts a stream where a framework's process stands: at its rank."""

import copy
from dataclasses import replace
from weakref import WeakKeyDictionary

from streamdata.runtime.program.length import Epochs, Tail
from streamdata.runtime.run import Run
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError

_padded: WeakKeyDictionary[Run, Run] = WeakKeyDictionary()  # so that later evaluations keep the count and the rows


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
    """Ranks and last steps are evened out with rows that have no labels, so that no row counts twice."""
    length, tokenized = stream._run.length, stream._run.root.kind != "records"
    if tokenized and isinstance(length, Epochs) and length.tail != "pad":
        if "tail" in length.model_fields_set:
            message = f"Evaluating with tail='{length.tail}' miscounts the rows of an uneven last step. Use tail='pad'."
            stream._run.notices.warn(message)
        else:
            stream, run = copy.copy(stream), stream._run
            stream._run = _padded.setdefault(run, replace(run, length=length.model_copy(update={"tail": "pad"})))
    tail = "pad" if tokenized else tail_of(stream)
    sharded = unsharded(stream, rank, world_size).shard(rank, world_size, tail=tail)
    sharded._is_evaluated_on = True
    return sharded
