"""`shuffle`: permutes one window after another. Its state is where the window began, never the records."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from pydantic import Field

from streamdata.core.chunks import join_tags, pool
from streamdata.core.cursor import CHUNK_ITEMS, Cursor, Scope
from streamdata.core.keyed import permutation
from streamdata.core.options import Options
from streamdata.core.stage import Anchor, Output, State, Transform

# Mixing comes from the units that are open side by side far more than from the window.
OPEN_UNITS = 32
LEAST_OPEN_UNITS = 2
LEAST_WINDOW = 256
LEAST_WINDOW_BYTES = 4 << 20


class ShuffleOptions(Options):
    buffer: int = Field(10_000, ge=1, description="Records in a window, over all lanes.")
    max_bytes: int = Field(256 << 20, ge=1, description="Bytes of source data in a window, over all lanes.")


@dataclass(frozen=True, eq=False)
class Shuffle(Transform):
    name = "shuffle"

    options: ShuffleOptions
    open_units: int = OPEN_UNITS
    parts: int = 1  # how many stages share the buffer, when one shuffle is moved onto a mix's inputs

    def settings(self) -> dict[str, Any]:
        return self.options.changed()

    def run(self, scope: Scope, state: State) -> Output:
        lane, options = scope.lane, self.options
        items = max(options.buffer // (lane.count * self.parts), min(options.buffer, LEAST_WINDOW))
        nbytes = max(options.max_bytes // (lane.count * self.parts), min(options.max_bytes, LEAST_WINDOW_BYTES))
        first, saved = state or (0, None)
        with scope.open(self.input, saved, open_units=max(LEAST_OPEN_UNITS, self.open_units // lane.count)) as source:
            for number in count(first):
                yield Anchor([number, source.state()])
                if not (parts := _read_window(source, items, nbytes)):
                    return
                window, tags = pool(parts), join_tags([part.tags for part in parts])
                order = permutation(lane.key(self.name, self.ordinal, number), len(tags))
                for start in range(0, len(tags), CHUNK_ITEMS):
                    # The due times stay where they were, so that an interleave further on keeps its pace.
                    slots, chosen = tags[start : start + CHUNK_ITEMS], order[start : start + CHUNK_ITEMS]
                    yield window.pick(chosen).retag(due=slots["due"], span=slots["span"])
                del window, parts


def _read_window(source: Cursor, items: int, nbytes: int) -> list[Any]:
    """Chunks of up to `items` items in all, ending with the one that reaches `nbytes`."""
    parts: list[Any] = []
    while items and nbytes > 0 and (ahead := source.peek()) is not None:
        sizes = np.cumsum(ahead.tags["size"][:items])
        taken = min(len(sizes), int(np.searchsorted(sizes, nbytes)) + 1)
        parts.append(source.advance(taken))
        items, nbytes = items - taken, nbytes - int(sizes[taken - 1])
    return parts
