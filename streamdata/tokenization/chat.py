"""Conversations to ids and answer-only labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.errors import ConfigError
from streamdata.core.ragged import Ids
from streamdata.tokenization.answer_spans import AnswerFinder, unused_character
from streamdata.tokenization.base import Encoded, Span, Tokenizer, cover_by_prefixes
from streamdata.tokenization.chat_template import GEMMA_END, ChatTemplate, Message, has_gemma_markers
from streamdata.tokenization.conversations import Conversation, gemma_turns
from streamdata.tokenization.turn_layout import any_of
from streamdata.tokenization.turns import BadConversationError
from streamdata.tokenization.typed_markers import TypedMarkers, text_in

_MOST_VARIED = 64
_LOST_THOUGHTS = (
    "the template leaves out some thoughts, or words beside a call, so they are not trained. Many write only those "
    "after the last question. To train them all, give a template that writes them."
)
_NO_END = (
    "the template ends an answer with no token of its own, so the model does not learn to stop. "
    "Give one whose generation tags enclose an end token."
)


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
        self._varied: dict[str, AnswerFinder] = {}  # by the template values of records
        markers = {} if parse_special else dict(tokenizer.special)
        for finder in self._finders.values():
            markers |= finder.turn_markers
        self._typed = TypedMarkers(tokenizer, markers)

    def render(self, conversation: Conversation, warn: Callable[[str], None]) -> Rendered:
        if conversation.rendered is not None and self._keep_rendered:
            return self._as_written(conversation.rendered)
        finder, messages, tools, text, escape = self._spelled(conversation)
        weights = [turn.weight for turn in conversation.turns if turn.role == "assistant"]
        trained = [weight > 0 for weight in weights]
        if self._last_only:
            trained[:-1] = [False] * (len(trained) - 1)
        found = finder.find(messages, tools, text, trained)
        _warn_of_losses(finder, tools, found.lost_thoughts, warn)
        if not finder.ends_answers:
            warn(_NO_END)
        if not {0, 1}.issuperset(weights):
            warn("labels cannot carry a turn's weight: a turn of any weight above 0 is trained in full.")
        return Rendered(text, found.spans, escape)

    def render_unlabelled(self, conversation: Conversation, warn: Callable[[str], None], *, prompt: bool) -> Rendered:
        """With `prompt`, as a model is asked for the next answer."""
        finder, messages, tools, text, escape = self._spelled(conversation, prompt=prompt)
        if not prompt:
            _warn_of_losses(finder, tools, bool(finder.trace(messages, tools, text).unwritten), warn)
        return Rendered(text, [], escape)

    def _spelled(
        self, conversation: Conversation, *, prompt: bool = False
    ) -> tuple[AnswerFinder, list[Message], Any, str, str]:
        """What the template is given, its render, and the escape within any markers that were typed."""
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        finder, variables, escape = self._finder(name, conversation.variables), conversation.variables, ""
        messages, tools = finder.dialect.messages(conversation.turns), finder.dialect.tools(conversation.tools)
        text = finder.dialect.render(messages, tools, prompt=prompt)
        # A value such as eos_token is meant as the token.
        typed = {key: value for key, value in variables.items() if not key.endswith("_token")}
        said = [one["content"] if len(one) == 2 else one for one in messages]  # a shortcut for plain turns
        if self._typed.found_in([*said, tools, typed]):
            plain, escape = text, unused_character(text)
            messages, tools, typed = self._typed.escaped([messages, tools, typed], escape)
            finder = self._finder(name, variables | typed)
            if (text := finder.dialect.render(messages, tools, prompt=prompt)).replace(escape, "") != plain:
                raise BadConversationError(_acts_on_typed(finder, [messages, tools, typed], escape))
        return finder, messages, tools, text, escape

    def _finder(self, name: str, variables: dict[str, Any]) -> AnswerFinder:
        """A record's values, such as enable_thinking, can change how the template opens an answer."""
        finder = self._finders[name]
        used = variables and {key: value for key, value in variables.items() if key in finder.template.source}
        if not used:
            return finder
        varied, key = self._varied, repr((name, used))
        if key not in varied:
            if len(varied) >= _MOST_VARIED:
                varied = self._varied = {}
            try:
                varied[key] = AnswerFinder(finder.template.with_variables(used), self._tokenizer)
            except ConfigError as error:
                cause = str(error).partition(". ")[0].removeprefix("The ")
                raise BadConversationError(f"with its chat_template_kwargs, the {cause}. Mend them.") from None
        return varied[key]

    def _as_written(self, written: str) -> Rendered:
        bos, escape = self._tokenizer.template_variables.get("bos_token", ""), unused_character(written)
        text, position, answers = "" if written.startswith(bos) else bos, 0, []
        for role, start, stop in gemma_turns(written):
            text += written[position:start]
            turn = self._typed.escaped(written[start : stop - len(GEMMA_END)], escape) + GEMMA_END
            if role == "model":
                answers.append((len(text), len(text) + len(turn)))
            text, position = text + turn, stop
        text += written[position:]
        return Rendered(text, answers[-1:] if self._last_only else answers, escape if escape in text else "")

    def encode(self, conversations: list[Rendered]) -> tuple[Encoded, Ids]:
        """The ids of the full renders, and their labels."""
        encoded = self._tokenizer.encode([one.text for one in conversations], parse_special=True)
        typed = {i: self._typed.encode(one.text, one.escape) for i, one in enumerate(conversations) if one.escape}
        encoded = encoded.replacing(typed)
        labels = np.full(len(encoded.ids), IGNORED_LABEL, dtype=np.int32)
        for i, (one, offset) in enumerate(zip(conversations, encoded.offsets.tolist(), strict=False)):
            ids = encoded.document(i)
            for start, stop in self._cover(one, ids) if one.answers else ():
                labels[offset + start : offset + stop] = ids[start:stop]
        return encoded, labels

    def _cover(self, one: Rendered, ids: Ids) -> list[Span]:
        if one.escape:
            return cover_by_prefixes(lambda text: self._typed.encode(text, one.escape), one.text, ids, one.answers)
        return self._tokenizer.cover(one.text, ids, one.answers)


def _warn_of_losses(finder: AnswerFinder, tools: Any, lost_thoughts: bool, warn: Callable[[str], None]) -> None:
    if lost_thoughts:
        warn(_LOST_THOUGHTS)
    if tools and "tools" not in finder.template.source:
        warn("the template leaves out the records' tools. Give one that writes them.")


def _acts_on_typed(finder: AnswerFinder, escaped: Any, escape: str) -> str:
    if any_of(finder.turn_markers).search(text_in(escaped).replace(escape, "")):
        return "the chat template may act on a turn marker that is typed in a message. Remove it."
    return (
        "the chat template acts on a special token that is typed in a message. "
        "Set parse_special: true if it is meant as that token, or else remove it."
    )
