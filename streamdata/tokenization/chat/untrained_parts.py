"""Finds where a render has the parts of an answer that are flagged as not to be trained."""

import re
from collections.abc import Callable
from itertools import accumulate

from streamdata.tokenization.base import Span
from streamdata.tokenization.chat.answer_spans import unused_character
from streamdata.tokenization.chat.turn_layout import UncertainMaskError
from streamdata.tokenization.chat.turns import THOUGHT_KEYS, Turn

_REMEDY = "Flag the whole turn, not its parts."
_INSIDE_THINK_TAGS = re.compile(r"(\s*<think>\s*)?(.*?)(\s*</think>\s*)?", re.DOTALL)


def has_untrained_parts(turn: Turn) -> bool:
    return bool(turn.weight) and not all(part.weight for part in turn.parts)


def untrained_spans(turns: list[Turn], text: str, render: Callable[[list[Turn]], str]) -> list[Span]:
    """Of `text`, which is `render(turns)`."""
    opening = unused_character(text)
    closing = unused_character(text + opening)
    marked = render([_marked(turn, opening, closing) if has_untrained_parts(turn) else turn for turn in turns])
    pieces = re.split(f"{opening}([^{opening}{closing}]*){closing}", marked)
    if "".join(pieces) != text:
        raise UncertainMaskError("the template changes a part that is not to be trained", _REMEDY)
    edges = list(accumulate(map(len, pieces)))
    return list(zip(edges[::2], edges[1::2], strict=False))


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    for low, high in holes:
        halves = [half for start, stop in spans for half in ((start, min(stop, low)), (max(start, high), stop))]
        spans = [(start, stop) for start, stop in halves if stop > start]
    return spans


def words_within(text: str, spans: list[Span]) -> list[Span]:
    """Without their outer white space, which may share a token with a word that is trained."""
    trimmed = [(stop - len(text[start:stop].lstrip()), start + len(text[start:stop].rstrip())) for start, stop in spans]
    return [(start, stop) for start, stop in trimmed if stop > start]


def _marked(turn: Turn, opening: str, closing: str) -> Turn:
    if any(part.kind == "call" and not part.weight for part in turn.parts):
        raise UncertainMaskError("a call is not to be trained, but the rest of its turn is", _REMEDY)
    content, thought = (
        _with_marks(turn, kind, whole, opening, closing)
        for kind, whole in (("text", turn.content), ("thought", turn.thought))
    )
    extras = turn.extras | {key: thought for key in THOUGHT_KEYS if turn.extras.get(key) == turn.thought}
    return turn._replace(content=content, thought=thought, extras=extras)


def _with_marks(turn: Turn, kind: str, whole: str, opening: str, closing: str) -> str:
    """Marks go inside what templates cut off: the white space around the whole, and the tags around a thought."""
    parts = [part for part in turn.parts if part.kind == kind]
    if all(part.weight for part in parts):
        return whole
    if "".join(part.text for part in parts) != whole:
        raise UncertainMaskError("the turn is put together from several, and only some are to be trained", _REMEDY)
    first, last = len(whole) - len(whole.lstrip()), len(whole.rstrip())
    marked, done = "", 0
    for part, offset in zip(parts, accumulate((len(part.text) for part in parts), initial=0), strict=False):
        if not part.weight and (inside := _INSIDE_THINK_TAGS.fullmatch(part.text)):
            start, stop = max(first, offset + inside.start(2)), min(last, offset + inside.end(2))
            if stop > start:
                marked, done = f"{marked}{whole[done:start]}{opening}{whole[start:stop]}{closing}", stop
    return marked + whole[done:]
