"""Keeps the stream's state in the Trainer's checkpoints, so that a resume replays nothing."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.runtime.loading.loader import Loader
from streamdata.runtime.run import Run
from streamdata.runtime.states.adopt import as_saved
from streamdata.runtime.states.format import STATE_FILE, combine, facts_in
from streamdata.stream import Stream
from streamdata.support.errors import StateError
from streamdata.support.log import warn


class StreamCheckpoints(StreamLoaders):
    _loader: Loader | None = None
    _checkpoint: Path | None = None
    _is_starting = False  # so the next loader is the one that is trained on
    _first_global_step = 0

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        checkpoint = keywords.get("resume_from_checkpoint")
        self._checkpoint = None if checkpoint is None else Path(checkpoint)
        self._loader, self._is_starting = None, True
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            self._is_starting = False

    def _saved_state(self, run: Run) -> Any:
        """That of the checkpoint which the run is about to be resumed from, or None."""
        if not self._is_starting or self._checkpoint is None or self.args.ignore_data_skip:
            return None
        if not (path := self._checkpoint / STATE_FILE).exists():
            return None
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError:
            start_over = "Resume from another checkpoint, or set ignore_data_skip to start the data over."
            remedy = "Remove it, and the data is replayed." if _is_replayable(run) else start_over
            raise StateError(f"{path} is damaged. {remedy}") from None

    def _resume(self, batches: Batches, state: Any) -> int:
        """Moves the loader to the checkpoint, if any. Returns the Trainer's number for the step that it then is at."""
        self._loader, self._is_starting = batches.loader.follow(lambda: self.state.global_step), False
        self._first_global_step = 0
        if self._checkpoint is None:
            return 0
        done = transformers.TrainerState.load_from_json(str(self._checkpoint / "trainer_state.json")).global_step
        self._first_global_step = done
        if not self.args.ignore_data_skip:
            _restore(batches.loader, state, self._checkpoint, done)
        elif batches.loader._run.continued is None:
            return 0  # the data starts over, and the run keeps its length
        return int(done)

    def _checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None:
            state = self._loader.gather_state(dst=None if self.args.save_on_each_node else 0)
            if self.args.should_save:  # first, so that a checkpoint that looks whole has it
                folder = self._checkpoint_folder(trial)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)


def as_in_checkpoint(stream: Stream, state: Any) -> Stream:
    """With the state's edition and past. They decide the length and the kind of rows, and so the loader's options."""
    run = stream._run
    if state is None or (run.continued and run.continued.starts_at(state)):
        return stream
    resumed = copy.copy(stream)
    resumed._run = as_saved(run, facts_in(combine(state)))
    return resumed


def _is_replayable(run: Run) -> bool:
    return run.length is not None and not (run.continued or run.unread)


def _restore(loader: Loader, state: Any, checkpoint: Path, done: int) -> None:
    if state is not None:
        loader._restore(state)
    elif _is_replayable(loader._run):
        warn(f"{checkpoint} has no {STATE_FILE}, so its {done} steps of data are replayed.")
        loader.seek(loader.step + done)
    else:
        raise StateError(f"{checkpoint} has no {STATE_FILE}. Set ignore_data_skip to start the data over.")


class AgreedJITCheckpoint(JITCheckpointCallback):
    """In place of the callback behind `enable_jit_checkpoint`. It saves between steps, where the random state fits."""

    def __init__(self, usual: JITCheckpointCallback) -> None:
        self.trainer, self.jit_manager, self._saved = usual.trainer, usual.jit_manager, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = False

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The step is all but done, and is saved at its end."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager: Any = self.jit_manager
        requested = torch.tensor([int(manager.is_checkpoint_requested)], device=args.device)
        if not self._saved and manager.trainer.accelerator.gather(requested).any():
            manager.execute_jit_checkpoint()
            self._saved = True
        if self._saved:
            control.should_save, control.should_training_stop = False, True

    on_step_begin = on_epoch_end = on_step_end


def agree_on_jit_checkpoints(callbacks: list[Any]) -> None:
    callbacks[:] = [
        AgreedJITCheckpoint(callback) if type(callback) is JITCheckpointCallback else callback for callback in callbacks
    ]
