"""Makes the Trainer's loaders from its arguments, for training and evaluation alike."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils.generic import is_flash_attention_requested

from streamdata.core.errors import ConfigError
from streamdata.integrations.batches import Batches, Fields
from streamdata.integrations.trl_options import is_trl
from streamdata.runtime.lanes.sharding import repeated_work
from streamdata.stream import Stream

_Base: Any = object  # stands for the Trainer that the mixin is put before


def holds_streams(given: Any) -> bool:
    return any(isinstance(one, Stream) for one in (given.values() if isinstance(given, Mapping) else [given]))


class StreamLoaders(_Base):  # type: ignore[misc]
    _own_collator: Any = None
    _loss_by_source = False

    @property
    def _layout(self) -> tuple[int, int]:
        """The data-parallel rank and world size."""
        peers = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()  # these ranks share a batch
        return self.args.process_index // peers, self.args.world_size // peers

    def _batches(self, stream: Stream, batch_size: int, **options: Any) -> Batches:
        rows, config = stream._run.program.rows, self._text_config()
        isolated, flash = bool(rows and rows.isolate), bool(config and is_flash_attention_requested(config))
        separable = isolated or bool(rows and rows.strategy == "pad")
        from_arguments = {
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory,
            "prefetch_factor": self.args.dataloader_prefetch_factor,
            "drop_last": self.args.dataloader_drop_last,
            "multiprocessing_context": getattr(self.args, "dataloader_multiprocessing_context", None),
            "source_ids": self._loss_by_source,
            "relay": repeated_work(stream._run.lanes, self._layout[1]) > 1 and self._is_data_parallel_alone(),
            "collate_fn": self._own_collator,
            "padding_free": (isolated and flash) or (separable and getattr(self.args, "padding_free", False)),
        }
        usual = {name: value for name, value in from_arguments.items() if value}
        trl = is_trl(type(self))

        def adapt(batch: Fields) -> None:
            if isolated and flash and len(batch["input_ids"]) > 1:
                raise ConfigError(
                    "FlashAttention keeps packed documents apart only in a batch that is one flat row. Remove the "
                    "data_collator and any padding_free=False, so that it is flattened, or use a batch size of 1."
                )
            if "position_ids" in batch and getattr(config, "use_cache", False):
                batch["use_cache"] = False  # with a cache, transformers does not look for the documents' edges
            if trl and not batch.keys() & {"attention_mask", "position_ids"}:  # TRL counts tokens by one of the two
                batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            if trl and self._own_collator is None and "completion_mask" not in batch:
                _ = batch["labels"]  # TRL would fail on their absence with a TypeError

        adapts = separable or trl  # other batches may be of any type
        return Batches(stream.loader(batch_size, **usual | options), stream, adapt if adapts else lambda _: None)

    def _is_data_parallel_alone(self) -> bool:
        """Whether torch.distributed's default group is the data-parallel one."""
        return dist.is_initialized() and dist.get_world_size() == self._layout[1]

    def _text_config(self) -> Any:
        config = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]
