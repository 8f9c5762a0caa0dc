"""Has the Trainer's loop follow the stream: its length, its epochs and its batch sizes.

The Trainer assumes epochs of one length and one batch size. So each stretch in which neither changes is handed to it
as an epoch of its own, and only those that end a real epoch are announced as such.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, cast

from transformers import TrainerCallback

from streamdata.integrations.huggingface.batches import Batches
from streamdata.integrations.huggingface.loaders import StreamLoaders
from streamdata.runtime.program.length import Epochs
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError


class Pace(TrainerCallback):
    """One loop over a stream with a length. As the first callback, it tells the others how many epochs are done."""

    def __init__(self, batches: Batches) -> None:
        self.loader, self.timeline = batches.loader, batches.loader._run.timeline
        self._batches, self.running = batches, batches.run()
        starts = self.timeline.epoch_starts[:-1] or [self.timeline.first_step]
        self.edges = [*starts, cast(int, self.timeline.end_step)]  # of the epochs; `steps` is one
        self._epochs = length.epochs if isinstance(length := batches.loader._run.length, Epochs) else 1

    @property
    def epoch(self) -> int:
        return bisect_right(self.edges, self.loader.step) - 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        epoch = bisect_right(self.edges, self.loader.step - 1) - 1
        start, end = self.edges[epoch : epoch + 2]
        state.epoch = epoch + min(1, self._epochs - epoch) * (self.loader.step - start) / (end - start)

    def stretches(self, epoch: int) -> list[int]:
        """The steps at which what is left of the epoch changes its batch size, and its end."""
        if self.loader.step < self.edges[epoch]:  # a callback has cut the last epoch short
            self.loader.seek(self.edges[epoch])
            self.running = self._batches.run()
        end = self.edges[epoch + 1]
        changes = [step for step, _ in self.timeline.batch_sizes if step < end]
        return [step for step in [*changes, end] if step > self.loader.step]


class StreamPacing(StreamLoaders):
    _pace: Pace | None = None

    def _require_batch_sizes(self, stream: Stream) -> None:
        sizes = sorted({size for _, size in stream._run.program.timeline.batch_sizes})
        if (rows := self.get_total_train_batch_size(self.args)) not in sizes:
            raise ConfigError(
                f"The Trainer takes {rows} rows a step (batch size {self._train_batch_size} x "
                f"gradient_accumulation_steps {self.args.gradient_accumulation_steps} x {self._layout[1]} rank(s)), "
                f"but the stream's global_batch_size is {' or '.join(map(str, sizes))}. Make the two equal."
            )
        if len(sizes) > 1 and self.is_deepspeed_enabled:
            raise ConfigError(
                "DeepSpeed fixes the gradient accumulation, so it cannot follow a schedule of batch sizes. "
                "Train with one size, and go on with the next in a stream that has continue_from(checkpoint)."
            )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._pace = None
        if not isinstance(dataloader, Batches) or dataloader.loader._run.length is None:
            return super().set_initial_training_values(args, dataloader)
        self._pace = pace = Pace(dataloader)
        self.callback_handler.callbacks.insert(0, pace)
        steps, step_rows = pace.edges[1] - pace.edges[0], self.get_total_train_batch_size(args)
        rows = cast(int, pace.timeline.rows)
        trained_rows = rows * args.max_steps // (pace.edges[-1] - pace.edges[0])
        batches = steps * args.gradient_accumulation_steps
        return len(pace.edges) - 1, steps, rows, trained_rows, step_rows, batches, args.max_steps

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        epochs_done, batches_done = super()._init_training_state(*arguments, **keywords)
        if (pace := self._pace) is None:
            return epochs_done, batches_done
        return pace.epoch if self.state.global_step < self.args.max_steps else len(pace.edges), 0

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            if (pace := self._pace) is not None:
                pace.running.close()
                self.remove_callback(pace)
                self._pace = None

    def _run_epoch(self, *arguments: Any, **given: Any) -> Any:
        if not isinstance(batches := given.get("train_dataloader"), Batches):
            return super()._run_epoch(*arguments, **given)
        given["steps_trained_in_current_epoch"] = 0  # the loader is at its place, so nothing is to be passed over
        if (pace := self._pace) is None:
            return self._run_pass(batches, given)
        for end in (ends := pace.stretches(given["epoch"])):
            steps, accumulation = end - pace.loader.step, pace.loader.batches_per_step
            given |= {"num_update_steps_per_epoch": steps, "steps_in_epoch": steps * accumulation}
            with self._stretch(accumulation, ends_epoch=end == ends[-1]):
                super()._run_epoch(**given | {"train_dataloader": pace.running})
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
            given["resume_from_checkpoint"] = None  # its random state is loaded once
        return None

    @contextmanager
    def _stretch(self, accumulation: int, *, ends_epoch: bool) -> Iterator[None]:
        handler, usual = self.callback_handler, self.args.gradient_accumulation_steps
        announce = handler.on_epoch_end

        def on_epoch_end(args: Any, state: Any, control: Any) -> Any:
            over = ends_epoch or control.should_epoch_stop or control.should_training_stop
            return announce(args, state, control) if over else control

        self.args.gradient_accumulation_steps, handler.on_epoch_end = accumulation, on_epoch_end
        try:
            yield
        finally:
            self.args.gradient_accumulation_steps = usual
            del handler.on_epoch_end

    def _run_pass(self, batches: Batches, given: dict[str, Any]) -> None:
        """One epoch of a stream without a length. A checkpoint may have left nothing of it."""
        loader = batches.loader
        if given["epoch"] > given["epochs_trained"]:
            loader.set_epoch(loader._position.epoch + 1)  # also where a callback has cut the last one short
        if given["epoch"] == given["epochs_trained"] and given["resume_from_checkpoint"] is not None:
            self._load_rng_state(given["resume_from_checkpoint"])  # before a data_collator draws from it
            given["resume_from_checkpoint"] = None
        begun = loader.step > 0
        with closing(batches.run()) as running:
            if (first := list(islice(running, 1))) or not begun:
                super()._run_epoch(**given | {"train_dataloader": chain(first, running)})
