"""Every insertion of a run, as sorted arrays that rows look theirs up in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from streamdata.core.keyed import draw
from streamdata.core.ragged import Ids, Indices, offsets_of
from streamdata.core.timeline import Timeline
from streamdata.insertion.contents import content_hash
from streamdata.insertion.experiments import Declared, Explicit
from streamdata.insertion.items import ItemId
from streamdata.insertion.orders import Delivered, RunOrders
from streamdata.tokenization.base import Encoded


def overlaps(starts: Indices, stops: Indices) -> NDArray[np.bool_]:
    """Which of these spans, in order of their starts, share a position with another."""
    marks = np.zeros(len(starts), dtype=bool)
    marks[1:] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    marks[:-1] |= stops[:-1] > starts[1:]
    return marks


@dataclass(frozen=True, eq=False)
class Plan:
    """`positions`, `items` and `repetitions` have an entry for each insertion, in order of position.

    Items are numbered through all experiments in list order, which is also who wins where explicit ones overlap.
    """

    timeline: Timeline
    experiments: Sequence[Declared]
    orders: RunOrders
    delivered: Sequence[Delivered]  # by the runs that this one continues; the arrays hold only what is still due
    truncated: list[int]  # items, by experiment
    filtered: list[int]
    conversations: list[bool]
    first_items: Indices  # of each experiment
    tokens: Encoded
    labels: Ids | None  # beside the ids, if any item is a conversation
    ids: list[ItemId | None] | None  # the items' own, if any experiment has `id_key`
    lines: Indices
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def lengths(self) -> Indices:
        return np.diff(self.tokens.offsets)

    @cached_property
    def experiment_of(self) -> Indices:
        return np.repeat(np.arange(len(self.experiments)), np.diff(self.first_items))

    @cached_property
    def at_boundary(self) -> NDArray[np.bool_]:
        flags = [getattr(one.options, "placement", None) == "boundary" for one in self.experiments]
        return np.array(flags, dtype=bool)[self.experiment_of]

    @cached_property
    def is_explicit(self) -> NDArray[np.bool_]:
        return np.array([isinstance(one.options, Explicit) for one in self.experiments], bool)[self.experiment_of]

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return np.array([content_hash(*self.ids_and_labels(i)) for i in range(len(self.lines))], dtype=np.uint64)

    @cached_property
    def overlapping(self) -> NDArray[np.bool_]:
        """For each insertion, whether it shares a position with another."""
        explicit = np.flatnonzero(self.is_explicit[self.items])
        starts = self.positions[explicit]
        marks = np.zeros(len(self), dtype=bool)
        marks[explicit] = overlaps(starts, starts + self.lengths[self.items[explicit]])
        return marks

    def count_reaching_past(self, position: int) -> int:
        return int(np.count_nonzero(self.positions + self.lengths[self.items] > position))

    def ids_and_labels(self, item: int) -> tuple[Ids, Ids]:
        ids = self.tokens.document(item)
        return ids, ids if self.labels is None else Encoded(self.labels, self.tokens.offsets).document(item)

    def content(self, insertion: int) -> Ids:
        return self.tokens.document(int(self.items[insertion]))

    @cached_property
    def _longest_crossing(self) -> int:
        return int(self.lengths[self.is_explicit].max(initial=0))

    def touching(self, row_starts: Indices) -> tuple[Indices, Indices]:
        """Pairs of a row, as an index into `row_starts`, and an insertion that has tokens in it."""
        first = np.searchsorted(self.positions, row_starts - self._longest_crossing)
        last = np.searchsorted(self.positions, row_starts + self.timeline.row_length)
        rows = np.repeat(np.arange(len(row_starts)), last - first)
        insertions = np.arange(len(rows)) + (first - offsets_of(last - first)[:-1])[rows]
        reaches = self.positions[insertions] + self.lengths[self.items[insertions]] > row_starts[rows]
        return rows[reaches], insertions[reaches]

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        keys = (self.hashes + self.at_boundary)[self.items]
        keys[1:] += np.uint64(2) * (self.overlapping[1:] & self.overlapping[:-1] & (self.items[1:] < self.items[:-1]))
        sums = np.zeros(len(self) + 1, dtype=np.uint64)
        np.cumsum(draw(keys, self.positions), out=sums[1:])
        return sums

    def digest_before(self, position: int) -> str:
        """Of the insertions that have shaped the run up to this position."""
        start = self.timeline.token_of(0)
        first, last = np.searchsorted(self.positions, [start, position]).tolist()
        crossing = [i for i in self.touching(np.array([start]))[1].tolist() if i < first] if position > start else []
        spans = [(first, last), *((i, i + 1) for i in crossing)]
        total = sum(int(self._digests[b]) - int(self._digests[a]) for a, b in spans) % (1 << 64)
        return f"{last - first + len(crossing)} insertion(s), {total:016x}"
