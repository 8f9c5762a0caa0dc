"""transformers' Trainer on streams: sharded once, and resumed without replay."""

import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import transformers

from streamdata.core.errors import ConfigError, StateError
from streamdata.core.log import warn
from streamdata.integrations.evaluation import StreamEvaluation
from streamdata.integrations.loaders import Batches, WatchedCollator, holds_streams
from streamdata.integrations.preferences import PairEvaluation, stand_in_for_pairs
from streamdata.runtime.loading.loader import Loader
from streamdata.stream import Stream

STATE_FILE = "streamdata_state.json"


class TrainerMixin(PairEvaluation, StreamEvaluation):
    """Put it first among the bases of a Trainer: `class SFT(sd.TrainerMixin, trl.SFTTrainer)`.

    `train_dataset` and `eval_dataset` may then be streams. `loader_options=` are passed to the training loader.
    """

    def __init__(self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        names = inspect.signature(super().__init__).parameters
        keywords = dict(zip(names, arguments, strict=False)) | keywords
        streams = {key: keywords[key] for key in ("train_dataset", "eval_dataset") if holds_streams(keywords.get(key))}
        # Subclasses check and tokenize their data sets. A stream is ready as it is, so they get a stand-in.
        stand_in = stand_in_for_pairs(streams, keywords.get("args")) or {"input_ids": [[0, 0]], "labels": [[0, 0]]}
        super().__init__(**keywords | {key: datasets.Dataset.from_dict(stand_in) for key in streams})
        for key, given in streams.items():
            setattr(self, key, given)
        self._loader_options = dict(loader_options or {})
        self._own_collator = keywords.get("data_collator") and WatchedCollator(keywords["data_collator"])
        self._loader: Loader | None = None
        self._checkpoint: str | None = None
        if "train_dataset" in streams:
            self._take_length_from(streams["train_dataset"])

    def _take_length_from(self, stream: Stream) -> None:
        steps = stream._run.length
        if steps is None and self.args.max_steps <= 0:
            raise ConfigError(
                "The Trainer needs the length of the run. End the stream with steps(num_steps, global_batch_size=...) "
                "or set max_steps. An epoch has the rows that `streamdata stats` shows, over the global batch size."
            )
        if self.args.num_train_epochs != transformers.TrainingArguments.num_train_epochs:
            warn("num_train_epochs has no effect on a stream, whose length is given in steps. Remove it.")
        if steps is not None and self.args.max_steps > steps.num_steps:
            raise ConfigError(
                f"max_steps is {self.args.max_steps}, but the stream ends after {steps.num_steps} steps. "
                "Leave max_steps unset, or raise num_steps."
            )
        if steps is not None and self.args.max_steps <= 0:
            self.args: Any = copy.copy(self.args)  # the caller may use the same arguments for another stream
            self.args.max_steps = steps.num_steps

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._checkpoint = keywords.get("resume_from_checkpoint")
        return super()._inner_training_loop(*arguments, **keywords)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Stream):
            return super().get_train_dataloader()
        stream, steps = self._sharded(self.train_dataset, "repeat"), self.train_dataset._run.length
        if steps and (rows := self.get_total_train_batch_size(self.args)) != steps.global_batch_size:
            accumulation = self.args.gradient_accumulation_steps
            raise ConfigError(
                f"The Trainer takes {rows} rows a step (batch size {self._train_batch_size} x "
                f"gradient_accumulation_steps {accumulation} x {rows // self._train_batch_size // accumulation} "
                f"rank(s)), but the stream's global_batch_size is {steps.global_batch_size}. Make the two equal."
            )
        self._loader = self._loader_for(stream, self._train_batch_size, **self._loader_options)
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            self._restore(self._loader, Path(self._checkpoint))
        return self._batches(self._loader, stream)

    def _restore(self, loader: Loader, checkpoint: Path) -> None:
        if (checkpoint / STATE_FILE).exists():
            try:
                state = json.loads((checkpoint / STATE_FILE).read_text(encoding="utf-8"))
            except ValueError:
                raise StateError(
                    f"{checkpoint / STATE_FILE} is damaged. Remove it, and the data is replayed."
                ) from None
            loader.load_state_dict(state)
        elif (checkpoint / "trainer_state.json").exists():
            done = transformers.TrainerState.load_from_json(str(checkpoint / "trainer_state.json")).global_step
            if (steps := self.train_dataset._run.length) is None:
                raise StateError(f"{checkpoint} has no {STATE_FILE}. Set ignore_data_skip to start the data over.")
            warn(f"{checkpoint} has no {STATE_FILE}, so its {done} steps of data are replayed.")
            loader.seek(steps.step_offset + done)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Batches) and (rows := dataloader.dataset._run.timeline.rows):
            return rows
        return int(super().num_examples(dataloader))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None:
            state = self._loader.gather_state()
            if self.args.should_save:  # first, so that a checkpoint that looks whole has it
                folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` that takes streams as `train_dataset` and `eval_dataset`."""
