"""A stream's batches as the Trainer wants them, for training and evaluation alike."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.errors import ConfigError
from streamdata.core.log import warn
from streamdata.runtime.lanes.sharding import Shard, Tail
from streamdata.runtime.loading.loader import Loader
from streamdata.stream import Stream

_Base: Any = object  # stands for the Trainer that the mixin is put before


class Batches:
    """A loader as the Trainer wants it. It is no DataLoader, so accelerate leaves it alone."""

    def __init__(self, loader: Loader, stream: Stream, *, with_mask: bool) -> None:
        self.loader, self.dataset, self.batch_size = loader, stream, loader.batch_size
        self._with_mask, self._first_epoch = with_mask, loader.epoch

    def set_epoch(self, epoch: int) -> None:
        # Where it knows no length, the Trainer counts epochs from 0 again after a resume.
        self.loader.set_epoch(self._first_epoch + epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            if self._with_mask and not batch.keys() & {"attention_mask", "position_ids"}:
                batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            yield batch


class WatchedCollator:
    """Stock collators write labels of their own, which undoes a chat's masks and hides an EOS that is also padding."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate, self._checked = collate, False

    def __call__(self, items: list[Any]) -> Any:
        if self._checked or not all(torch.is_tensor(item.get("labels")) for item in items):
            return self._collate(items)
        self._checked, before = True, sum(_labelled(item["labels"]) for item in items)
        batch = self._collate(items)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if torch.is_tensor(labels) and (after := _labelled(labels)) != before:
            warn(
                f"The data_collator changes what is in the loss: {after} tokens of the first batch, where the stream "
                f"labels {before}. A stream's rows are ready as they are, so unless that is meant, remove it."
            )
        return batch


def _labelled(labels: torch.Tensor) -> int:
    return int((labels != IGNORED_LABEL).sum())


def holds_streams(given: Any) -> bool:
    return any(isinstance(one, Stream) for one in (given.values() if isinstance(given, Mapping) else [given]))


class StreamLoaders(_Base):  # type: ignore[misc]
    _own_collator: Any = None

    def _sharded(self, stream: Stream, tail: Tail) -> Stream:
        peers = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()  # these ranks share a batch
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        shard = stream._shard or Shard(rank=rank, world_size=world_size)
        if (shard.rank, shard.world_size) != (rank, world_size):
            raise ConfigError(
                f"The stream is sharded as rank {shard.rank} of {shard.world_size}, but the Trainer runs as rank "
                f"{rank} of {world_size}. Hand it over without shard()."
            )
        unsharded = copy.copy(stream)
        unsharded._shard = None
        return unsharded.shard(rank, world_size, tail=shard.tail if tail == "repeat" else tail)

    def _loader_for(self, stream: Stream, batch_size: int, **options: Any) -> Loader:
        usual = {
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory,
            "collate_fn": self._own_collator,
        }
        return stream.loader(batch_size, **usual | options)

    def _batches(self, loader: Loader, stream: Stream) -> Batches:
        # TRL counts tokens by one of two fields, and packed rows need neither.
        return Batches(loader, stream, with_mask=any(c.__module__.startswith("trl.") for c in type(self).__mro__))
