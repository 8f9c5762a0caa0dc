"""transformers' Trainer on streams: sharded once, resumed without replay, evaluated exactly."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.errors import ConfigError, StateError
from streamdata.core.log import warn
from streamdata.runtime.loader import Loader
from streamdata.runtime.sharding import Shard, Tail
from streamdata.stream import Stream

STATE_FILE = "streamdata_state.json"

_Base: Any = object  # stands for the Trainer that the mixin is put before


class _Batches:
    """A loader as the Trainer wants it. It is no DataLoader, so accelerate leaves it alone."""

    def __init__(self, loader: Loader, stream: Stream, *, with_mask: bool) -> None:
        self.loader, self.dataset, self.batch_size = loader, stream, loader.batch_size
        self._with_mask, self._first_epoch = with_mask, loader.epoch

    def set_epoch(self, epoch: int) -> None:
        # Where it knows no length, the Trainer counts epochs from 0 again after a resume.
        self.loader.set_epoch(self._first_epoch + epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            if self._with_mask and not batch.keys() & {"attention_mask", "position_ids"}:
                batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            yield batch


def _holds_streams(given: Any) -> bool:
    return any(isinstance(one, Stream) for one in (given.values() if isinstance(given, Mapping) else [given]))


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put it first among the bases of a Trainer: `class SFT(sd.TrainerMixin, trl.SFTTrainer)`.

    `train_dataset` and `eval_dataset` may then be streams. `loader_options=` are passed to the training loader.
    """

    def __init__(self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        names = inspect.signature(super().__init__).parameters
        keywords = dict(zip(names, arguments, strict=False)) | keywords
        streams = {key: keywords[key] for key in ("train_dataset", "eval_dataset") if _holds_streams(keywords.get(key))}
        # Subclasses check and tokenize their data sets. A stream is ready as it is, so they get a stand-in.
        stand_in = {"input_ids": [[0, 0]], "labels": [[0, 0]]}
        super().__init__(**keywords | {key: datasets.Dataset.from_dict(stand_in) for key in streams})
        for key, given in streams.items():
            setattr(self, key, given)
        self._loader_options = dict(loader_options or {})
        self._own_collator = keywords.get("data_collator")
        self._loader: Loader | None = None
        self._checkpoint: str | None = None
        self._evaluated: torch.Tensor | None = None  # the loss summed over tokens, and their number
        if "train_dataset" in streams:
            self._take_length_from(streams["train_dataset"])

    def _take_length_from(self, stream: Stream) -> None:
        steps = stream._run.steps
        if steps is None and self.args.max_steps <= 0:
            raise ConfigError(
                "The Trainer needs the length of the run. End the stream with steps(num_steps, global_batch_size=...) "
                "or set max_steps; `streamdata stats` shows the steps in an epoch."
            )
        if steps is not None and self.args.max_steps > steps.num_steps:
            raise ConfigError(
                f"max_steps is {self.args.max_steps}, but the stream ends after {steps.num_steps} steps. "
                "Leave max_steps unset, or raise num_steps."
            )
        if steps is not None and self.args.max_steps <= 0:
            self.args: Any = copy.copy(self.args)  # the caller may use the same arguments for another stream
            self.args.max_steps = steps.num_steps

    def _sharded(self, stream: Stream, tail: Tail) -> Stream:
        peers = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()  # these ranks share a batch
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        shard = stream._shard or Shard(rank=rank, world_size=world_size)
        if (shard.rank, shard.world_size) != (rank, world_size):
            raise ConfigError(
                f"The stream is sharded as rank {shard.rank} of {shard.world_size}, but the Trainer runs as rank "
                f"{rank} of {world_size}. Hand it over without shard()."
            )
        unsharded = copy.copy(stream)
        unsharded._shard = None
        return unsharded.shard(rank, world_size, tail=shard.tail if tail == "repeat" else tail)

    def _loader_for(self, stream: Stream, batch_size: int, **options: Any) -> Loader:
        usual = {
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory,
            "collate_fn": self._own_collator,
        }
        return stream.loader(batch_size, **usual | options)

    def _batches(self, loader: Loader, stream: Stream) -> _Batches:
        # TRL counts tokens by one of two fields, and packed rows need neither.
        return _Batches(loader, stream, with_mask=any(c.__module__.startswith("trl.") for c in type(self).__mro__))

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._checkpoint = keywords.get("resume_from_checkpoint")
        return super()._inner_training_loop(*arguments, **keywords)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Stream):
            return super().get_train_dataloader()
        stream, steps = self._sharded(self.train_dataset, "repeat"), self.train_dataset._run.steps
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
            if (steps := self.train_dataset._run.steps) is None:
                raise StateError(f"{checkpoint} has no {STATE_FILE}. Set ignore_data_skip to start the data over.")
            warn(f"{checkpoint} has no {STATE_FILE}, so its {done} steps of data are replayed.")
            loader.seek(steps.step_offset + done)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Batches) and (steps := dataloader.dataset._run.steps):
            return steps.rows
        return int(super().num_examples(dataloader))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None:
            state = self._loader.gather_state()
            if self.args.should_save:  # first, so that a checkpoint that looks whole has it
                folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not _holds_streams(eval_dataset):
            return super().evaluate(eval_dataset, *arguments, **keywords)
        usual = self.eval_dataset
        self.eval_dataset: Any = eval_dataset  # past any subclass that would prepare the argument
        try:
            return super().evaluate(None, *arguments, **keywords)
        finally:
            self.eval_dataset = usual

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        chosen = self.eval_dataset if chosen is None else chosen
        return self._evaluation_batches(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_batches(test_dataset) or super().get_test_dataloader(test_dataset)

    def _evaluation_batches(self, given: Any) -> _Batches | None:
        if not isinstance(given, Stream):
            return None
        stream = self._sharded(given, "repeat" if given._run.root.kind == "records" else "pad")
        return self._batches(self._loader_for(stream, self.args.eval_batch_size), stream)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """The loss is the mean over all labelled tokens, whatever the batches and ranks."""
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        self._evaluated = totals = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._evaluated = None
        exact = totals.float() if self.args.device.type == "mps" else totals
        loss, tokens = self.accelerator.gather(exact.to(self.args.device)[None]).sum(dim=0).tolist()
        if tokens:
            output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = loss / tokens
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._evaluated is None or "labels" not in inputs:
            return super().prediction_step(model, inputs, *arguments, **keywords)
        labelled = (inputs["labels"] != IGNORED_LABEL).reshape(len(inputs["labels"]), -1)
        tokens = int((labelled[:, 1:] if labelled.shape[1] > 1 else labelled).sum())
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
            gathered = self.accelerator.gather(values)
            return gathered[order] if torch.is_tensor(gathered) and len(gathered) == len(everywhere) else gathered

        return gather

    def _get_num_items_in_batch(self, *arguments: Any, **keywords: Any) -> Any:
        # Without it, a model's loss is the plain mean over the batch, which `prediction_step` can weigh.
        return None if self._evaluated is not None else super()._get_num_items_in_batch(*arguments, **keywords)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` that takes streams as `train_dataset` and `eval_dataset`."""
