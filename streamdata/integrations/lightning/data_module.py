"""A Lightning data module whose checkpoints resume on any number of processes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Unpack, cast

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from streamdata.integrations.lightning.checkpoints import RequeueBetweenBatches, coming_checkpoint, with_other_ranks
from streamdata.integrations.ranks import for_evaluation, for_training
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.loading.loader import Loader
from streamdata.runtime.loading.options import LoaderKeywords
from streamdata.runtime.states.format import StateDict
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError

_UNSET_EPOCHS = (None, -1, 1000)  # what Lightning makes of no `max_epochs`


class StreamDataModule(LightningDataModule):
    """Gives Lightning a stream. Its checkpoints hold the stream's place, and resume on any number of processes.

    Every `log_every_n_steps` it logs `data/waiting`, and `data/tokens/NAME` and `data/passes/NAME` for each source.
    During a fit, `loader` is the training stream's `Loader`.

    Args:
        train: A stream that ends with `steps` or `epochs`. The fit ends with it.
        validation: A stream to validate on. Up to 256 MiB of its rows stay in memory.
        batch_size: Rows in a batch of one process.
        **options: Those of `Stream.loader`, such as `num_workers`.

    Example:
        data = StreamDataModule(rows.steps(1000, global_batch_size=64), rows.validation(), batch_size=8)
        lightning.Trainer(devices=8).fit(module, data)
    """

    def __init__(
        self, train: Stream, validation: Stream | None = None, *, batch_size: int = 1, **options: Unpack[LoaderKeywords]
    ) -> None:
        super().__init__()
        if train._run.length is None:
            raise ConfigError("StreamDataModule needs the length of the run. End the stream with steps or epochs.")
        self._train, self._validation, self._batch_size, self._options = train, validation, batch_size, options
        self._steps_taken_from_stream: int | None = None
        self._last_whole_state: StateDict | None = None
        self._restored: dict[str, Any] | None = None  # by `setup`, ahead of Lightning
        self.loader: Loader | None = None

    @property
    def _trainer(self) -> Trainer:
        return cast(Trainer, self.trainer)

    @property
    def _layout(self) -> tuple[int, int]:
        """The data-parallel rank and world size."""
        sampler = self._trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return sampler["rank"], sampler["num_replicas"]

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        trainer, stream = self._trainer, for_training(self._train, *self._layout)
        loader = stream._unprepared_loader(self._batch_size, **self._options)
        self.loader = loader.follow(lambda: trainer.global_step)
        self._last_whole_state = None
        if len(stream._run.program.timeline.batch_sizes) > 1:
            raise ConfigError(
                "Lightning cannot follow a schedule of batch sizes. Train with one size, and go on with the next in "
                "a stream that has continue_from(state)."
            )
        self._restored = coming_checkpoint().get(type(self).__qualname__)
        if self._restored:
            self._restore(loader, self._restored)
        else:
            self._end_after(0)
        if trainer.accumulate_grad_batches != loader.batches_per_step:
            raise ConfigError(
                f"A step of the stream is {loader.batches_per_step} batch(es) of {self._batch_size} on each of "
                f"{self._layout[1]} process(es). Set accumulate_grad_batches={loader.batches_per_step}."
            )
        if trainer.max_epochs not in (1, getattr(stream._run.length, "epochs", 1), *_UNSET_EPOCHS):
            raise ConfigError(
                f"max_epochs={trainer.max_epochs} would repeat the whole stream, row for row. Remove it, and end the "
                f"stream with epochs({trainer.max_epochs}, global_batch_size=...)."
            )
        trainer.fit_loop.max_epochs = -1  # so that a finished run can be made longer
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        follower = _Follower(loader, self._layout[1])
        others = [
            other for other in callbacks if not isinstance(other, _Follower | _DataMetrics | RequeueBetweenBatches)
        ]
        callbacks[:] = [follower, *others, _DataMetrics(loader), RequeueBetweenBatches()]

    def _end_after(self, steps_done: int) -> None:
        loader = cast(Loader, self.loader)
        last = steps_done + cast(int, loader._run.timeline.end_step) - loader.step
        if self._trainer.max_steps in (-1, self._steps_taken_from_stream):
            self._trainer.fit_loop.epoch_loop.max_steps = self._steps_taken_from_stream = last

    def train_dataloader(self) -> "_Batches":
        return _Batches(cast(Loader, self.loader))

    def val_dataloader(self) -> Any:
        if self._validation is None:
            return []
        options = self._options | {"audit": None}
        return _SameBatches(for_evaluation(self._validation, *self._layout).loader(self._batch_size, **options))

    def state_dict(self) -> dict[str, Any]:
        """Lightning asks every process and writes the first one's answer, so each answers for all."""
        if self.loader is None:
            return {}
        saved: dict[str, Any] = {"global_step": self._trainer.global_step}
        if self._trainer.interrupted:  # the others may be stuck in a step, or dead
            state = with_other_ranks(self.loader.state_dict(), *self._layout)
            if len(state["lanes"]) < self._train._run.lanes:
                return saved | {"state": state, "replay_from": self._last_whole_state}
        else:
            state = self.loader.gather_state()
        self._last_whole_state = state
        return saved | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.loader is not None and self._trainer.state.fn == "fit" and state_dict != self._restored:
            self._restore(self.loader, state_dict)
        self._restored = None

    def _restore(self, loader: Loader, state_dict: dict[str, Any]) -> None:
        self._last_whole_state = state_dict.get("replay_from", state_dict["state"])
        if self._last_whole_state is not None:
            loader._restore(self._last_whole_state)
        if "replay_from" in state_dict:
            loader.seek(state_dict["state"]["step"])
        self._end_after(state_dict["global_step"])


class _SameBatches:
    """Each validation gets the same epoch, so that their losses can be compared."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._epoch = loader, loader.epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._loader._move(Position(self._epoch))
        yield from self._loader


class _Batches:
    """Keeps the loader's own state from Lightning, which would save one process's lanes alone."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def state_dict(self) -> dict[str, Any]:  # without these two, Lightning warns that the data cannot be resumed
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _Follower(Callback):
    """Keeps Lightning's loop in step with the loader."""

    def __init__(self, loader: Loader, world_size: int) -> None:
        self._loader, self._round = loader, world_size * loader.batch_size

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning finds the ends of steps and of the data by its count of batches.

        That was the old layout's, and may include batches of a step that was not finished.
        """
        loop: Any = trainer.fit_loop.epoch_loop
        progress, uncounted = loop.batch_progress, int(loop.restarted_on_train_batch_end)
        for counts in (progress.current, progress.total):
            counts.ready = counts.started = counts.processed = counts.completed + uncounted
        progress.increment_by(self._loader.state_dict()["row"] // self._round - progress.current.ready)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """It counts from 0 after a run that had finished, and would not validate at the end."""
        if self._loader.step == self._loader._run.timeline.end_step:
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Another of Lightning's epochs would start the stream again."""
        trainer.should_stop = True


class _DataMetrics(Callback):
    """Logs the data's metrics in the steps that Lightning writes to its loggers, and in the last.

    All processes gather them by the first one's interval, whatever their own loggers and intervals are.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._interval = loader, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interval = trainer.strategy.broadcast(trainer.log_every_n_steps)  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        loop = trainer.fit_loop
        if not self._interval or loop._should_accumulate():
            return
        is_last = trainer.should_stop or trainer.global_step == trainer.max_steps
        if is_last or (loop.epoch_loop._batches_that_stepped + 1) % self._interval == 0:
            # Lightning would make float32 of a number, which cannot hold a count of tokens.
            exact = partial(torch.tensor, dtype=torch.float64, device="cpu")
            metrics = {name: exact(value) for name, value in self._loader._gather_metrics().items()}
            pl_module.log_dict(metrics, on_step=True, on_epoch=False, logger=bool(trainer.loggers), batch_size=1)
