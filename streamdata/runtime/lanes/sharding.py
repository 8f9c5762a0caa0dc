"""Which rows are a rank's, and which lanes it must run to get them."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from streamdata.core.chunks import Chunk, Documents, Rows, join
from streamdata.runtime.program.compile import Program
from streamdata.runtime.program.length import Tail
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options


def blanked(chunk: Chunk, program: Program) -> Chunk:
    """As many rows, with nothing to learn from."""
    if isinstance(chunk, Documents):
        return join([program.root.collator.blank(chunk, program.padding_id).retag(source=-1)] * len(chunk))
    assert isinstance(chunk, Rows)
    return Rows(chunk.pieces.slice(0, 0), np.zeros(len(chunk) + 1, np.int64))


class Shard(Options):
    rank: int = Field(0, ge=0)
    world_size: int = Field(1, ge=1)
    tail: Tail | Literal["short"] = "repeat"  # short, for records to validate on, leaves the last round uneven

    @model_validator(mode="after")
    def _rank_in_world(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} is not in a world of {self.world_size}; ranks count from 0")
        return self

    def lanes(self, count: int) -> list[int]:
        shared = math.gcd(count, self.world_size)
        return list(range(self.rank % shared, count, shared))

    def host_of(self, lane: int, count: int) -> int:
        """Of the ranks that need the lane, the one that runs it under relay. Hosts are spread over the nodes."""
        shared = math.gcd(count, self.world_size)
        return lane * (self.world_size // shared) // count * shared + lane % shared

    def hosted_lanes(self, count: int) -> list[int]:
        return [lane for lane in self.lanes(count) if self.host_of(lane, count) == self.rank]


def repeated_work(lanes: int, world_size: int) -> int:
    """How many ranks run each lane."""
    return world_size // math.gcd(lanes, world_size)


def check_batch(run: Run, world_size: int, batch_size: int = 1) -> None:
    timeline = run.program.timeline
    later = [
        size for step, size in timeline.batch_sizes if timeline.first_step < step < (timeline.end_step or step + 1)
    ]
    for size in (timeline.batch_size(timeline.first_step), *later) if run.length and not run.unread else ():
        if size % (world_size * batch_size):
            layout = f"{world_size} rank(s)" + (f" with batches of {batch_size}" if batch_size > 1 else "")
            raise ConfigError(
                f"{layout} do not divide the global batch size of {size}, so steps would mix. "
                "Choose a world size and batch_size whose product divides it."
            )


def check_shard(run: Run, shard: Shard) -> None:
    check_batch(run, shard.world_size)
    check_tail(run, shard.tail)


def usual_tail(run: Run) -> Literal["repeat", "pad", "short"]:
    """No row of a validation stream may count twice."""
    return "repeat" if not run.validates else "short" if run.root.kind == "records" else "pad"


def check_tail(run: Run, tail: str) -> None:
    if tail == "pad" and run.root.kind == "records":
        raise ConfigError("tail='pad' adds rows without labels, so it needs tokens. Use 'repeat' or 'drop'.")


def warn_of_repeated_work(run: Run, shard: Shard) -> None:
    if (times := repeated_work(run.lanes, shard.world_size)) == 1 or shard.rank:
        return
    if run.length:
        run.notices.warn(
            f"With {run.lanes} lanes on {shard.world_size} ranks, the data is read and tokenized {times} times over. "
            "The rows are right. With loader(relay=True) no work is done twice, and neither is it in a new run with "
            f"lanes={math.lcm(run.lanes, shard.world_size)}, or any multiple of {shard.world_size}."
        )
    else:
        run.notices.warn(
            f"A stream without steps or epochs has one lane, so each of the {times} ranks reads all of it. "
            "The rows are right. With loader(relay=True) it is read once."
        )
