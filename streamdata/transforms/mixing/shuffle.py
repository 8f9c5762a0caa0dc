"""`shuffle`: permutes one window after another. Its state is where the window began, never the records."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np
from pydantic import Field

from streamdata.core.chunks import Items, Tags, join_tags, pool
from streamdata.core.counts import holding_back
from streamdata.core.cursor import CHUNK_ITEMS, Cursor, Scope, chunk_bytes
from streamdata.core.edition import FIRST, Edition
from streamdata.core.keyed import permutation
from streamdata.core.lane import Lane
from streamdata.core.ragged import Indices
from streamdata.core.stage import Anchor, Output, Stage, State, Transform
from streamdata.support.options import Options
from streamdata.transforms.registry import transform

LEAST_OPEN_UNITS = 2
LEAST_WINDOW = 256
LEAST_WINDOW_BYTES = 4 << 20


class ShuffleOptions(Options):
    buffer: int | None = Field(None, ge=1, description="Records in a window, over all lanes. Default: 110,000.")
    max_bytes: int = Field(256 << 20, ge=1, description="Bytes of source data in a window, over all lanes.")


@transform(ShuffleOptions, "records", "documents")
def shuffle(source: Stage, buffer: int | None = None, *, max_bytes: int | None = None) -> Stage:
    """Read many units of the files side by side in seeded order, and shuffle one window of records after another.

    A window holds `buffer` records (110,000) or `max_bytes` of source data (256 MiB), counted over all lanes.

        sd.source("corpus/").shuffle()
    """
    return Shuffle(source, ShuffleOptions.from_call("shuffle", locals()))


class WindowState(State, frozen=True):
    window: int = 0


@dataclass(frozen=True, eq=False)
class Shuffle(Transform[Items, Items, WindowState]):
    name = "shuffle"
    state_type = WindowState

    options: ShuffleOptions
    edition: Edition = FIRST
    parts: int = 1  # how many stages share the buffer, when one shuffle is moved onto a mix's inputs

    @property
    def moves_onto_inputs(self) -> bool:
        return True

    def shared_among(self, count: int) -> Self:
        return replace(self, parts=self.parts * count)

    def in_edition(self, edition: Edition) -> "Shuffle":
        usual = {"buffer": None} if self.options.buffer == edition.shuffle_buffer else {}
        return replace(self, options=self.options.model_copy(update=usual), edition=edition)

    def settings(self) -> dict[str, Any]:
        return self.options.changed()

    def lane_for(self, name: str, lane: Lane, state: WindowState | None) -> Lane:
        open_units = self.edition.open_units * (lane.portion if self.edition.shuffle_by_share else 1)
        return replace(lane, open_units=max(LEAST_OPEN_UNITS, round(open_units) // lane.count))

    def window(self, lane: Lane) -> tuple[int, int]:
        """The most records and bytes in one."""
        buffer, max_bytes = self.options.buffer or self.edition.shuffle_buffer, self.options.max_bytes
        # A buffer that the user has given to one input is that input's alone.
        by_share = self.edition.shuffle_by_share and (self.parts > 1 or self.options.buffer is None)
        sharers = lane.count / lane.portion if by_share else lane.count * self.parts
        items = max(int(buffer // sharers), min(buffer, LEAST_WINDOW))
        return items, max(int(max_bytes // sharers), min(max_bytes, LEAST_WINDOW_BYTES))

    def run(self, scope: Scope, state: WindowState | None) -> Output[WindowState, Items]:
        lane, (items, nbytes) = scope.lane, self.window(scope.lane)
        with scope.open("input", self.input, self.lane_for("input", lane, state)) as source:
            for number in count(state.window if state else 0):
                yield Anchor(WindowState(number))
                if not (parts := _read_window(source, items, nbytes)):
                    scope.read_ahead = {}
                    return
                window, tags, read = pool(parts), join_tags([part.tags for part in parts]), source.totals()
                order = permutation(lane.key(self.name, self.ordinal, number), len(tags))
                size = -(-len(tags) // max(-(-len(tags) // CHUNK_ITEMS), round(tags["size"].sum() / chunk_bytes(lane))))
                dues, spans = self._times(tags, order)
                for part in (slice(start, start + size) for start in range(0, len(tags), size)):
                    chunk = window.pick(order[part]).retag(due=dues[part], span=spans[part])
                    scope.count_each(chunk.tags, "given")
                    given = {key.source: amount for key, amount in scope.counts.items() if key.what == "given"}
                    scope.read_ahead = holding_back(read, given)
                    yield chunk
                del window, parts

    def _times(self, tags: Tags, order: Indices) -> tuple[np.ndarray, np.ndarray]:
        """A window takes as long as it did before, so that an interleave further on keeps its pace."""
        dues, spans = tags["due"], tags["span"]
        if not (self.edition.shuffle_keeps_sizes and len(tags) > 1 and spans.all()):
            return dues, spans
        ends = np.cumsum(spans := spans[order])
        return np.interp(ends - spans, [0, ends[-1] - spans[-1]], [dues.min(), dues.max()]), spans


def _read_window(source: Cursor[Items], items: int, nbytes: int) -> list[Items]:
    """Chunks of up to `items` items in all, ending with the one that reaches `nbytes`."""
    parts: list[Items] = []
    while items and nbytes > 0 and (ahead := source.peek()) is not None:
        sizes = np.cumsum(ahead.tags["size"][:items])
        taken = min(len(sizes), int(np.searchsorted(sizes, nbytes)) + 1)
        parts.append(source.advance(taken))
        items, nbytes = items - taken, nbytes - int(sizes[taken - 1])
    return parts
