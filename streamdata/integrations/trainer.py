"""transformers' Trainer on streams: sharded once, and resumed without replay."""

import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import datasets
import transformers

from streamdata.core.errors import ConfigError, StateError
from streamdata.core.log import warn
from streamdata.integrations import trl_options
from streamdata.integrations.batches import Batches, WatchedCollator
from streamdata.integrations.evaluation import StreamEvaluation
from streamdata.integrations.loaders import holds_streams
from streamdata.integrations.pacing import StreamPacing
from streamdata.integrations.placing import for_training, is_continued, restore
from streamdata.integrations.preferences import PairEvaluation, stand_in_for_pairs
from streamdata.runtime.loading.loader import Loader
from streamdata.stream import Stream

STATE_FILE = "streamdata_state.json"


class TrainerMixin(PairEvaluation, StreamEvaluation, StreamPacing):
    """Put it first among the bases of a Trainer: `class SFT(sd.TrainerMixin, trl.SFTTrainer)`.

    `train_dataset` and `eval_dataset` may then be streams. `loader_options=` are passed to the training loader.
    """

    def __init__(self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        names = inspect.signature(super().__init__).parameters
        keywords = dict(zip(names, arguments, strict=False)) | keywords
        given = {key: keywords[key] for key in ("train_dataset", "eval_dataset") if keywords.get(key) is not None}
        streams = {key: data for key, data in given.items() if holds_streams(data)}
        if "train_dataset" in streams and trl_options.is_trl(type(self)) and (args := keywords.get("args")):
            trl_options.warn_of_replaced(args, keywords, streams["train_dataset"])
            if streams.keys() == given.keys():
                keywords["args"] = trl_options.for_streams_alone(args)
        self._start_with_stand_ins(keywords, streams)
        self._loader_options = dict(loader_options or {})
        self._own_collator = keywords.get("data_collator") and WatchedCollator(keywords["data_collator"])
        self._loader: Loader | None = None
        self._checkpoint: Path | None = None
        self._steps_taken_from_stream: int | None = None
        if "train_dataset" in streams:
            self._check_arguments(streams["train_dataset"])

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
        self.args: Any = copy.copy(self.args)  # the caller may use the same arguments for another stream
        if not self.args.dataloader_in_order or self.args.train_sampling_strategy != "random":
            warn("dataloader_in_order and train_sampling_strategy have no effect on a stream, which has its own order.")
        if self._loader_options.get("shift"):
            raise ConfigError("loader_options: the Trainer's models shift the labels themselves. Remove shift.")
        timeline = stream._run.timeline
        if timeline.end_step is None and self.args.max_steps <= 0:
            raise ConfigError(
                "The Trainer needs the length of the run. End the stream with steps(num_steps, global_batch_size=...) "
                "or set max_steps. An epoch has the rows that `streamdata stats` shows, over the global batch size."
            )
        if self.args.num_train_epochs != transformers.TrainingArguments.num_train_epochs:
            warn("num_train_epochs has no effect on a stream, whose length is given in steps. Remove it.")
        if timeline.end_step is not None and not is_continued(stream):
            self._end_at(timeline.end_step - timeline.first_step)

    def _end_at(self, last_step: int) -> None:
        if self.args.max_steps <= 0 or self.args.max_steps == self._steps_taken_from_stream:
            self.args.max_steps = self._steps_taken_from_stream = last_step
        elif self.args.max_steps > last_step:
            raise ConfigError(
                f"max_steps is {self.args.max_steps}, but the stream ends after {last_step} steps. "
                "Leave max_steps unset, or make the stream longer."
            )

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        checkpoint = keywords.get("resume_from_checkpoint")
        self._checkpoint = None if checkpoint is None else Path(checkpoint)
        return super()._inner_training_loop(*arguments, **keywords)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Stream):
            return super().get_train_dataloader()
        stream = for_training(self.train_dataset, *self._layout)
        if stream._run.length is not None:
            self._require_batch_sizes(stream)
        batches = self._batches(stream, self._train_batch_size, **self._loader_options)
        self._loader, done = batches.loader, 0
        if self._checkpoint is not None:
            done = transformers.TrainerState.load_from_json(str(self._checkpoint / "trainer_state.json")).global_step
            if not self.args.ignore_data_skip:
                self._restore(batches, self._checkpoint, done)
            elif not is_continued(stream):
                done = 0  # the data starts over, and the run keeps its length
        if stream._run.length is not None:
            self._end_at(done + cast(int, stream._run.timeline.end_step) - batches.loader.step)
        return batches

    def _restore(self, batches: Batches, checkpoint: Path, done: int) -> None:
        loader, stream, path = batches.loader, batches.dataset, checkpoint / STATE_FILE
        replayable = stream._run.length is not None and not is_continued(stream)
        if path.exists():
            try:
                state = json.loads(path.read_text(encoding="utf-8"))
            except ValueError:
                start_over = "Resume from another checkpoint, or set ignore_data_skip to start the data over."
                remedy = "Remove it, and the data is replayed." if replayable else start_over
                raise StateError(f"{path} is damaged. {remedy}") from None
            restore(loader, stream, state)
        elif replayable:
            warn(f"{checkpoint} has no {STATE_FILE}, so its {done} steps of data are replayed.")
            loader.seek(loader.step + done)
        else:
            raise StateError(f"{checkpoint} has no {STATE_FILE}. Set ignore_data_skip to start the data over.")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None:
            state = self._loader.gather_state()
            if self.args.should_save:  # first, so that a checkpoint that looks whole has it
                folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Batches) and (rows := dataloader.dataset._run.timeline.rows):
            return rows
        return int(super().num_examples(dataloader))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` that takes streams as `train_dataset` and `eval_dataset`."""
