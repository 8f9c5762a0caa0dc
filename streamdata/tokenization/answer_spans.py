"""Finds the answers in a rendered conversation, for certain or not at all.

A template with generation tags says where they are. Otherwise the conversation is rendered again with marks around
everyone else's words, and an answer is what lies outside those, from an assistant header through the end of its turn.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from streamdata.core.errors import ConfigError
from streamdata.tokenization.base import Span, Tokenizer
from streamdata.tokenization.chat_template import ChatTemplate, Message, TemplateRefusalError

_TAG_REMEDY = "Give a template that puts {% generation %} ... {% endgeneration %} around each answer."
_Q1, _A1, _Q2, _A2 = "ProbeFirstQuestion", "ProbeFirstAnswer", "ProbeSecondQuestion", "ProbeSecondAnswer"
_PROBE = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, (_Q1, _A1, _Q2, _A2), strict=True)
]


class UncertainMaskError(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the answers cannot be found for certain: {cause}. {_TAG_REMEDY}")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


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
        self.template = template
        self._tagged = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template.source) is not None
        try:
            whole, asked = template.render(_PROBE), template.render(_PROBE[:1])
            prompted = template.render(_PROBE[:1], prompt=True)
        except TemplateRefusalError as error:
            raise ConfigError(f"The chat template cannot render a plain conversation: {error}.") from None
        in_layout = {token: i for token, i in tokenizer.added.items() if token.strip() and token in asked}
        self.markers = tokenizer.special | in_layout
        self._marker = any_of(self.markers)
        if not self._tagged:
            self._learn_layout(whole, asked.partition(_Q1)[2], prompted.partition(_Q1)[2])

    def _learn_layout(self, whole: str, after_question: str, after_prompt: str) -> None:
        found = re.search(f"{_Q1}(.*?){_A1}(.*?){_Q2}.*?{_A2}(.*)", whole, re.DOTALL)
        if found is None or not found[1].strip():
            raise ConfigError(f"The chat template does not set its answers apart from its questions. {_TAG_REMEDY}")
        header, self._between_turns, closing = found.groups()
        if header.startswith(after_question) and header[len(after_question) :].strip():
            header, after_prompt = header[len(after_question) :], after_prompt[len(after_question) :]
        # What a model is prompted with is the header; whatever the template adds after it, the model must write.
        self._header = after_prompt if after_prompt.strip() and header.startswith(after_prompt) else header
        self._opener = first[0] if (first := self._marker.match(self._header)) else None
        self._closing = commonprefix([self._between_turns, closing]).rstrip()  # noqa: RUF071 - these are not paths
        end = self._marker.search(self._between_turns)
        self._end = end[0] if end and end.start() <= len(closing) and end[0] in closing else None
        self._last_closing = closing

    def find(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """The spans of `text`, the plain render, that the assistant writes."""
        opening, closing = unused_characters(text, 2)
        if self._tagged:
            return _marked_spans(
                self.template.render(messages, tools, marks=(opening, closing)), opening, closing, text
            )
        marked = [turn if turn["role"] == "assistant" else _with_marks(turn, opening, closing) for turn in messages]
        others = _marked_spans(self.template.render(marked, tools), opening, closing, text)
        spans: list[Span] = []
        for (_, start), (stop, _) in zip([(0, 0), *others], [*others, (len(text), 0)], strict=True):
            spans += self._answers_within(text, start, stop)
        expected = sum(turn["role"] == "assistant" for turn in messages)
        if len(spans) != expected:
            raise UncertainMaskError(f"there are {expected} assistant turn(s) but {len(spans)} header(s) for them")
        return spans

    def _answers_within(self, text: str, start: int, limit: int) -> Iterable[Span]:
        while (header := text.find(self._header, start, limit)) >= 0:
            first = header + len(self._header)
            start = self._end_of_turn(text, first, limit)
            yield first, start

    def _end_of_turn(self, text: str, start: int, limit: int) -> int:
        if self._opener and self._opener != self._end and (opened := text.find(self._opener, start, limit)) >= 0:
            limit = opened
        if self._end is not None:
            if (end := text.find(self._end, start, limit)) >= 0:
                return end + len(self._end)
            turn = text[start:limit].rstrip()
            if turn.endswith(tuple(self.markers)):  # some templates end a tool call with a token of its own
                return start + len(turn)
        else:
            after = self._last_closing if limit == len(text) else self._between_turns
            if text.endswith(after, start, limit):
                return limit - len(after) + len(self._closing)
        raise UncertainMaskError("an assistant turn does not end as the template's others do")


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
