"""The place in the data that the weights stand for, which trails the loader's own while a step is under way."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from streamdata.runtime.lanes.blocks import Position


class TrainedPlace:
    """Whenever the count of steps has changed, the weights hold all batches handed out so far.

    The loader asks before each batch and each state, so it does not matter when a framework saves, or in which order
    it calls its hooks.
    """

    def __init__(self, count_steps: Callable[[], object], position: Position) -> None:
        self._count_steps = count_steps
        self.reset(position)

    def reset(self, position: Position) -> None:
        self._noted = (self._count_steps(), position)

    def given(self, handed_out: Position) -> Position:
        if self._count_steps() != self._noted[0]:
            self.reset(handed_out)
        return self._noted[1]


class OptimizerSteps:
    """Counts the steps of an optimizer, or with None those of every optimizer in the process, while `counts()`."""

    def __init__(self, optimizer: Any = None, counts: Callable[[], bool] = lambda: True) -> None:
        self._steps, self._counts = 0, counts
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # accelerate and Lightning wrap theirs
            optimizer = optimizer.optimizer
        register = register_optimizer_step_post_hook if optimizer is None else optimizer.register_step_post_hook
        counter = weakref.ref(self)  # so that the hook does not keep a loader alive

        def count(*_: object) -> None:
            if (alive := counter()) is not None and alive._counts():
                alive._steps += 1

        register(count)

    def __call__(self) -> int:
        return self._steps


class _Stretch:
    """The time up to the next step of any optimizer in the process."""

    is_over = False


class _Stretches:
    """Gives another object after each step. Its hook reads no count, which `torch.compile` would compile anew for."""

    def __init__(self) -> None:
        self._present = _Stretch()
        register_optimizer_step_post_hook(self._end_present)

    def _end_present(self, *_: object) -> None:
        self._present.is_over = True

    def __call__(self) -> _Stretch:
        if self._present.is_over:
            self._present = _Stretch()
        return self._present


_stretches = cache(_Stretches)


class LoopProgress:
    """How far one loop has been trained on, so that a new loop after a `break` neither repeats nor loses a batch.

    A look at some batches and an evaluation must leave the place as it is. They have no optimizer step between their
    batches, which tells them from training. Make it just before the first batch is handed out.
    """

    def __init__(self, start: Position, *, is_run_of_steps: bool) -> None:
        self._start, self._is_run_of_steps = start, is_run_of_steps
        self._place, self._trains = TrainedPlace(_stretches(), start), False

    def note_another_batch(self, handed_out: Position) -> None:
        # A run of steps is for training, and may take each step's batches in a loop of their own.
        self._trains = self._place.given(handed_out).row > self._start.row or self._is_run_of_steps

    def trained_place(self, handed_out: Position) -> Position:
        return self._place.given(handed_out) if self._trains else self._start
