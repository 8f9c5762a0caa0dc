"""Conversations to ids and answer-only labels."""

from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Ids
from streamdata.tokenization.answer_spans import AnswerFinder, any_of, unused_characters
from streamdata.tokenization.base import Encoded, Span, Tokenizer, cover_by_prefixes
from streamdata.tokenization.chat_template import ChatTemplate, has_gemma_markers
from streamdata.tokenization.conversations import Conversation, gemma_turns


class Rendered(NamedTuple):
    text: str
    answers: list[Span]
    escape: str = ""  # if set, it stands inside each marker that someone typed, so that it is not taken for one


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, ChatTemplate], *, last_only: bool, keep_rendered: bool
    ) -> None:
        self._tokenizer, self._last_only = tokenizer, last_only
        self._keep_rendered = keep_rendered and has_gemma_markers(tokenizer)
        self._finders = {name: AnswerFinder(template, tokenizer) for name, template in templates.items()}
        self._markers = {token: i for finder in self._finders.values() for token, i in finder.markers.items()}
        self._marker = any_of(self._markers)

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.rendered is not None and self._keep_rendered:
            bos = self._tokenizer.template_variables.get("bos_token", "")
            shift = 0 if conversation.rendered.startswith(bos) else len(bos)
            turns = gemma_turns(conversation.rendered)
            answers = [(start + shift, stop + shift) for role, start, stop in turns if role == "model"]
            return Rendered(bos[:shift] + conversation.rendered, answers[-1:] if self._last_only else answers)
        messages, tools, escape = conversation.messages, conversation.tools, ""
        if self._marker.search(written := "\n".join(_strings([messages, tools]))):
            escape = unused_characters(written, 1)[0]
            messages, tools = self._escaped([messages, tools], escape)
        finder = self._finders["tool_use" if tools and "tool_use" in self._finders else "default"]
        text = finder.template.render(messages, tools)
        answers = finder.find(messages, tools, text)[conversation.prompt_turns :]
        return Rendered(text, answers[-1:] if self._last_only else answers, escape)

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
        between = self._tokenizer.encode([part.replace(escape, "") for part in self._marker.split(text)])
        parts = [self._tokenizer.spell_out(between.document(0), self._markers)]
        for i, marker in enumerate(self._marker.findall(text), 1):
            parts.append(np.array([self._markers[marker]], dtype=np.int32))
            parts.append(self._tokenizer.spell_out(between.document(i), self._markers))
        return np.concatenate(parts)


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
