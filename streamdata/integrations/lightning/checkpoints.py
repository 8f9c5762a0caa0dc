"""Reads a fit's checkpoint before Lightning does, since the length of the run depends on the state in it.

A module may ask for that length in its `setup`, and under FSDP the optimizers are made before anything is restored.
"""

import inspect
import json
import signal
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, Trainer

from streamdata.runtime.states.format import StateDict, combine
from streamdata.support.errors import StateError
from streamdata.support.job_store import job_key, job_store


def coming_checkpoint() -> dict[str, Any]:
    """Without its tensors' values. It is empty for a new run, and for a format that only its strategy can read."""
    given = _arguments_of_run()
    if not (path := given.get("ckpt_path")):
        return {}
    with suppress(Exception):  # Lightning opens it next, and says what is wrong
        files = get_filesystem(path)
        with files.open(f"{path}/meta.pt" if files.isdir(path) else str(path), "rb") as file:
            return dict(torch.load(file, map_location="meta", weights_only=given.get("weights_only")))
    return {}


def _arguments_of_run() -> dict[str, Any]:
    """Lightning tells no hook of the path until it has loaded it, so the call stack is the only sign."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "Trainer._run":
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


_PATIENCE = timedelta(seconds=5)


def with_other_ranks(state: StateDict, rank: int, world_size: int) -> StateDict:
    """With the other ranks' lanes, if all are interrupted in the same step. A collective would hang if not."""
    if world_size == 1 or (store := job_store()) is None:
        return state
    keys = [job_key(f"interrupted/{state['checksum']}/{other}") for other in range(world_size)]
    with suppress(RuntimeError, StateError):
        store.set(keys[rank], json.dumps(state))
        if rank == 0:  # whose checkpoint is written
            store.wait(keys, _PATIENCE)
            return combine([json.loads(part) for part in store.multi_get(keys)])
    return state


class RequeueBetweenBatches(Callback):
    """SLURM's signal would have each process save wherever it is, even in the middle of the optimizer's update.

    So the signal is only noted, and all processes handle it after the same batch.
    """

    _handler: Any = None
    _received: tuple[Any, ...] = ()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        cluster = trainer._accelerator_connector.cluster_environment
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal:
            self._signal = cluster.requeue_signal
            with suppress(ValueError):  # not the main thread, where Lightning has no handler either
                if callable(signal.getsignal(self._signal)):
                    self._handler = signal.signal(self._signal, self._note)

    def _note(self, *details: Any) -> None:
        self._received = details

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._handler and trainer.strategy.reduce_boolean_decision(bool(self._received), all=False):
            details, self._received = self._received or (self._signal, None), ()
            self._handler(*details)

    on_validation_batch_end = on_train_batch_end
