"""Makes the Trainer's loaders from its arguments, for training and evaluation alike."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils.generic import is_flash_attention_requested

from streamdata.integrations.huggingface.batches import Batches, FittedBatch, WatchedCollator, pad_to_multiple
from streamdata.integrations.huggingface.trl_options import is_trl
from streamdata.integrations.isolation import needs_flat_batches, text_config
from streamdata.runtime.lanes.sharding import repeated_work
from streamdata.runtime.loading.batches import document_edges
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError

_Base: Any = object  # stands for the Trainer that the mixin is put before


def holds_streams(given: Any) -> bool:
    return any(isinstance(data, Stream) for data in (given.values() if isinstance(given, Mapping) else [given]))


class StreamLoaders(_Base):  # type: ignore[misc]
    _own_collator: Any = None
    _loss_by_source = False
    _pads_packed_rows = False  # TRL pads by default to bound the number of shapes, and these rows have only one

    @property
    def _layout(self) -> tuple[int, int]:
        """The data-parallel rank and world size."""
        peers = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()  # these ranks share a batch
        return self.args.process_index // peers, self.args.world_size // peers

    def _batches(self, stream: Stream, batch_size: int, **options: Any) -> Batches:
        rows, config = stream._run.program.rows, text_config(self.model)
        isolated, flash = bool(rows and rows.isolate), bool(config and is_flash_attention_requested(config))
        separable = isolated or bool(rows and rows.strategy == "pad")
        needs_flat = isolated and (flash or needs_flat_batches(config))
        has_prompts = any(map(stream._run.root.has, ("chat", "tool_calls")))
        unused = self._unused_columns(stream)
        collator = self._own_collator and WatchedCollator(self._own_collator, unused, has_prompts=has_prompts)
        from_arguments = {
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory,
            "prefetch_factor": self.args.dataloader_prefetch_factor,
            "drop_last": self.args.dataloader_drop_last,
            "multiprocessing_context": getattr(self.args, "dataloader_multiprocessing_context", None),
            "source_ids": self._loss_by_source,
            "relay": repeated_work(stream._run.lanes, self._layout[1]) > 1 and self._is_data_parallel_alone(),
            "collate_fn": collator,
            "padding_free": needs_flat or (separable and getattr(self.args, "padding_free", False)),
        }
        options = {name: value for name, value in from_arguments.items() if value} | options
        flat = bool(options.get("padding_free") and not options.get("collate_fn"))
        self._require_whole_rows(isolated=isolated, flat=flat)
        trl, varies = is_trl(type(self)), flat or not rows or rows.strategy == "pad"
        multiple = getattr(self.args, "pad_to_multiple_of", None) if varies or self._pads_packed_rows else None

        def adapt(batch: Any) -> Any:
            for name in unused if isinstance(batch, dict) else ():
                batch.pop(name, None)
            if isolated or flat:
                batch = _isolated(batch, config, needs_one_row=needs_flat)
            if trl and not batch.keys() & {"attention_mask", "position_ids"}:  # TRL counts tokens by one of the two
                batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            if trl and not options.get("collate_fn"):
                if "completion_mask" not in batch:
                    _ = batch["labels"]  # TRL would fail on their absence with a TypeError
                if isinstance(multiple, int):
                    pad_to_multiple(batch, multiple, stream._run.program.padding_id)
            return batch

        return Batches(stream.loader(batch_size, **options), stream, adapt)

    def _unused_columns(self, stream: Stream) -> set[str]:
        """The kept columns that the model does not take, unless `remove_unused_columns` is off."""
        if not (kept := stream._run.program.kept_columns) or not self.args.remove_unused_columns:
            return set()
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # below an adapter
        return set(kept) - set(inspect.signature(model.forward).parameters) - set(self.label_names)

    def _require_whole_rows(self, *, isolated: bool, flat: bool) -> None:
        if (isolated or flat) and self.get_cp_size() > 1:
            raise ConfigError(
                "Context parallelism attends over a whole row, so its documents would see each other. Turn it off, "
                "or remove isolate and padding_free."
            )
        if flat and self.args.n_gpu > 1:
            raise ConfigError(
                "nn.DataParallel would cut the document edges of a flat batch apart. Start one process for each GPU, "
                "with torchrun or accelerate launch."
            )

    @property
    def _shifts_labels(self) -> bool:
        """Whether the logits at a token are for the next one, as in a causal model."""
        masked = any(type(module).__name__.endswith("ForMaskedLM") for module in self.model.modules())
        return not masked and not getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)

    def _is_data_parallel_alone(self) -> bool:
        """Whether torch.distributed's default group is the data-parallel one."""
        return dist.is_initialized() and dist.get_world_size() == self._layout[1]


def _isolated(made: Any, config: Any, *, needs_one_row: bool) -> Any:
    """The batch as the model needs it to keep its documents apart, whatever a data_collator has done."""
    if not isinstance(made, Mapping):
        return made
    batch = FittedBatch(made)
    batch.pop("use_cache", None)
    if "cu_seq_lens_q" not in batch and not needs_one_row:
        batch.pop("seq_idx", None)  # the model has no use for it, and may not take it
    if config is None:
        return batch
    if needs_one_row and len(batch["input_ids"]) > 1:
        raise ConfigError(
            "This model's attention or recurrent layers keep packed documents apart only in a batch that is one flat "
            "row. Remove the data_collator and any padding_free=False, which prevent that, or use a batch size of 1."
        )
    if "attention_mask" in batch and batch["attention_mask"].ndim > 2:
        return batch  # the data_collator draws the edges itself
    if "position_ids" not in batch or not batch.pop("attention_mask", torch.ones(())).all():
        raise ConfigError(
            "Isolated documents need their position_ids and no attention_mask, and the data_collator changes that. "
            "Remove it."
        )
    if needs_one_row:
        batch |= document_edges(batch["position_ids"])
    batch["use_cache"], batch.is_isolated = False, True
    return batch
