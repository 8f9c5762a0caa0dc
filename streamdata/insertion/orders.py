"""What each experiment asks for, as plain numbers, and the positions that follow from those.

A state keeps the orders and not the positions, which may be a hundred times as many. A run that continues it places
them again, to learn which copies have been delivered.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from streamdata.core.keyed import draw, make_key
from streamdata.core.ragged import Indices, offsets_of, unpacked_numbers
from streamdata.core.timeline import Timeline
from streamdata.insertion.placement import Area, Occupied, RangeFullError, place
from streamdata.support.errors import ConfigError

_NOTHING = np.zeros(0, dtype=np.int64)


class Order(Struct, frozen=True):
    name: str
    lengths: bytes  # of each item
    numbers: bytes  # each item's copies over all runs, or its position if there is no `area`
    key: int
    area: tuple[int, int, bool] | None  # from where to where copies may lie, and whether only at the starts of rows
    at_boundary: bool
    items_digest: int  # of the items as the file has them
    tokens_digest: int


class RunOrders(Struct, frozen=True):
    timeline: Timeline
    orders: list[Order] = []
    stop: tuple[int, int] = (0, 0)  # the row and the token at which the next run took over


class Placed(NamedTuple):
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]

    @classmethod
    def join(cls, parts: Sequence["Placed"]) -> "Placed":
        empty = cls(_NOTHING, _NOTHING.astype(np.int32), _NOTHING.astype(np.int32))
        return cls(*(np.concatenate(column) for column in zip(empty, *parts, strict=True)))

    def pick(self, chosen: np.ndarray) -> "Placed":
        return Placed(self.positions[chosen], self.items[chosen], self.repetitions[chosen])


class Delivered(NamedTuple):
    """The insertions of one experiment that one earlier run has trained on."""

    run: int
    timeline: Timeline
    order: Order
    placed: Placed


def delivered_by(runs: Sequence[RunOrders]) -> list[Delivered]:
    delivered: list[Delivered] = []
    for number, run in enumerate(runs):
        for order, placed in zip(run.orders, place_all(run, delivered), strict=True):
            ends = placed.positions + unpacked_numbers(order.lengths)[placed.items]
            trained = (run.timeline.first_token < ends) & (ends <= run.stop[1])
            delivered.append(Delivered(number, run.timeline, order, placed.pick(trained)))
    return delivered


def place_all(run: RunOrders, delivered: Sequence[Delivered]) -> list[Placed]:
    """For each order, the copies that are still due.

    Explicit insertions go first, then the others in list order, so that appending an experiment moves nothing.
    """
    done: dict[str, list[Placed]] = defaultdict(list)
    for earlier in delivered:
        done[earlier.order.name].append(earlier.placed)
    # Rows begin at multiples of their length, as placing needs it, once all positions are moved by this much.
    shift = -run.timeline.first_token % run.timeline.row_length
    explicit = {order.name: _explicit(order, Placed.join(done[order.name])) for order in run.orders if not order.area}
    lengths = {order.name: unpacked_numbers(order.lengths) for order in run.orders}
    starts = np.concatenate([_NOTHING, *(placed.positions + shift for placed in explicit.values())])
    occupied = Occupied(
        starts, starts + np.concatenate([_NOTHING, *(lengths[n][p.items] for n, p in explicit.items())])
    )
    return [
        _random(order, run.timeline, shift, Placed.join(done[order.name]), occupied)
        if order.area
        else explicit[order.name]
        for order in run.orders
    ]


def _explicit(order: Order, done: Placed) -> Placed:
    items = np.setdiff1d(np.flatnonzero(unpacked_numbers(order.lengths)), done.items).astype(np.int32)
    return Placed(unpacked_numbers(order.numbers)[items], items, np.zeros_like(items))


def _random(order: Order, timeline: Timeline, shift: int, done: Placed, occupied: Occupied) -> Placed:
    assert order.area is not None
    (low, high, at_row_starts), key = order.area, order.key
    lengths, asked = unpacked_numbers(order.lengths), unpacked_numbers(order.numbers)
    counts = np.maximum(0, asked - np.bincount(done.items, minlength=len(asked)))
    if timeline.origin:
        # With the old key, the copies that came last in the old range would come last again.
        low, key = (
            max(low, timeline.first_token) if high > timeline.first_token else low,
            make_key(key, timeline.origin),
        )
    needed = int((counts * lengths).sum())
    try:
        if needed > high - low:
            raise RangeFullError
        items, repetitions = _copies_due(asked, counts, done)
        if not needed:
            return Placed(items.astype(np.int64), items, repetitions)
        keys = draw(draw(key, np.arange(len(lengths)))[items], repetitions)
        area = Area(low + shift, high + shift, timeline.row_length, at_row_starts)
        positions = place(keys, lengths.astype(np.int32)[items], area, occupied)
        positions -= shift
        return Placed(positions, items, repetitions)
    except RangeFullError:
        raise ConfigError(
            f"Experiment '{order.name}': the range {low:,} to {high:,} is too full for {int(counts.sum()):,} more "
            f"insertions of {needed:,} tokens in all, each within a row of {timeline.row_length}. "
            "Widen the range, lengthen the run, or lower repetitions."
            + " A padded row takes one conversation, or several with placement: boundary."
            * at_row_starts
        ) from None


def _copies_due(asked: Indices, counts: Indices, done: Placed) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each item's `counts` lowest repetitions that have not been delivered."""
    items, repetitions = _numbered(asked)
    if not len(done.items):
        return items, repetitions
    due = ~np.isin(items.astype(np.int64) << 32 | repetitions, done.items.astype(np.int64) << 32 | done.repetitions)
    items, repetitions = items[due], repetitions[due]
    wanted = _numbered(np.bincount(items, minlength=len(asked)))[1] < counts[items]
    return items[wanted], repetitions[wanted]


def _numbered(counts: Indices) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    items = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return items, (np.arange(len(items)) - np.repeat(offsets_of(counts)[:-1], counts)).astype(np.int32)
