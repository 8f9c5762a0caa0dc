"""Samples to padded batches, and a `DataLoader` of those."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch.utils.data import DataLoader, IterableDataset

from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.setup import DEFAULT_SEED
from streamdata.support.errors import ConfigError, DataError
from streamdata.support.log import Notices, launched_as
from streamdata.support.options import Options
from streamdata.tokenization.chat.tool_conversations import LengthOptions, Truncate, kept_ranges
from streamdata.trm.sampler import RankSampler

_SEQUENCES = ("input_ids", "attention_mask", "role_ids")
_LABELS = ("decision_label", "tool_name_label")


class _CollatorOptions(LengthOptions):
    pad_token_id: int = Field(ge=0)


class _LoaderOptions(Options):
    batch_size: int = Field(ge=1)
    shuffle: bool
    num_workers: int = Field(ge=0)
    seed: int


class TRMCollator:
    """Pads on the right to the batch's longest sample. One beyond `max_seq_len` is cut as the tokenizer would."""

    def __init__(self, pad_token_id: int = 0, max_seq_len: int | None = 2048, *, truncate: Truncate = "left") -> None:
        given = {"pad_token_id": pad_token_id, "max_seq_len": max_seq_len, "truncate": truncate}
        options = _CollatorOptions.checked("TRMCollator", given)
        self.pad_token_id, self.max_seq_len, self.truncate = options.pad_token_id, options.max_seq_len, options.truncate
        self.num_truncated = 0  # in this process
        self._notices = Notices()

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if not samples:
            raise DataError("TRMCollator: the batch is empty. Give it at least one sample.")
        try:
            columns = {name: [sample[name] for sample in samples] for name in (*_SEQUENCES, *_LABELS)}
        except KeyError as error:
            remedy = "Collate the samples of TRMToolCallingDataset or tool_calls."
            raise DataError(f"TRMCollator: a sample has no {error}. {remedy}") from None
        lengths = [len(ids) for ids in columns["input_ids"]]
        width = min(max(lengths), self.max_seq_len or max(lengths))
        if cut := sum(length > width for length in lengths):
            self.num_truncated += cut
            self._notices.warn(f"TRMCollator truncates samples longer than its max_seq_len={self.max_seq_len}.")
        batch = {}
        for name in _SEQUENCES:
            padded = np.full((len(samples), width), self.pad_token_id if name == "input_ids" else 0, dtype=np.int64)
            for row, given in zip(padded, columns[name], strict=True):
                values = given.numpy() if isinstance(given, torch.Tensor) else np.asarray(given)
                if len(values) > width:
                    values = np.concatenate([values[part] for part in kept_ranges(len(values), width, self.truncate)])
                row[: len(values)] = values
            batch[name] = torch.from_numpy(padded)
        return batch | {f"{name}s": torch.tensor(list(map(int, columns[name]))) for name in _LABELS}


def create_dataloader(
    dataset: Any,
    batch_size: int = 32,
    shuffle: bool = True,
    num_workers: int = 0,
    pad_token_id: int = 0,
    *,
    max_seq_len: int | None = None,
    seed: int = DEFAULT_SEED,
    rank: int | None = None,
    world_size: int | None = None,
    **options: Any,
) -> DataLoader[Any]:
    """Batches of this rank's share of the dataset. Further options, such as `drop_last`, go to `DataLoader`.

    Without `rank` and `world_size` they come from torch.distributed or torchrun's environment. Each full pass has a
    new order; `loader.sampler.set_epoch(n)` chooses one.
    """
    if isinstance(dataset, IterableDataset):
        raise ConfigError("create_dataloader needs a dataset with indexing. For a stream, use stream.loader().")
    if (rank is None) != (world_size is None):
        raise ConfigError("create_dataloader: give both rank and world_size, or neither to ask torch.distributed.")
    if rank is None:
        rank, world_size = launched_as()
    shard = Shard.checked("create_dataloader", {"rank": rank, "world_size": world_size})
    given = {"batch_size": batch_size, "shuffle": shuffle, "num_workers": num_workers, "seed": seed}
    checked = _LoaderOptions.checked("create_dataloader", given)
    defaults: dict[str, Any] = {
        "sampler": RankSampler(len(dataset), shard, shuffle=checked.shuffle, seed=checked.seed),
        "collate_fn": TRMCollator(pad_token_id, max_seq_len, truncate=getattr(dataset, "truncate", "left")),
        "generator": torch.Generator().manual_seed(checked.seed % (1 << 63)),  # leaves the model's randomness alone
    }
    return DataLoader(dataset, checked.batch_size, num_workers=checked.num_workers, **(defaults | options))
