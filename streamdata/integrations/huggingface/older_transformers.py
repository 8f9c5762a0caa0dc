"""Mends two faults of the Trainer of transformers 5.6, so that a stream trains and resumes alike on every release."""

import functools
from typing import Any

import torch
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.stream import Stream

_Base: Any = object  # stands for the Trainer that the mixin is put before
_AFTER_TORCHS_CPU_LOADER = 11  # its priority is 10


class OlderTransformers(_Base):  # type: ignore[misc]
    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """It counts each row's first label, which nothing predicts, and so makes the loss and gradients too small."""
        if not hasattr(self, "_loss_shifts_labels") and self._predicts_next_tokens_of_a_stream():
            batch_samples = [_without_first_labels(batch) for batch in batch_samples]
        return super()._get_num_items_in_batch(batch_samples, device)

    def _predicts_next_tokens_of_a_stream(self) -> bool:
        return (
            isinstance(self.train_dataset, Stream)
            and LOSS_MAPPING.get(getattr(self.model, "loss_type", "")) is ForCausalLMLoss
            and not getattr(self.model.config, "is_encoder_decoder", False)
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several CPU ranks it loads onto "cpu:0", a name that torch.load does not know."""
        if checkpoint is not None and str(self.args.device).startswith("cpu:"):
            _teach_torch_numbered_cpus()
        super()._load_optimizer_and_scheduler(checkpoint)


def _without_first_labels(batch: Any) -> Any:
    if "labels" not in batch:
        return batch
    labels = batch["labels"].clone()
    labels[..., 0] = IGNORED_LABEL
    return {**batch, "labels": labels}


@functools.cache
def _teach_torch_numbered_cpus() -> None:
    torch.serialization.register_package(
        _AFTER_TORCHS_CPU_LOADER, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
