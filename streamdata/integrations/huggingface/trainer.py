"""transformers' Trainer on streams: sharded once, and resumed without replay."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, cast

import datasets
import transformers

from streamdata.integrations.huggingface import trl_options
from streamdata.integrations.huggingface.auto_batch_size import AutoBatchSize
from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.checkpoints import agree_on_jit_checkpoints, as_in_checkpoint
from streamdata.integrations.huggingface.evaluation import StreamEvaluation
from streamdata.integrations.huggingface.isolation_check import IsolationCheck
from streamdata.integrations.huggingface.loaders import holds_streams
from streamdata.integrations.huggingface.metrics import JobMetrics, TokenCounts
from streamdata.integrations.huggingface.older_transformers import OlderTransformers
from streamdata.integrations.huggingface.preferences import PairEvaluation, stand_in_for_pairs
from streamdata.integrations.huggingface.schedule import StreamPacing
from streamdata.integrations.ranks import for_training, tail_of, unsharded
from streamdata.runtime.program.length import Steps
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn


class TrainerMixin(
    IsolationCheck,
    TokenCounts,
    JobMetrics,
    PairEvaluation,
    StreamEvaluation,
    AutoBatchSize,
    StreamPacing,
    OlderTransformers,
):
    """Put it first among the bases of a subclass of `transformers.Trainer`, to give that what `sd.Trainer` has.

    It adds the arguments `loader_options`, `loss_by_source` and `check_isolation`, which `sd.Trainer` describes.

    Example:
        class SFT(sd.TrainerMixin, trl.SFTTrainer):
            pass

        SFT(model, arguments, train_dataset=chats.pack(4096).epochs(2, global_batch_size=64)).train()
    """

    def __init__(
        self,
        *arguments: Any,
        loader_options: Mapping[str, Any] | None = None,
        loss_by_source: bool = False,
        check_isolation: bool = True,
        **keywords: Any,
    ) -> None:
        names = inspect.signature(super().__init__).parameters
        keywords = dict(zip(names, arguments, strict=False)) | keywords
        given = {key: keywords[key] for key in ("train_dataset", "eval_dataset") if keywords.get(key) is not None}
        streams = {key: data for key, data in given.items() if holds_streams(data)}
        if streams:
            trl_options.require_trainer_of_tokens(type(self))
        self._pads_packed_rows = isinstance(getattr(keywords.get("args"), "pad_to_multiple_of", None), int)
        if "train_dataset" in streams and trl_options.is_trl(type(self)) and (args := keywords.get("args")):
            trl_options.warn_of_replaced(args, keywords, streams["train_dataset"])
            if streams.keys() == given.keys():
                keywords["args"] = trl_options.for_streams_alone(args)
        self._start_with_stand_ins(keywords, streams)
        self._loader_options = dict(loader_options or {})
        self._loss_by_source = loss_by_source or bool(self._loader_options.get("source_ids"))
        self._own_collator = keywords.get("data_collator")
        self._check_isolation = check_isolation
        self._steps_taken_from_stream: int | None = None
        if "train_dataset" in streams:
            self._check_arguments(streams["train_dataset"])
            agree_on_jit_checkpoints(self.callback_handler.callbacks)

    def _start_with_stand_ins(self, keywords: dict[str, Any], streams: dict[str, Any]) -> None:
        """Subclasses check and tokenize their data sets, and a stream is ready as it is."""
        stand_in = stand_in_for_pairs(streams, keywords.get("args")) or {"input_ids": [[0, 0]], "labels": [[0, 0]]}
        try:
            super().__init__(**keywords | {key: datasets.Dataset.from_dict(stand_in) for key in streams})
        except KeyError as error:
            if not streams:
                raise
            raise ConfigError(
                f"{type(self).__name__} looks for {error} as it starts, which the stream does not give. "
                "For DPO, end the stream with preferences. Or pass the records as stream.to_hf(), without the mixin."
            ) from error
        for key, data in streams.items():
            setattr(self, key, data)

    def _check_arguments(self, stream: Stream) -> None:
        if self.args.max_steps <= 0:
            self.args: Any = copy.copy(self.args)  # it gets a length, and the caller may use it for another stream
        if not getattr(self.args, "dataloader_in_order", True):
            warn("dataloader_in_order has no effect on a stream, which is always in order.")
        self._refuse_other_orders(stream)
        if self._loader_options.get("shift"):
            raise ConfigError("loader_options: the Trainer's models shift the labels themselves. Remove shift.")
        has_length = stream._run.length is not None
        epochs_given = self.args.num_train_epochs != transformers.TrainingArguments.num_train_epochs
        if epochs_given and has_length and self.args.num_train_epochs != getattr(stream._run.length, "epochs", None):
            warn("num_train_epochs has no effect on a stream that ends with steps or epochs. Remove it.")
        if isinstance(stream._run.length, Steps) and not self._max_steps_is_given:
            timeline = stream._run.program.timeline  # until `train`, whose checkpoint may bring earlier steps
            self._end_at((timeline.end_step or 0) - timeline.first_step)

    def _refuse_other_orders(self, stream: Stream) -> None:
        if (strategy := self.args.train_sampling_strategy) not in {"random", "sequential"}:
            raise ConfigError(
                f"train_sampling_strategy='{strategy}' needs all rows at once, which a stream does not hold. Remove "
                "it. To spare padding, use pack(strategy='best_fit', isolate=True)."
            )
        if (seed := self.args.data_seed) not in {None, stream._run.seed}:
            raise ConfigError(
                f"data_seed is {seed}, but the stream has its own seed, {stream._run.seed}. Remove data_seed, or "
                f"for another order use stream.with_seed({seed})."
            )
        if self.accelerator.split_batches and self.args.world_size > 1:
            raise ConfigError(
                "accelerator_config: with a stream each rank makes its own batches, so none is split. Remove "
                "split_batches, and divide per_device_train_batch_size by the number of ranks."
            )
        if self.get_sp_size() > 1:
            raise ConfigError(
                "DeepSpeed's Ulysses passes batches between its ranks, so a stream's rows would be trained several "
                "times. Use context parallelism (cp_size) in place of sp_size, or give transformers' own Trainer "
                "stream.to_hf()."
            )

    @property
    def _max_steps_is_given(self) -> bool:
        return bool(self.args.max_steps > 0 and self.args.max_steps != self._steps_taken_from_stream)

    def _end_at(self, last_step: int) -> None:
        if not self._max_steps_is_given:
            self.args.max_steps = self._steps_taken_from_stream = last_step
        elif self.args.max_steps > last_step:
            raise ConfigError(
                f"max_steps is {self.args.max_steps}, but the stream ends after {last_step} steps. "
                "Leave max_steps unset, or make the stream longer."
            )

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Stream):
            return super().get_train_dataloader()
        stream = self._with_length(self.train_dataset)
        state = self._saved_state(stream._run)
        stream = for_training(as_in_checkpoint(stream, state), *self._layout)
        if stream._run.length is not None:
            self._require_batch_sizes(stream)
        # Another caller's loader must leave no mark on the run, and may be used by one rank alone.
        aside = {"audit": None, "relay": False} if self.is_in_train and not self._is_starting else {}
        batches = self._batches(stream, self._train_batch_size, **self._loader_options | aside)
        if not self._is_starting:
            return batches
        self._trained_by_source, done = self._totals_for(batches), self._resume(batches, state)
        (run := batches.loader._run).prepare()
        if run.length is not None:
            self._end_at(done + cast(int, run.timeline.end_step) - batches.loader.step)
        return batches

    def _with_length(self, stream: Stream) -> Stream:
        if stream._run.length is not None or self._max_steps_is_given:
            return stream
        return unsharded(stream, *self._layout).epochs(
            self.args.num_train_epochs,
            global_batch_size=self.get_total_train_batch_size(self.args),
            tail="drop" if self.args.dataloader_drop_last else tail_of(stream),
        )

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Batches) and (rows := dataloader.loader._run.timeline.rows):
            return rows
        return int(super().num_examples(dataloader))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` on streams. Its checkpoints hold the stream's place, and resume on any number of ranks.

    With the loss it logs `data/waiting`, and `data/tokens/NAME` and `data/passes/NAME` for each source.

    Args:
        train_dataset: A stream. If it ends with `steps` or `epochs`, that is the length of the run.
        eval_dataset: A stream, or a dict of them. Up to 256 MiB of the rows of each stay in memory.
        loader_options: Passed to the training stream's `loader`, such as `{"audit": "audit"}`.
        loss_by_source: Also log `loss/NAME` and `eval_loss/NAME` for each source.
        check_isolation: Whether to try, before training, that the model keeps isolated documents apart.

    All other arguments are those of `transformers.Trainer`.

    Example:
        stream = rows.steps(1000, global_batch_size=64)
        sd.Trainer(model, arguments, train_dataset=stream, eval_dataset=rows.validation()).train()
    """
