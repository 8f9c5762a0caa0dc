"""What the Trainer logs about a stream's data."""

from typing import Any

import torch

from streamdata.integrations.huggingface.batches import FittedBatch
from streamdata.integrations.huggingface.checkpoints import StreamCheckpoints
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.integrations.huggingface.source_loss import SourceLoss


class JobMetrics(SourceLoss, StreamCheckpoints):
    """Adds the metrics of all ranks to the entry for the loss.

    They are gathered where the Trainer gathers the loss, and never in `log`, which one rank may call alone.
    """

    _unlogged: dict[str, float] | None = None

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if self._loader and self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            losses = self._trained_by_source.take_means(self.accelerator, "loss") if self._trained_by_source else {}
            self._unlogged = losses | self._loader._gather_metrics()
        return super()._maybe_log_save_evaluate(*arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        logs |= self._unlogged or {}
        self._unlogged = None
        super().log(logs, *arguments, **keywords)


class TokenCounts(StreamLoaders):
    """Takes padding out of the Trainer's and TRL's counts of tokens. A packed batch has no mask to show it."""

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        before = getattr(self, "_total_train_tokens", None)
        loss = super().training_step(model, inputs, *arguments, **keywords)
        if _knows_its_tokens(inputs) and before is not None:  # how TRL has counted depends on its release
            self._total_train_tokens = before + self._over_ranks(inputs.tokens)
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return loss

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if _knows_its_tokens(inputs) and self.args.include_num_input_tokens_seen == "non_padding":
            self.state.num_input_tokens_seen += self._over_ranks(inputs.tokens)
        else:
            super()._track_num_input_tokens(inputs)

    def _over_ranks(self, count: int) -> int:
        total = int(self.accelerator.gather(torch.tensor([count], device=self.args.device)).sum())
        return total * self._layout[1] // int(self.args.world_size)


def _knows_its_tokens(batch: Any) -> bool:
    return isinstance(batch, FittedBatch) and batch.tokens is not None
