"""Spares a plain conversation the render with marks: its trace follows from that of any other with the same roles.

A skeleton is what a template writes around stand-in words. It is used only if, with the conversation's own words put
in, it is exactly the conversation's render. It is never learned from a record, so no record depends on another.
"""

import re
from itertools import accumulate
from typing import NamedTuple

from streamdata.tokenization.chat.dialect import Dialect
from streamdata.tokenization.chat.template import Message, TemplateRefusalError
from streamdata.tokenization.chat.trace import END_OF_THOUGHT, Part, Trace, trace_of

_MOST_SKELETONS = 512
_STAND_IN = re.compile(r"Probe(\d+)Words")

# Each turn's role, and the white space before and after its words, which templates often trim. None: it has no words.
_Outline = tuple[tuple[str, str, str | None], ...]


class _Skeleton(NamedTuple):
    pieces: list[str]  # the template's own text at the even places, and a turn's words at the odd ones
    parts: list[Part]  # whose words those are

    def trace(self, words: list[str]) -> Trace:
        pieces = self.pieces.copy()
        pieces[1::2] = [words[part.turn - 1] for part in self.parts]
        edges, places, others = list(accumulate(map(len, pieces))), [], []
        for part, start, stop in zip(self.parts, edges[::2], edges[1::2], strict=False):
            if part.kind == "answer":
                places.append((stop - 1, part))
            else:
                places.append((start, part))
                others.append((start, stop))
        return Trace("".join(pieces), places, others, [], [], True)


class Skeletons:
    """Of one template without generation tags. What tags enclose can depend on the words, and no render shows it."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._by_outline: dict[_Outline, _Skeleton | None] = {}

    def trace(self, messages: list[Message], text: str) -> Trace | None:
        """Of `text`, the render of these messages without tools. None if it has to be traced with marks."""
        turns: list[tuple[str, str, str | None]] = []
        words = []
        for message in messages:
            content = message["content"]
            if len(message) > 2 or not isinstance(content, str) or END_OF_THOUGHT in content:
                return None
            words.append(core := content.strip())
            if not core:
                turns.append((message["role"], content, None))
            else:
                start = content.index(core[0])
                turns.append((message["role"], content[:start], content[start + len(core) :]))
        known, outline = self._by_outline, tuple(turns)
        if outline not in known:
            if len(known) >= _MOST_SKELETONS:
                known = self._by_outline = {}
            known[outline] = self._learn(outline)
        if (skeleton := known[outline]) is None:
            return None
        trace = skeleton.trace(words)
        return trace if trace.text == text else None

    def _learn(self, outline: _Outline) -> _Skeleton | None:
        """None unless the template writes each turn's words once, and as they are."""
        words = [f"Probe{number}Words" for number in range(len(outline))]
        messages = [
            {"role": role, "content": before if after is None else before + stand_in + after}
            for (role, before, after), stand_in in zip(outline, words, strict=True)
        ]
        try:
            trace = trace_of(self._dialect, messages, None, "", fully=True)
        except TemplateRefusalError:
            return None
        skeleton = _Skeleton(_STAND_IN.split(trace.text), [part for _, part in trace.places])
        return skeleton if len(skeleton.pieces) // 2 == len(skeleton.parts) and skeleton.trace(words) == trace else None
