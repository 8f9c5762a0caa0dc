"""Which samples a rank gets, and in what order."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from streamdata.core.keyed import make_key, permutation
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.loading.loader import checked_epoch


class RankSampler(Sampler[int]):
    """Every `world_size`-th sample of an order that the seed and the epoch alone decide.

    The last round is filled up from the start, so all ranks take the same number of steps. A pass that runs to its
    end moves on to the next epoch.
    """

    def __init__(self, size: int, shard: Shard, *, shuffle: bool, seed: int) -> None:
        self._size, self._shard, self._shuffle, self._seed = size, shard, shuffle, seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = checked_epoch(epoch)

    def __len__(self) -> int:
        return -(-self._size // self._shard.world_size)

    def __iter__(self) -> Iterator[int]:
        epoch = self.epoch
        own = (self._shard.rank + np.arange(len(self)) * self._shard.world_size) % max(1, self._size)
        if self._shuffle:
            own = permutation(make_key(self._seed, "samples", epoch), self._size)[own]
        yield from map(int, own)
        self.epoch = epoch + 1
