"""The place in the data that the weights stand for, which trails the loader's own while a step is under way."""

import weakref
from collections.abc import Callable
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
