"""Has the Trainer keep isolated documents apart, or refuse at its first batch."""

from collections.abc import Mapping
from typing import Any

from streamdata.integrations.huggingface.batches import FittedBatch
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.integrations.isolation import require_isolation, text_config


class IsolationCheck(StreamLoaders):
    _check_isolation = True
    _forms_checked: frozenset[Any] = frozenset()

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        self._require_isolation(model, inputs)
        return super().training_step(model, inputs, *arguments, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        self._require_isolation(model, inputs)
        return super().prediction_step(model, inputs, *arguments, **keywords)

    def _require_isolation(self, wrapped: Any, batch: Mapping[str, Any]) -> None:
        """Here the model is ready to run, and all ranks come at the same time, as a sharded model needs."""
        if not (self._check_isolation and isinstance(batch, FittedBatch) and batch.is_isolated):
            return
        model = self.accelerator.unwrap_model(self.model)
        config, flat = text_config(model), "cu_seq_lens_q" in batch
        if config is None or (form := (flat, config._attn_implementation)) in self._forms_checked:
            return
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or getattr(model, "_tp_size", None)
        sharded = sharded or getattr(self, "is_distributed_loading_by_transformers", False)
        # Where it can, the trial goes past DDP, the compiler and the user's hooks.
        require_isolation(model, self._prepare_input(dict(batch)), wrapped if sharded else model.forward)
        self._forms_checked |= {form}
