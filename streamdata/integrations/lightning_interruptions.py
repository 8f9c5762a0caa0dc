"""Lightning's checkpoints on a signal or an exception, which the processes do not reach together."""

import json
import signal
from contextlib import suppress
from datetime import timedelta
from typing import Any

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Callback, Trainer

from streamdata.core.errors import StateError
from streamdata.core.job import job_key, job_store
from streamdata.runtime.states.format import StateDict, combine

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
