"""What accelerate does with a stream or a loader. It tells neither of them, so the call stack is the only sign."""

import json
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from torch.utils.data import DataLoader, IterableDataset

from streamdata.runtime.loading.trained_place import OptimizerSteps
from streamdata.runtime.states.format import STATE_FILE
from streamdata.runtime.states.read_use import read_state
from streamdata.support.errors import ConfigError
from streamdata.support.log import launched_as, warn

if TYPE_CHECKING:
    from streamdata.runtime.loading.loader import Loader

_SHARDING_WRAPPERS = {"IterableDatasetShard", "DataLoaderDispatcher", "DataLoaderShard"}


class Caller(NamedTuple):
    """Who iterates a stream, as seen from the training process."""

    world_size: int
    accelerate: bool = False  # which splits the rows among the ranks
    dispatches: bool = False  # it reads them on the first rank, and sends each rank a slice of every tensor
    plain_trainer: bool = False


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def present_caller() -> Caller:
    calls = {(frame.f_globals.get("__name__"), frame.f_code.co_qualname.partition(".")[0]) for frame in _frames()}
    wrappers = {name for module, name in calls if module == "accelerate.data_loader"} & _SHARDING_WRAPPERS
    in_trainer = ("transformers.trainer", "Trainer") in calls
    return Caller(launched_as()[1], bool(wrappers), "DataLoaderDispatcher" in wrappers, in_trainer and bool(wrappers))


class _LoaderRows(IterableDataset[Any]):
    """A loader's `dataset`. Another DataLoader made of it would lose the loader's options and its place."""

    def __init__(self, loader: "PreparableLoader") -> None:
        self._loader = weakref.proxy(loader)  # a loader that is dropped must stop its workers at once

    def __len__(self) -> int:
        return len(self._loader) * int(self._loader.batch_size)

    def __iter__(self) -> NoReturn:
        raise ConfigError(
            "A stream's loader cannot be rebuilt from its dataset, as skip_first_batches does. Loop over the loader "
            "itself: accelerator.load_state puts a prepared loader at its place, and so does loader.seek(step)."
        )


class PreparableLoader(DataLoader[Any]):
    """A DataLoader that is sharded already. `accelerator.prepare` returns it, and keeps its place in checkpoints."""

    _checkpoints: "_Checkpoints | None" = None

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__(_LoaderRows(self), batch_size)
        self.num_workers = num_workers

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks each DataLoader this, and leaves alone those that say yes."""
        asking = sys._getframe(1)
        if asking.f_code.co_qualname == "Accelerator.prepare_data_loader" and self._checkpoints is None:
            self._checkpoints = _Checkpoints(asking.f_locals["self"], cast("Loader", self))
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass


class _Checkpoints:
    """Adds a loader's state to `save_state`, and takes it from `load_state`."""

    def __init__(self, accelerator: Any, loader: "Loader") -> None:
        self._accelerator, self._loader, self._just_loaded = accelerator, loader, False
        earlier = sum(isinstance(other, PreparableLoader) for other in accelerator._dataloaders)
        self._file_name = STATE_FILE.replace(".", f"_{earlier}.") if earlier else STATE_FILE
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def before_loop(self) -> None:
        accelerator, loader = self._accelerator, self._loader
        if accelerator._optimizers and loader._trained is None:
            # No step is taken during a loop over validation data, so such a loader is saved at its start.
            steps: OptimizerSteps = OptimizerSteps(
                counts=lambda: bool(loader._open_loops or (loader._ended and steps()))
            )
            loader.follow(steps)
        if self._just_loaded and accelerator._optimizers:  # a step that was under way begins again
            accelerator.step -= accelerator.step % accelerator.gradient_accumulation_steps
        for other in accelerator._dataloaders:
            if isinstance(other, PreparableLoader) and other._checkpoints:
                other._checkpoints._just_loaded = False

    def _is_prepared(self) -> bool:
        return self._loader in self._accelerator._dataloaders  # until `free_memory`

    def _save(self, _models: Any, _weights: Any, folder: str) -> None:
        if not self._is_prepared():
            return
        accelerator, state = self._accelerator, self._loader.gather_state()
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            Path(folder, self._file_name).write_text(json.dumps(state), encoding="utf-8")

    def _load(self, _models: Any, folder: str) -> None:
        if not self._is_prepared():
            return
        if (path := Path(folder, self._file_name)).exists():
            self._loader._restore(read_state(path))
            self._just_loaded = True
        else:
            warn(f"{folder} has no {self._file_name}, so the loader stays where it is. Move it with loader.seek(step).")
