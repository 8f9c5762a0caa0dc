"""Merging by due time, for the open units of a source and the inputs of an interleave alike."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from streamdata.core.chunks import Items, pool
from streamdata.core.cursor import Cursor, Scope, chunk_bytes
from streamdata.core.lane import Lane
from streamdata.core.ragged import Indices
from streamdata.core.stage import Anchor, Output, Stage

LAST_DUE = 1 - 2.0**-20  # a pass ends before 1, where the next one begins


def merge_order(dues: Sequence[NDArray[np.float64]]) -> tuple[Indices, Indices]:
    """The order in which items go if the earliest due among the inputs' next items always goes first.

    `dues` are those of the items in hand. The order stops where one input runs out, since its next item is unknown.
    Returns each item's input, and its place within that input.
    """
    lengths = np.array([len(due) for due in dues])
    ends = np.cumsum(lengths)
    order = np.argsort(np.concatenate([np.maximum.accumulate(due) for due in dues]), kind="stable")
    inputs = np.repeat(np.arange(len(dues)), lengths)[order]
    known = int(np.argmax(order == ends[inputs] - 1)) + 1
    return inputs[:known], (order - (ends - lengths)[inputs])[:known]


def take_in_order(cursors: Sequence[Cursor[Items]], inputs: Indices) -> Items:
    """Advance the cursors, one item for each entry of `inputs`."""
    counts = np.bincount(inputs, minlength=len(cursors)).tolist()
    parts = [cursor.advance(count) for cursor, count in zip(cursors, counts, strict=True) if count]
    taken: Items = parts[0] if len(parts) == 1 else pool(parts).pick(np.argsort(np.argsort(inputs, kind="stable")))
    return taken


def look_ahead(cursor: Cursor[Items], among: int) -> Items | None:
    return cursor.look_ahead(chunk_bytes(cursor.scope.lane) // min(among, 8))


def merge(scope: Scope, inputs: Mapping[str, tuple[Stage[Items], Lane]]) -> Output[None, Items]:
    """Every item of every input once, in the order of their `due`."""
    with ExitStack() as stack:
        live = [stack.enter_context(scope.open(name, *stage_and_lane)) for name, stage_and_lane in inputs.items()]
        yield Anchor(None)
        while live := [cursor for cursor in live if cursor.peek() is not None]:
            yield Anchor(None)
            if len(live) == 1:
                yield live[0].advance(len(live[0].ahead))
                continue
            for cursor in live:
                look_ahead(cursor, len(live))
            yield take_in_order(live, merge_order([cursor.ahead.tags["due"] for cursor in live])[0])
