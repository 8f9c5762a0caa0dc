"""Conversations to ids and answer-only labels."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids
from streamdata.tokenization.answer_spans import AnswerFinder, unused_characters
from streamdata.tokenization.base import Encoded, Span, Tokenizer, cover_by_prefixes
from streamdata.tokenization.chat_template import GEMMA_END, ChatTemplate, has_gemma_markers
from streamdata.tokenization.conversations import BadConversationError, Conversation, gemma_turns
from streamdata.tokenization.turn_layout import any_of


class Rendered(NamedTuple):
    text: str
    answers: list[Span]
    escape: str = ""  # if set, it stands inside each marker that someone typed, so that it is not taken for one


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: dict[str, ChatTemplate],
        *,
        last_only: bool,
        keep_rendered: bool,
        parse_special: bool,
    ) -> None:
        self._tokenizer, self._last_only = tokenizer, last_only
        self._keep_rendered = keep_rendered and has_gemma_markers(tokenizer)
        self._finders = {name: AnswerFinder(template, tokenizer) for name, template in templates.items()}
        self._markers = {} if parse_special else dict(tokenizer.special)  # typed into a message, these stay text
        for finder in self._finders.values():
            self._markers |= finder.turn_markers
        self._marker = any_of(self._markers)

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.rendered is not None and self._keep_rendered:
            return self._as_written(conversation.rendered)
        messages, tools, escape = conversation.messages, conversation.tools, ""
        finder = self._finder(conversation)
        text = finder.template.render(messages, tools)
        if self._marker.search("\n".join(_strings([messages, tools]))):
            plain, escape = text, unused_characters(text, 1)[0]
            messages, tools = self._escaped([messages, tools], escape)
            if (text := finder.template.render(messages, tools)).replace(escape, "") != plain:
                raise BadConversationError(
                    "the chat template acts on a special token that is typed in a message. "
                    "Set parse_special: true if it is meant as that token, or else remove it."
                )
        answers = sum(turn["role"] == "assistant" for turn in messages)
        first = max(conversation.prompt_turns, answers - 1 if self._last_only else 0)
        return Rendered(text, finder.find(messages, tools, text, first), escape)

    def ignored(self, conversation: Conversation) -> list[str]:
        """The parts of this conversation that the template never looks at."""
        calls = any(turn.get("tool_calls") for turn in conversation.messages)
        source = self._finder(conversation).template.source
        return [
            part for part, held in (("tools", conversation.tools), ("tool_calls", calls)) if held and part not in source
        ]

    def _finder(self, conversation: Conversation) -> AnswerFinder:
        return self._finders["tool_use" if conversation.tools and "tool_use" in self._finders else "default"]

    def _as_written(self, written: str) -> Rendered:
        bos, escape = self._tokenizer.template_variables.get("bos_token", ""), unused_characters(written, 1)[0]
        text, position, answers = "" if written.startswith(bos) else bos, 0, []
        for role, start, stop in gemma_turns(written):
            text += written[position:start]
            turn = self._escaped(written[start : stop - len(GEMMA_END)], escape) + GEMMA_END
            if role == "model":
                answers.append((len(text), len(text) + len(turn)))
            text, position = text + turn, stop
        text += written[position:]
        return Rendered(text, answers[-1:] if self._last_only else answers, escape if escape in text else "")

    def _escaped(self, value: Any, escape: str) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda typed: typed[0][0] + escape + typed[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key, escape): self._escaped(item, escape) for key, item in value.items()}
        return [self._escaped(item, escape) for item in value] if isinstance(value, list) else value

    def encode(self, conversations: list[Rendered]) -> tuple[Encoded, Ids]:
        """The ids of the full renders, and their labels."""
        encoded = self._tokenizer.encode([one.text for one in conversations], parse_special=True)
        typed = {i: self._encode_escaped(one.text, one.escape) for i, one in enumerate(conversations) if one.escape}
        encoded = encoded.replacing(typed)
        labels = np.full(len(encoded.ids), IGNORED_LABEL, dtype=np.int32)
        for i, (one, offset) in enumerate(zip(conversations, encoded.offsets.tolist(), strict=False)):
            ids = encoded.document(i)
            for start, stop in self._cover(one, ids):
                labels[offset + start : offset + stop] = ids[start:stop]
        return encoded, labels

    def _cover(self, one: Rendered, ids: Ids) -> list[Span]:
        if one.escape:
            return cover_by_prefixes(lambda text: self._encode_escaped(text, one.escape), one.text, ids, one.answers)
        return self._tokenizer.cover(one.text, ids, one.answers)

    def _encode_escaped(self, text: str, escape: str) -> Ids:
        markers, parts = ["", *self._marker.findall(text), ""], []
        for (before, after), between in zip(pairwise(markers), self._marker.split(text), strict=True):
            parts.append(self._encode_between(before, between, after, escape))
            parts.append(np.array([self._markers[after]] if after else [], dtype=np.int32))
        return np.concatenate(parts)

    def _encode_between(self, before: str, text: str, after: str, escape: str) -> Ids:
        """A text is encoded beside its markers, which may swallow its spaces or keep one from being added."""
        ids = self._parsed(before + text + after)
        ids = ids[bool(before) : len(ids) - bool(after)]
        if escape not in text:
            return ids
        alone, typed = (self._tokenizer.encode([one]).ids for one in (text, text.replace(escape, "")))
        # Go piece by piece unless the tokenizer can be told to ignore what is typed, and the markers change nothing.
        if not np.array_equal(ids, alone) or not self._markers.keys() <= self._tokenizer.special.keys():
            first, *others = (before + text + after).split(escape)
            typed = np.concatenate([self._parsed(first), *(self._continued(piece, escape) for piece in others)])
            typed = typed[bool(before) : len(typed) - bool(after)]
        return self._tokenizer.spell_out(typed, self._markers)

    def _continued(self, text: str, escape: str) -> Ids:
        """The ids of a text that starts in the middle of a word."""
        lead, ids = self._parsed(escape), self._parsed(escape + text)
        return ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else self._parsed(text)

    def _parsed(self, text: str) -> Ids:
        return self._tokenizer.encode([text], parse_special=True).ids


def _strings(value: Any) -> list[str]:
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
    return found
