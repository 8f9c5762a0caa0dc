"""Finds the answers in a rendered conversation, for certain or not at all.

A template with generation tags says where they are. Otherwise an answer is what lies outside everyone else's words,
from an assistant header through the end of its turn. Either way a trace of the render shows that no turn is lost.
"""

import re
from bisect import bisect_left
from itertools import accumulate
from typing import Any, NamedTuple

from streamdata.tokenization.base import Span, Tokenizer
from streamdata.tokenization.chat.dialect import Dialect
from streamdata.tokenization.chat.skeletons import Skeletons
from streamdata.tokenization.chat.template import ChatTemplate, Message, TemplateRefusalError
from streamdata.tokenization.chat.trace import Part, Trace, trace_of
from streamdata.tokenization.chat.turn_layout import Probe, TurnLayout, UncertainMaskError
from streamdata.tokenization.chat.turns import BadConversationError

_OWN = frozenset({"answer", "call", "thought"})
_NOTICES_MARKS = "the template treats a turn differently once it is marked"
_MOVE_TAGS = "Put the tags around just what the assistant writes, outside any filter."
_ALL_OR_NONE = "Join answers that follow one another, or train on every answer."


class UnwrittenError(BadConversationError):
    reason = "not_written"


class Found(NamedTuple):
    spans: list[Span]
    lost_thoughts: list[Part]
    stop: str = ""  # a token that the last span takes in, and that has to be added to the text


def unused_character(text: str) -> str:
    """One of Unicode's noncharacters, or else a private one, that `text` does not hold."""
    for block in (range(0xFDD0, 0xFDF0), range(0xF0000, 0x110000)):
        for character in map(chr, block):
            if character not in text:
                return character
    raise BadConversationError("the text uses every private character of Unicode. Remove them.")


class AnswerFinder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self.dialect = template, Dialect(template)
        probe = Probe(self.dialect)
        self.turn_markers = probe.turn_markers(tokenizer)
        tagged = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template.source) is not None
        eos = tokenizer.template_variables.get("eos_token")
        self._layout = None if tagged else TurnLayout(probe, tokenizer.special | self.turn_markers, eos)
        self.ends_answers = self._layout is None or self._layout.ends_answers
        self._skeletons = None if tagged else Skeletons(self.dialect)

    def trace(self, messages: list[Message], tools: Any, text: str) -> Trace:
        """Of `text`, the plain render. It is an error if the template leaves out a turn or a call."""
        if self._skeletons and tools is None and (trace := self._skeletons.trace(messages, text)):
            return trace
        try:
            trace = trace_of(self.dialect, messages, tools, text, fully=True)
        except TemplateRefusalError:  # it may look a call's name up
            trace = trace_of(self.dialect, messages, tools, text, fully=False)
        for part in trace.unwritten:
            if part.kind != "thought":
                raise UnwrittenError(_not_written(part, messages, trace))
        return trace

    def find(self, messages: list[Message], tools: Any, text: str, trained: list[bool]) -> Found:
        """The spans of `text`, the plain render, in which the assistant writes the turns that are `trained`."""
        trace, added = self.trace(messages, tools, text), ""
        if self._layout is None:
            spans = self._in_tags(trace, messages, tools, text, trained)
        else:
            spans = _by_headers(self._layout, trace, len(trained))
            if trace.text != text:
                if (lighter := trace_of(self.dialect, messages, tools, text, fully=False)).text != text:
                    raise UncertainMaskError(_NOTICES_MARKS)
                spans = _by_headers(self._layout, lighter, len(trained))
            spans = [span for span, wanted in zip(spans, trained, strict=True) if wanted]
            if spans and spans[-1][1] == len(text):
                added = self._layout.missing_stop(text, calls="tool_calls" in messages[-1])
                spans[-1] = spans[-1][0], len(text) + len(added)
        return Found([(start, stop) for start, stop in spans if stop > start], trace.unwritten, added)

    def _in_tags(self, trace: Trace, messages: list[Message], tools: Any, text: str, trained: list[bool]) -> list[Span]:
        starts = [start for start, _ in trace.blocks]
        for place, part in trace.places:
            if part.kind == "foreign" and (i := bisect_left(starts, place + 1)) and place < trace.blocks[i - 1][1]:
                raise UncertainMaskError(
                    f"the template's generation tags enclose the words of turn {part.turn}", _MOVE_TAGS
                )
        spans = trace.blocks if trace.text == text else self._blocks(messages, tools, text)
        if all(trained):
            return spans
        if len(spans) != len(trace.blocks):
            raise UncertainMaskError(_NOTICES_MARKS, _ALL_OR_NONE)
        filled = [i for i, (start, stop) in enumerate(trace.blocks) if stop > start]
        owners = _owners([trace.blocks[i] for i in filled], trace, len(trained))
        wanted = [{trained[answer] for answer in answers} for answers in owners]
        if any(len(flags) != 1 for flags in wanted):
            raise UncertainMaskError("no generation block sets the trained answers apart from the others", _ALL_OR_NONE)
        return [spans[i] for i, flags in zip(filled, wanted, strict=True) if True in flags]

    def _blocks(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        opening = unused_character(text)
        closing = unused_character(text + opening)
        marked = self.dialect.render(messages, tools, marks=(opening, closing))
        pieces = re.split(f"{opening}([^{opening}{closing}]*){closing}", marked)
        if "".join(pieces) != text:
            raise UncertainMaskError("the template changes what its generation tags enclose", _MOVE_TAGS)
        edges = list(accumulate(map(len, pieces)))
        return list(zip(edges[::2], edges[1::2], strict=False))


def _not_written(part: Part, messages: list[Message], trace: Trace) -> str:
    if part.kind != "call":
        role = messages[part.turn - 1]["role"]
        return f"the chat template leaves out turn {part.turn} ({role}). Remove it, or give a template that writes it."
    if any(one == part for _, one in trace.places):
        return f"the chat template writes only one call of turn {part.turn}. Give each call a turn, with its result."
    return f"the chat template leaves out the call of turn {part.turn}. Give a template that writes tool calls."


def _by_headers(layout: TurnLayout, trace: Trace, count: int) -> list[Span]:
    """A span for each assistant turn. One turn may stand under several headers, such as a thought and its answer."""
    if not trace.balanced:
        raise UncertainMaskError(_NOTICES_MARKS)
    text, others = trace.text, trace.others
    gaps = zip([(0, 0), *others], [*others, (len(text), 0)], strict=True)
    found = [one for (_, start), (stop, _) in gaps for one in layout.answers_within(text, start, stop)]
    spans = [(start, stop) for _, start, stop in found]
    if len(spans) > count:
        owners, spans = _owners(spans, trace, count), []
        for i, (header, start, stop) in enumerate(found):
            goes_on = i and owners[i] == owners[i - 1] and not text[spans[-1][1] : header].strip()
            spans.append((spans.pop()[0] if goes_on else start, stop))
    if len(spans) != count:
        raise UncertainMaskError(f"there are {count} assistant turn(s) but {len(spans)} header(s) for them")
    for place, part in trace.places:
        if part.kind in _OWN and not spans[part.answer][0] <= place < spans[part.answer][1]:
            raise UncertainMaskError(f"the template writes some of turn {part.turn} outside its header and its end")
    return spans


def _owners(spans: list[Span], trace: Trace, count: int) -> list[range]:
    """The assistant turns that each span may belong to, as the nearest marks on either side show."""
    marks = [(place, part) for place, part in trace.places if part.kind != "system"]  # templates move system turns
    places = [place for place, _ in marks]
    owners: list[range] = []
    for i, (start, stop) in enumerate(spans):
        before, after = bisect_left(places, stop), bisect_left(places, start)
        lowest = marks[before - 1][1].answer if before else 0
        highest = marks[after][1].answer - (marks[after][1].kind == "foreign") if after < len(marks) else count - 1
        if before > after:  # the marks are its own
            owners.append(range(highest, lowest + 1))
        elif lowest < highest and len(spans) == count and lowest <= i <= highest:
            owners.append(range(i, i + 1))
        elif lowest < highest and i and spans[i - 1][1] == start:  # the end of a turn, in a block of its own
            owners.append(owners[-1])
        else:
            owners.append(range(lowest, highest + 1))
    return owners
