"""Writes the planned insertions into rows. No row affects another."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streamdata.core.chunks import Rows
from streamdata.core.dense import Dense
from streamdata.core.ragged import Ids, Indices
from streamdata.insertion.plan import Plan
from streamdata.support.errors import ConfigError


class Written(NamedTuple):
    row: int  # absolute
    insertion: int  # its index in the plan
    position: int  # where it starts in the end, which `placement: boundary` decides only now


class _Due(NamedTuple):
    insertion: int
    offset: int  # negative if it began in an earlier row
    item: int
    at_boundary: bool
    ids: Ids
    labels: Ids


def write_insertions(plan: Plan, rows: Rows, dense: Dense, row_starts: Indices) -> tuple[Dense, list[Written]]:
    """`dense`, made from `rows`, with its insertions. `row_starts` are the rows' global positions."""
    numbers, insertions = plan.touching(row_starts)
    if not len(numbers):
        return dense, []
    # In place, though these may be views of a lane's documents: no token is ever part of a second row.
    fields = {name: np.require(array, requirements="W") for name, array in dense.fields.items()}
    if plan.labels is not None and "labels" not in fields:
        fields["labels"] = fields["input_ids"].copy()
    dense = Dense(fields, dense.lengths, {name: array.copy() for name, array in dense.values.items()})
    items = plan.items[insertions]
    offsets = plan.positions[insertions] - row_starts[numbers]
    columns = (numbers, insertions, offsets, items, plan.at_boundary[items])
    written = []
    for number, group in groupby(zip(*(column.tolist() for column in columns), strict=True), key=lambda one: one[0]):
        due = [_Due(index, offset, item, flag, *plan.ids_and_labels(item)) for _, index, offset, item, flag in group]
        row = _Row(dense, number)
        if any(one.at_boundary for one in due):
            due = list(_make_room(row, due, _document_starts(rows, number)))
        start = int(row_starts[number])
        if any(plan.conversations):
            _refuse_padding_before_conversations(plan, due, start, int(dense.lengths[number]))
        for one in sorted(due, key=lambda one: one.item):
            row.write(one.offset, {"input_ids": one.ids, "labels": one.labels})
            written.append(
                Written(plan.timeline.first_row + plan.timeline.row_at(start), one.insertion, start + one.offset)
            )
    return dense, written


def _refuse_padding_before_conversations(plan: Plan, due: list[_Due], start: int, filled: int) -> None:
    """An explicit position cannot be moved, and a model never meets a conversation that follows padding."""
    for one in due:
        experiment = int(plan.experiment_of[one.item])
        if one.offset > filled and plan.conversations[experiment] and plan.is_explicit[one.item]:
            raise ConfigError(
                f"Experiment '{plan.experiments[experiment].name}', line {plan.lines[one.item]}: position "
                f"{start + one.offset} lies behind padding. Give the conversation the start of its row, {start}."
            )
        filled = max(filled, one.offset + len(one.ids))


class _Row:
    def __init__(self, dense: Dense, number: int) -> None:
        self._fields = {name: array[number] for name, array in dense.fields.items()}
        self._lengths, self._values, self._number = dense.lengths, dense.values, number
        self.width = len(self._fields["input_ids"])

    def write(self, offset: int, values: Mapping[str, Ids]) -> None:
        """A field that `values` lacks gets the ids."""
        ids = values["input_ids"]
        start, stop = max(0, offset), min(self.width, offset + len(ids))
        for name, array in self._fields.items():
            if name != "position_ids":
                array[start:stop] = values.get(name, ids)[start - offset : stop - offset]
                continue
            # The insertion is a document of its own, and so is what remains of the one that it ends in.
            array[start:stop] = np.arange(stop - start)
            restarts = np.flatnonzero(array[stop:] == 0)
            remainder = int(restarts[0]) if len(restarts) else self.width - stop
            array[stop : stop + remainder] = np.arange(remainder)
        if start == 0 and stop >= self._lengths[self._number]:  # nothing is left of the row's record
            for array in self._values.values():
                array[self._number] = None
        if stop > self._lengths[self._number]:
            self._lengths[self._number] = stop

    def push(self, start: int, stop: int, distance: int) -> None:
        """Move `start:stop` to the right; what passes `stop` is lost."""
        for array in self._fields.values():
            array[start + distance : stop] = array[start : stop - distance].copy()
        if start <= (length := self._lengths[self._number]) < stop:
            self._lengths[self._number] = min(stop, length + distance)


def _document_starts(rows: Rows, number: int) -> list[int]:
    pieces = rows.slice(number, number + 1).pieces
    return [*pieces.offsets[:-1][pieces.tags["part"] == 0].tolist(), int(pieces.offsets[-1])]


def _make_room(row: _Row, due: list[_Due], boundaries: list[int]) -> Iterator[_Due]:
    """Give each boundary insertion its final offset. Those that overwrite stay put, so pushing stops at them."""
    start, movable = 0, []
    for one in due:
        if one.at_boundary:
            movable.append(one)
            continue
        yield from _open_gaps(row, movable, start, one.offset, boundaries)
        yield one
        start, movable = max(start, one.offset + len(one.ids)), []
    yield from _open_gaps(row, movable, start, row.width, boundaries)


def _open_gaps(row: _Row, movable: list[_Due], start: int, stop: int, boundaries: list[int]) -> Iterator[_Due]:
    last = stop - sum(len(one.ids) for one in movable)
    cut, pushed = start, 0
    for one in movable:
        wanted = one.offset - pushed
        cut = min((b for b in boundaries if cut <= b <= last), key=lambda b: abs(b - wanted), default=cut)
        row.push(cut + pushed, stop, len(one.ids))
        yield one._replace(offset=cut + pushed)
        pushed += len(one.ids)
