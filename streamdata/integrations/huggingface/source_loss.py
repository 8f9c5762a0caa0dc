"""The loss of each source, taken from the forward pass that the Trainer makes anyway."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.support.errors import ConfigError

_TOKENS_AT_ONCE = 1024  # so that no second copy of all the logits is made


class SourceTotals:
    """Each source's summed loss and number of labelled tokens. A token counts for its own source, not its context's."""

    def __init__(self, names: list[str], device: torch.device, *, shift: int) -> None:
        self._names, self._shift = names, shift
        exact = torch.float32 if device.type == "mps" else torch.float64
        self._totals = torch.zeros(len(names), 2, dtype=exact, device=device)

    @contextmanager
    def watching(self, model: torch.nn.Module, batch: Any) -> Iterator[None]:
        """Takes `source_ids` out of the batch, and adds the loss of the model's first forward pass."""
        if missing := [name for name in ("labels", "source_ids") if name not in batch]:
            raise ConfigError(
                f"loss_by_source needs '{missing[0]}' in each batch. End the stream with pack or pad, and remove "
                "any data_collator that leaves it out. For DPO, remove loss_by_source."
            )
        fields = (batch["labels"], batch.pop("source_ids"))
        labels, sources = (field[:, self._shift :].to(self._totals.device) for field in fields)

        def add(_: Any, __: Any, outputs: Any) -> None:
            hook.remove()
            labelled = labels != IGNORED_LABEL
            losses = _token_losses(outputs, labels, self._shift).to(self._totals) * labelled
            self._totals.index_add_(
                0, sources.clamp(min=0).flatten(), torch.stack([losses, labelled], -1).flatten(0, 1)
            )

        with model.register_forward_hook(add) as hook:
            yield

    def take_means(self, accelerator: Any, prefix: str) -> dict[str, float]:
        """Over all ranks, which must all call this. The totals start again."""
        totals = accelerator.gather(self._totals[None]).sum(dim=0).tolist()
        self._totals.zero_()
        return {f"{prefix}/{name}": loss / n for name, (loss, n) in zip(self._names, totals, strict=True) if n}


@torch.no_grad()
def _token_losses(outputs: Any, labels: torch.Tensor, shift: int) -> torch.Tensor:
    named = outputs if isinstance(outputs, Mapping) else {}
    if (log_probs := named.get("log_probs")) is not None and log_probs.shape == labels.shape:  # TRL's fused head
        return -torch.as_tensor(log_probs)
    logits = named.get("logits")
    if logits is None or logits.shape[:-1] != (len(labels), labels.shape[1] + shift):
        raise ConfigError(
            "loss_by_source needs the model's `logits` for every token, and a fused loss or context parallelism "
            "withholds them. Turn that off, or remove loss_by_source."
        )
    losses = [
        torch.nn.functional.cross_entropy(part.float(), targets.to(part.device), reduction="none")
        for row, row_labels in zip(logits[:, : labels.shape[1]], labels, strict=True)
        for part, targets in zip(row.split(_TOKENS_AT_ONCE), row_labels.split(_TOKENS_AT_ONCE), strict=True)
    ]
    return torch.cat(losses).view(labels.shape)


class SourceLoss(StreamLoaders):
    _trained_by_source: SourceTotals | None = None
    _evaluated_by_source: SourceTotals | None = None

    def _totals_for(self, batches: Any) -> SourceTotals | None:
        if not (self._loss_by_source and isinstance(batches, Batches)):
            return None
        return SourceTotals(batches.loader.source_names, self.args.device, shift=int(self._shifts_labels))

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        with _watching(self._trained_by_source, model, inputs):
            return super().training_step(model, inputs, *arguments, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        with _watching(self._evaluated_by_source, model, inputs):
            return super().prediction_step(model, inputs, *arguments, **keywords)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        self._evaluated_by_source = totals = self._totals_for(dataloader)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._evaluated_by_source = None
        if totals:
            prefix = keywords.get("metric_key_prefix", "eval")
            output.metrics.update(totals.take_means(self.accelerator, f"{prefix}_loss"))
        return output


def _watching(totals: SourceTotals | None, model: Any, batch: Any) -> AbstractContextManager[None]:
    return totals.watching(model, batch) if totals else nullcontext()
