"""What TRL's DPOTrainer needs of a stream of preference pairs."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError


def stand_in_for_pairs(streams: Mapping[str, Any], args: Any) -> dict[str, Any] | None:
    """Columns that the trainer can prepare in place of these streams, if they hold pairs."""
    given = [
        stream for value in streams.values() for stream in (value.values() if isinstance(value, Mapping) else [value])
    ]
    if not any(map(_holds_pairs, given)):
        return None
    if getattr(args, "precompute_ref_log_probs", False):
        raise ConfigError("precompute_ref_log_probs needs all pairs at once, which a stream does not hold. Remove it.")
    return {"prompt": ["a"], "chosen": [" b"], "rejected": [" c"]}


def _holds_pairs(given: Any) -> bool:
    return isinstance(given, Stream) and given._run.root.has("preferences")


class PairEvaluation(StreamLoaders):
    _pair_totals: list[float] | None = None  # the loss summed over pairs, and their number

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """The loss is the mean over all pairs, whatever the batches and ranks."""
        if not isinstance(dataloader, Batches) or not _holds_pairs(dataloader.dataset):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        self._pair_totals = totals = [0.0, 0.0]
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._pair_totals = None
        loss, pairs = self.accelerator.gather(torch.tensor([totals], device=self.args.device)).sum(dim=0).tolist()
        if pairs:
            output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = loss / pairs
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        result = super().prediction_step(model, inputs, *arguments, **keywords)
        if self._pair_totals is None or result[0] is None:
            return result
        chosen, rejected = inputs["completion_mask"].any(dim=1).chunk(2)
        pairs, real = len(chosen), int((chosen | rejected).sum())
        total = float(result[0]) * pairs
        # The blank pair that evens out the ranks is a batch's last, and has a loss too. All ranks must step together.
        if self.accelerator.gather(torch.tensor([pairs - real], device=self.args.device)).any():
            last = {name: rows[pairs - 1 :: pairs] for name, rows in inputs.items()}
            blank = float(super().prediction_step(model, last, *arguments, **keywords)[0])
            total -= (pairs - real) * (blank if math.isfinite(blank) else total / pairs)
        if real:
            self._pair_totals[0] += total
            self._pair_totals[1] += real
        return result
