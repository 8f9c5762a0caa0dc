"""Adds metrics that are gathered from all ranks to the Trainer's entry for the loss."""

from typing import Any

from streamdata.integrations.huggingface.checkpoints import StreamCheckpoints
from streamdata.integrations.huggingface.source_loss import SourceLoss
from streamdata.integrations.metrics import data_metrics


class JobMetrics(SourceLoss, StreamCheckpoints):
    """They are gathered where the Trainer gathers the loss, and never in `log`, which one rank may call alone."""

    _unlogged: dict[str, float] | None = None

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if self._loader and self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            losses = self._trained_by_source.take_means(self.accelerator, "loss") if self._trained_by_source else {}
            self._unlogged = losses | data_metrics(self._loader)
        return super()._maybe_log_save_evaluate(*arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        logs |= self._unlogged or {}
        self._unlogged = None
        super().log(logs, *arguments, **keywords)
