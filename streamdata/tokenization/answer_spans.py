"""Finds the answers in a rendered conversation, for certain or not at all.

A template with generation tags says where they are. Otherwise the conversation is rendered again with marks around
everyone else's words, and an answer is what lies outside those, from an assistant header through the end of its turn.
"""

import re
from typing import Any

from streamdata.tokenization.base import Span, Tokenizer
from streamdata.tokenization.chat_template import ChatTemplate, Message
from streamdata.tokenization.turn_layout import Probe, TurnLayout, UncertainMaskError


def unused_characters(text: str, count: int) -> list[str]:
    """Characters to mark with: Unicode's noncharacters, then private ones, leaving out any that `text` holds."""
    found: list[str] = []
    for block in (range(0xFDD0, 0xFDF0), range(0xF0000, 0x110000)):
        for character in map(chr, block):
            if character not in text:
                found.append(character)
                if len(found) == count:
                    return found
    raise UncertainMaskError("the text uses every private character")


class AnswerFinder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        probe = Probe(template)
        self.template, self.turn_markers = template, probe.turn_markers(tokenizer)
        tagged = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template.source) is not None
        eos = tokenizer.template_variables.get("eos_token")
        self._layout = None if tagged else TurnLayout(probe, tokenizer.special | self.turn_markers, eos)

    def find(self, messages: list[Message], tools: Any, text: str, first: int) -> list[Span]:
        """The spans of `text`, the plain render, that the assistant writes from its `first` turn on."""
        opening, closing = unused_characters(text, 2)
        expected = sum(turn["role"] == "assistant" for turn in messages)
        if self._layout is None:
            tagged = self.template.render(messages, tools, marks=(opening, closing))
            spans = _marked_spans(tagged, opening, closing, text)
            if first and len(spans) != expected and len(spans := _joined(spans)) != expected:
                raise UncertainMaskError(f"there are {expected} assistant turn(s) but {len(spans)} generation block(s)")
            return spans[first:]
        marked = [turn if turn["role"] == "assistant" else _with_marks(turn, opening, closing) for turn in messages]
        others = _marked_spans(self.template.render(marked, tools), opening, closing, text)
        spans = []
        for (_, start), (stop, _) in zip([(0, 0), *others], [*others, (len(text), 0)], strict=True):
            spans += self._layout.answers_within(text, start, stop)
        if len(spans) != expected:
            raise UncertainMaskError(f"there are {expected} assistant turn(s) but {len(spans)} header(s) for them")
        return spans[first:]


def _joined(spans: list[Span]) -> list[Span]:
    """A template may write one turn in several generation blocks."""
    joined: list[Span] = []
    for start, stop in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    return joined


def _with_marks(turn: Message, opening: str, closing: str) -> Message:
    """The marks go inside any outer white space, which templates often trim."""
    content = turn.get("content")
    if not isinstance(content, str) or not (core := content.strip()):
        return turn
    return {**turn, "content": content.replace(core, f"{opening}{core}{closing}", 1)}


def _marked_spans(marked: str, opening: str, closing: str, text: str) -> list[Span]:
    spans, pieces, position = [], [], 0
    for i, piece in enumerate(re.split(f"{opening}([^{opening}{closing}]*){closing}", marked)):
        if i % 2:
            spans.append((position, position + len(piece)))
        pieces.append(piece)
        position += len(piece)
    if "".join(pieces) != text:
        raise UncertainMaskError("the template treats a turn differently once it is marked")
    return spans
