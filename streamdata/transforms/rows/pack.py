"""`pack` and `pad`: documents to rows."""

from bisect import bisect_left, insort
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from streamdata.core.chunks import Documents, Rows, join
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.edition import Edition
from streamdata.core.keyed import permutation
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.stage import Anchor, Kind, Output, S, Stage, State, Transform
from streamdata.support.errors import ConfigError
from streamdata.support.options import OptionError, Options
from streamdata.transforms.mixing.shuffle import WindowState
from streamdata.transforms.registry import transform
from streamdata.transforms.rows.fit import Fit, Overflow

BEST_FIT_WINDOW_ROWS = 256
LONGEST_ROW = 1 << 27


class PackOptions(Options):
    length: int = Field(ge=1, le=LONGEST_ROW, description="Tokens in a row.")
    isolate: bool = Field(False, description="Add position_ids that restart at each document. Default for chats: true.")
    strategy: Literal["concat", "best_fit"] = Field(
        "concat", description="best_fit keeps documents whole, and is the default for chats."
    )
    overflow: Overflow | None = Field(
        None, description="For best_fit, a document longer than a row. Default: split for text, drop for chat."
    )


class PadOptions(Options):
    length: int = Field(ge=1, le=LONGEST_ROW, description="Tokens in a row.")
    overflow: Literal["drop", "truncate", "error"] = Field("drop", description="A document longer than a row.")


@transform(PackOptions, "documents")
def pack(
    source: Stage,
    length: int,
    *,
    isolate: bool | None = None,
    strategy: Literal["concat", "best_fit"] | None = None,
    overflow: Overflow | None = None,
) -> Stage:
    """Rows of `length` tokens, with `input_ids` and unshifted `labels`.

    `isolate=True` adds `position_ids` that restart at each document. `strategy="best_fit"` keeps documents whole.
    Both are the default for conversations. Under best fit, `overflow=` says what becomes of a document that is longer
    than a row: `"split"`, `"drop"`, `"truncate"` or `"error"`.

        sd.source("corpus/").tokenize("gpt2").pack(1024, isolate=True)
    """
    checked = PackOptions.from_call("pack", locals())
    if checked.overflow and strategy is None and source.has("chat"):
        checked = checked.model_copy(update={"strategy": "best_fit"})
    if checked.strategy == "concat":
        if checked.overflow:
            fault = "overflow belongs to strategy='best_fit'; without it a document runs on in the next row."
            raise OptionError("pack", [((), fault)])
        return Pack(_packable(source, "pack"), checked)
    if source.has("chat") and source.has("tokenize") and not checked.overflow:
        raise ConfigError("pack: this mix has text and chats. Say what becomes of long ones with overflow=.")
    usual: Overflow = "drop" if source.has("chat") else "split"
    fit = Fit(_packable(source, "pack"), checked.length, checked.overflow or usual, bool(checked.overflow))
    # Naming the default leaves saved states valid.
    return BestFit(fit, checked.model_copy(update={"overflow": None}) if checked.overflow == usual else checked)


@transform(PadOptions, "documents")
def pad(source: Stage, length: int, *, overflow: Literal["drop", "truncate", "error"] | None = None) -> Stage:
    """One document in each row of `length` tokens, with `attention_mask`.

    `overflow=` says what becomes of a longer one: `"drop"` (the default, counted), `"truncate"` or `"error"`.

        sd.source("reviews.jsonl").tokenize("gpt2").pad(512, overflow="truncate")
    """
    checked = PadOptions.from_call("pad", locals())
    return Pad(Fit(_packable(source, "pad"), checked.length, checked.overflow, overflow is not None), checked)


def _packable(source: Stage, name: str) -> Stage:
    if maker := next((stage for stage in source.walk() if not stage.collator.packs), None):
        raise ConfigError(f"{name} cannot follow {maker.name}, whose loader() pads each batch itself. Remove it.")
    return source


@dataclass(frozen=True, eq=False)
class MakeRows(Transform[Documents, Rows, S]):
    strategy: ClassVar[Literal["concat", "best_fit", "pad"]]

    options: PackOptions | PadOptions

    @property
    def kind(self) -> Kind:
        return "rows"

    @property
    def length(self) -> int:
        return self.options.length

    def settings(self) -> dict[str, Any]:
        return self.options.changed()


def _for_chats(stage: "Pack | BestFit", edition: Edition) -> Stage:
    """Whole and apart, unless the user has said otherwise."""
    if not (edition.whole_chats and stage.has("chat")):
        return stage
    given, length = stage.options.model_fields_set, stage.length
    options = stage.options if "isolate" in given else stage.options.model_copy(update={"isolate": True})
    if "strategy" in given:
        return replace(stage, options=options)
    fitted = stage.input.rewrite(lambda inner: Fit(inner, length, "drop", False) if inner.name == "chat" else inner)
    rows = Fit(fitted, length, "split") if stage.has("tokenize") else Fit(stage.input, length, "drop", False)
    return BestFit(rows, options.model_copy(update={"strategy": "best_fit"}))


@dataclass(frozen=True, eq=False)
class Pad(MakeRows[None]):
    name = "pad"
    strategy = "pad"

    def run(self, scope: Scope, state: None) -> Output[None, Rows]:
        with scope.open("input", self.input) as source:
            yield Anchor(None)
            while (documents := source.next()) is not None:
                yield Rows(documents, np.arange(len(documents) + 1))
                yield Anchor(None)


class PackState(State, frozen=True):
    used: int = 0  # tokens of the next document


@dataclass(frozen=True, eq=False)
class Pack(MakeRows[PackState]):
    """Lays the documents end to end."""

    name = "pack"
    strategy = "concat"
    state_type = PackState

    def in_edition(self, edition: Edition) -> Stage:
        return _for_chats(self, edition)

    def run(self, scope: Scope, state: PackState | None) -> Output[PackState, Rows]:
        used = state.used if state else 0
        with scope.open("input", self.input) as source:
            while True:
                yield Anchor(PackState(used))
                if (ahead := source.peek()) is None:
                    return
                if (total := int(ahead.offsets[-1])) - used >= self.length:
                    rows, used = _cut(source, np.arange(used, total + 1, self.length))
                else:
                    rows, used = _row_across_chunks(source, used, self.length)
                yield rows


def _cut(source: Cursor[Documents], edges: Indices) -> tuple[Rows, int]:
    """The rows between these offsets into what lies ahead, and how many tokens they use of the next document."""
    documents = source.ahead
    pieces = documents.slice(0, int(np.searchsorted(documents.offsets, edges[-1]))).split(edges)
    bounds = np.searchsorted(pieces.offsets, edges)
    finished = int(np.searchsorted(documents.offsets, edges[-1], side="right")) - 1
    source.advance(finished)
    rows = Rows(pieces.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])
    return rows, int(edges[-1] - documents.offsets[finished])


def _row_across_chunks(source: Cursor[Documents], used: int, room: int) -> tuple[Rows, int]:
    parts = []
    while room and (ahead := source.peek()) is not None:
        stop = min(int(ahead.offsets[-1]), used + room)
        room -= stop - used
        part, used = _cut(source, np.array([used, stop]))
        parts.append(part.pieces)
    pieces = join(parts)
    return Rows(pieces, np.array([0, len(pieces)])), used


@dataclass(frozen=True, eq=False)
class BestFit(MakeRows[WindowState]):
    """Packs a window of whole documents, longest first, each into the fullest row that takes it."""

    name = "pack"
    strategy = "best_fit"
    state_type = WindowState

    def in_edition(self, edition: Edition) -> Stage:
        return _for_chats(self, edition)

    def run(self, scope: Scope, state: WindowState | None) -> Output[WindowState, Rows]:
        with scope.open("input", self.input) as source:
            for number in count(state.window if state else 0):
                yield Anchor(WindowState(number))
                if (window := _read_tokens(source, BEST_FIT_WINDOW_ROWS * self.length)) is None:
                    return
                rows = _best_fit(window.lengths.tolist(), self.length)
                # Otherwise each window would run from its longest documents to its shortest.
                rows = [sorted(rows[i]) for i in permutation(scope.lane.key("best_fit", number), len(rows)).tolist()]
                yield Rows(window.pick(np.concatenate(rows)), offsets_of(list(map(len, rows))))


def _read_tokens(source: Cursor[Documents], tokens: int) -> Documents | None:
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
