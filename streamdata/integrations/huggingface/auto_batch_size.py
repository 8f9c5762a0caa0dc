"""`auto_find_batch_size` on a stream: smaller batches and more of them, so that a step keeps its rows."""

from typing import Any

from accelerate.utils.memory import should_reduce_batch_size

from streamdata.integrations.huggingface.checkpoints import StreamCheckpoints
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError


class AutoBatchSize(StreamCheckpoints):
    _too_large: int | None = None  # the last batch size that ran out of memory
    _retry_from: str | None = None

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        self._too_large = self._retry_from = None
        return super().train(*arguments, **keywords)

    def _inner_training_loop(self, batch_size: int | None = None, *arguments: Any, **keywords: Any) -> Any:
        args = self.args
        if not (args.auto_find_batch_size and isinstance(self.train_dataset, Stream) and batch_size):
            return super()._inner_training_loop(batch_size, *arguments, **keywords)
        if self.is_deepspeed_enabled:
            raise ConfigError(
                "DeepSpeed fixes the gradient accumulation, so with auto_find_batch_size a step would lose rows. "
                "Remove it, and lower the batch size and raise gradient_accumulation_steps yourself."
            )
        given, accumulation = args.train_batch_size, args.gradient_accumulation_steps
        most = min(batch_size, (self._too_large or batch_size + 1) - 1)
        if not most:
            raise RuntimeError("No executable batch size found: even a batch of one row runs out of memory.")
        size = max(divisor for divisor in range(1, most + 1) if given % divisor == 0)
        args.gradient_accumulation_steps = accumulation * given // size
        keywords |= {"resume_from_checkpoint": self._retry_from} if self._retry_from else {}
        try:
            return super()._inner_training_loop(size, *arguments, **keywords)
        except Exception as error:
            if should_reduce_batch_size(error):
                self._too_large = size
                self._keep_finished_steps(keywords.get("trial"))
            raise
        finally:
            self._train_batch_size, args.gradient_accumulation_steps = given, accumulation

    def _keep_finished_steps(self, trial: Any) -> None:
        """The Trainer would start the data and the schedule again, on weights that have had those steps."""
        if self.state.global_step > self._first_global_step:
            self.model.zero_grad()
            self._save_checkpoint(self.model_wrapped, trial)
            self.accelerator.wait_for_everyone()
            self._retry_from = str(self._checkpoint_folder(trial))
