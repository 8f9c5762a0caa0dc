"""Measures how long each stage works, so that a loader which is waited for can name the slowest."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from streamdata.core.stage import Stage


class StageClock:
    """The seconds of each stage on one thread, without those of its inputs. `Cursor` pulls from stages through it.

    A stage that is not in the tree, such as a source's reader, counts for the one that runs it.
    """

    def __init__(self, root: Stage) -> None:
        stages = list(root.walk())
        self._places = {stage: place for place, stage in enumerate(stages)}
        self._seconds = [0.0] * len(stages)
        self._in_inputs = 0.0  # of the stage at work, during its present pull

    def next_of(self, stage: Stage, output: Iterator[Any]) -> Any:
        """The stage's next output, or None at its end."""
        if (place := self._places.get(stage)) is None:
            return next(output, None)
        in_siblings, self._in_inputs, started = self._in_inputs, 0.0, perf_counter()
        try:
            return next(output, None)
        finally:
            elapsed = perf_counter() - started
            self._seconds[place] += elapsed - self._in_inputs
            self._in_inputs = in_siblings + elapsed

    def take(self) -> np.ndarray:
        """The seconds since the last call, in the order of `root.walk()`."""
        seconds, self._seconds = self._seconds, [0.0] * len(self._seconds)
        return np.array(seconds)
