"""Which rows are a rank's, and which lanes it must run to get them."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from streamdata.core.errors import ConfigError
from streamdata.core.log import logger
from streamdata.core.options import Options
from streamdata.runtime.run import Run

Tail = Literal["repeat", "pad", "drop"]


class Shard(Options):
    rank: int = Field(0, ge=0)
    world_size: int = Field(1, ge=1)
    tail: Tail = "repeat"

    @model_validator(mode="after")
    def _rank_in_world(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} is not in a world of {self.world_size}; ranks count from 0")
        return self

    def lanes(self, count: int) -> list[int]:
        shared = math.gcd(count, self.world_size)
        return list(range(self.rank % shared, count, shared))


def repeated_work(lanes: int, world_size: int) -> int:
    """How many ranks run each lane."""
    return world_size // math.gcd(lanes, world_size)


def check_batch(run: Run, world_size: int, batch_size: int = 1) -> None:
    if run.length and run.length.global_batch_size % (world_size * batch_size):
        layout = f"{world_size} rank(s)" + (f" with batches of {batch_size}" if batch_size > 1 else "")
        raise ConfigError(
            f"{layout} do not divide the global batch size of {run.length.global_batch_size}, so steps would mix. "
            "Choose a world size and batch_size whose product divides it."
        )


def check_shard(run: Run, shard: Shard) -> None:
    check_batch(run, shard.world_size)
    if shard.tail == "pad" and run.root.kind == "records":
        raise ConfigError("shard: tail='pad' adds rows without labels, so it needs tokens. Use 'repeat' or 'drop'.")
    times = repeated_work(run.lanes, shard.world_size)
    if times > 1 and run.length and shard.rank == 0:
        run.notices.warn(
            f"With {run.lanes} lanes on {shard.world_size} ranks, the data is read and tokenized {times} times over. "
            f"The rows are right. A new run with lanes={math.lcm(run.lanes, shard.world_size)}, or any multiple of "
            f"{shard.world_size}, would do no work twice."
        )
    elif times > 1 and shard.rank == 0:
        logger.info(f"A stream without steps has one lane, so each of the {times} ranks reads all of it.")
