"""Evaluation on a stream: every row counts once, whatever the batches and ranks."""

from collections.abc import Mapping
from typing import Any

import torch

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.loaders import StreamLoaders, holds_streams
from streamdata.integrations.ranks import for_evaluation
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError, did_you_mean


class StreamEvaluation(StreamLoaders):
    _evaluated: torch.Tensor | None = None  # the loss summed over tokens, and their number

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not holds_streams(eval_dataset):
            return super().evaluate(eval_dataset, *arguments, **keywords)
        usual = self.eval_dataset
        self.eval_dataset: Any = eval_dataset  # past any subclass that would prepare the argument
        try:
            return super().evaluate(None, *arguments, **keywords)
        finally:
            self.eval_dataset = usual

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str) and holds_streams(self.eval_dataset):
            names = self.eval_dataset if isinstance(self.eval_dataset, dict) else ()
            if eval_dataset not in names:
                advice = did_you_mean(eval_dataset, names) if names else "It is one stream, so give no name."
                raise ConfigError(f"eval_dataset has no stream named '{eval_dataset}'. {advice}")
        chosen = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        chosen = self.eval_dataset if chosen is None else chosen
        return self._evaluation_batches(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_batches(test_dataset) or super().get_test_dataloader(test_dataset)

    def _evaluation_batches(self, given: Any) -> Batches | None:
        if not isinstance(given, Stream):
            return None
        return self._batches(for_evaluation(given, *self._layout), self.args.eval_batch_size)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """The loss is the mean over all labelled tokens, whatever the batches and ranks."""
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        self._evaluated = totals = torch.zeros(2, dtype=torch.float64)
        compute_metrics = self.compute_metrics
        if compute_metrics and self.args.batch_eval_metrics:  # the Trainer knows the end only of accelerate's loaders
            self.compute_metrics: Any = lambda predictions, **_: compute_metrics(
                predictions, compute_result=dataloader.is_at_last_batch
            )
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._evaluated, self.compute_metrics = None, compute_metrics
        exact = totals.float() if self.args.device.type == "mps" else totals
        loss, tokens = self.accelerator.gather(exact.to(self.args.device)[None]).sum(dim=0).tolist()
        if tokens:
            output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = loss / tokens
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._evaluated is None or "labels" not in inputs:
            return super().prediction_step(model, inputs, *arguments, **keywords)
        labelled = (inputs["labels"] != IGNORED_LABEL).reshape(len(inputs["labels"]), -1)
        tokens = int((labelled[:, 1:] if labelled.shape[1] > 1 and self._shifts_labels else labelled).sum())
        self.gather_function = self._gathering_real_rows(labelled.any(dim=1))
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **keywords)
        if loss is not None and tokens:
            self._evaluated += torch.tensor([float(loss) * tokens, tokens], dtype=torch.float64)
        return loss, logits, labels

    def _gathering_real_rows(self, real: torch.Tensor) -> Any:
        """A gather that puts the ranks' rows back in stream order, without those that only even out the tail."""
        everywhere = self.accelerator.gather(real.to(self.args.device, torch.int32)).bool()
        order = torch.arange(len(everywhere), device=everywhere.device).view(-1, len(real)).T.flatten()
        order = order[everywhere[order]]

        def gather(values: Any) -> Any:
            if isinstance(values, list | tuple):
                return type(values)(map(gather, values))
            if isinstance(values, Mapping):
                return {name: gather(value) for name, value in values.items()}
            gathered = self.accelerator.gather(values)
            return gathered[order] if torch.is_tensor(gathered) and len(gathered) == len(everywhere) else gathered

        return gather

    def _get_num_items_in_batch(self, *arguments: Any, **keywords: Any) -> Any:
        # Without it, a model's loss is the plain mean over the batch, which `prediction_step` can weigh.
        return None if self._evaluated is not None else super()._get_num_items_in_batch(*arguments, **keywords)
