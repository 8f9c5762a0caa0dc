"""`pack` and `pad`: documents to rows."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from streamdata.core.chunks import Documents, Rows, join
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.keyed import permutation
from streamdata.core.options import Options
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.stage import Anchor, Kind, Output, State, Transform
from streamdata.transforms.fit import Overflow

BEST_FIT_WINDOW_ROWS = 256


class PackOptions(Options):
    length: int = Field(ge=1, description="Tokens in a row.")
    isolate: bool = Field(False, description="Add position_ids that restart at each document.")
    strategy: Literal["concat", "best_fit"] = Field("concat", description="best_fit keeps documents whole.")
    overflow: Overflow | None = Field(
        None, description="For best_fit, a document longer than a row. Default: split for text, drop for chat."
    )

    @model_validator(mode="after")
    def _overflow_needs_best_fit(self) -> Self:
        if self.overflow and self.strategy == "concat":
            raise ValueError("overflow belongs to strategy='best_fit'; without it a document runs on in the next row")
        return self


class PadOptions(Options):
    length: int = Field(ge=1, description="Tokens in a row.")
    overflow: Literal["drop", "truncate", "error"] = Field("drop", description="A document longer than a row.")


@dataclass(frozen=True, eq=False)
class MakeRows(Transform):
    options: PackOptions | PadOptions

    @property
    def kind(self) -> Kind:
        return "rows"

    @property
    def length(self) -> int:
        return self.options.length

    @property
    def isolate(self) -> bool:
        return isinstance(self.options, PackOptions) and self.options.isolate

    def settings(self) -> dict[str, Any]:
        return self.options.changed()


@dataclass(frozen=True, eq=False)
class Pad(MakeRows):
    name = "pad"

    def run(self, scope: Scope, state: State) -> Output:
        with scope.open(self.input, state) as source:
            yield Anchor(source.state())
            while (documents := source.next()) is not None:
                yield Rows(documents, np.arange(len(documents) + 1))
                yield Anchor(source.state())


@dataclass(frozen=True, eq=False)
class Pack(MakeRows):
    """Lays the documents end to end. Its state is the next document and how many of its tokens are used."""

    name = "pack"

    def run(self, scope: Scope, state: State) -> Output:
        saved, used = state or (None, 0)
        with scope.open(self.input, saved) as source:
            while True:
                yield Anchor([source.state(), used])
                if (ahead := source.peek()) is None:
                    return
                if (total := int(ahead.offsets[-1])) - used >= self.length:
                    rows, used = _cut(source, np.arange(used, total + 1, self.length))
                else:
                    rows, used = _row_across_chunks(source, used, self.length)
                yield rows


def _cut(source: Cursor, edges: Indices) -> tuple[Rows, int]:
    """The rows between these offsets into what lies ahead, and how many tokens they use of the next document."""
    documents: Documents = source.peek()
    pieces = documents.split(edges)
    bounds = np.searchsorted(pieces.offsets, edges)
    finished = int(np.searchsorted(documents.offsets, edges[-1], side="right")) - 1
    source.advance(finished)
    rows = Rows(pieces.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])
    return rows, int(edges[-1] - documents.offsets[finished])


def _row_across_chunks(source: Cursor, used: int, room: int) -> tuple[Rows, int]:
    parts = []
    while room and (ahead := source.peek()) is not None:
        stop = min(int(ahead.offsets[-1]), used + room)
        room -= stop - used
        part, used = _cut(source, np.array([used, stop]))
        parts.append(part.pieces)
    pieces = join(parts)
    return Rows(pieces, np.array([0, len(pieces)])), used


@dataclass(frozen=True, eq=False)
class BestFit(MakeRows):
    """Packs a window of whole documents, longest first, each into the fullest row that takes it."""

    name = "pack"

    def run(self, scope: Scope, state: State) -> Output:
        first, saved = state or (0, None)
        with scope.open(self.input, saved) as source:
            for number in count(first):
                yield Anchor([number, source.state()])
                if (window := _read_tokens(source, BEST_FIT_WINDOW_ROWS * self.length)) is None:
                    return
                rows = _best_fit(window.lengths.tolist(), self.length)
                # Otherwise each window would run from its longest documents to its shortest.
                rows = [sorted(rows[i]) for i in permutation(scope.lane.key("best_fit", number), len(rows)).tolist()]
                yield Rows(window.pick(np.concatenate(rows)), offsets_of(list(map(len, rows))))


def _read_tokens(source: Cursor, tokens: int) -> Documents | None:
    """As many documents as fit into this many tokens."""
    parts: list[Documents] = []
    while (ahead := source.peek()) is not None:
        if not (fitting := int(np.searchsorted(ahead.offsets, tokens, side="right")) - 1):
            break
        parts.append(source.advance(fitting))
        tokens -= int(parts[-1].offsets[-1])
    return join(parts) if parts else None


def _best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # free tokens and row, in order
    for document in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        place = bisect_left(room, (lengths[document], 0))
        if place < len(room):
            free, row = room.pop(place)
        else:
            free, row = capacity, len(rows)
            rows.append([])
        rows[row].append(document)
        insort(room, (free - lengths[document], row))
    return rows
