"""What a source must be told in order to read only the records that earlier runs have left."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from streamdata.core.ragged import Indices

# Which of a unit's records are left for a pass. Given their children's numbers, it tells of those; else of any child.
IsLeft = Callable[[Indices, Indices | None], np.ndarray]


class Offer(Protocol):
    """What the runs before one have left for each of its passes."""

    depth: int  # from this pass on, that is everything

    def sizes(self, level: int) -> Indices: ...

    def weights(self, file: int, weights: list[int], level: int) -> list[int]: ...

    def is_left(self, file: int, weights: list[int], unit: int, level: int) -> IsLeft | None: ...
