"""Conversations to ids and answer-only labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids
from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import Encoded, Span, Tokenizer, cover_by_prefixes
from streamdata.tokenization.chat.answer_spans import AnswerFinder, UnwrittenError, unused_character
from streamdata.tokenization.chat.conversations import Conversation, gemma_turns
from streamdata.tokenization.chat.prompts import as_prompt, said_in
from streamdata.tokenization.chat.template import GEMMA_END, ChatTemplate, Message, has_gemma_markers
from streamdata.tokenization.chat.trace import Part
from streamdata.tokenization.chat.training_keys import check_turn
from streamdata.tokenization.chat.turn_layout import any_of
from streamdata.tokenization.chat.turns import BadConversationError, Turn
from streamdata.tokenization.chat.typed_markers import TypedMarkers, text_in
from streamdata.tokenization.chat.untrained_parts import has_untrained_parts, untrained_spans, without, words_within

_MOST_VARIED = 64
_EARLIER_THOUGHTS = (
    "the template leaves out some thoughts, or words beside a call, of earlier turns, as it does when the model runs. "
    "To train those too, give each answer a record that ends with it."
)
_NO_END = (
    "The chat template ends an answer with no token of its own, so the model would not learn to stop. "
    "Write {{ eos_token }} after each answer in it."
)


class Rendered(NamedTuple):
    text: str
    answers: list[Span]
    escape: str = ""  # if set, it stands inside each marker that someone typed, so that it is not taken for one
    untrained: tuple[Span, ...] = ()  # words within the answers that no labelled token may touch


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: dict[str, ChatTemplate],
        *,
        last_only: bool,
        keep_rendered: bool,
        parse_special: bool,
        ignored: frozenset[str] = frozenset(),
    ) -> None:
        self._tokenizer, self._last_only, self._ignored = tokenizer, last_only, ignored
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
        turns = conversation.turns
        if self._last_only:
            last = max((i for i, turn in enumerate(turns) if turn.role == "assistant"), default=0)
            turns = as_prompt(turns[:last]) + turns[last:]
        for number, turn in enumerate(turns, 1):
            if turn.weight and (turn.extras or turn.parts):
                check_turn(turn, number, finder.template.source, self._ignored)
        found = finder.find(messages, tools, text, [turn.weight > 0 for turn in turns if turn.role == "assistant"])
        if not finder.ends_answers:
            raise ConfigError(f"chat: {_NO_END}")
        self._refuse_losses(finder, turns, messages, tools, text, found.lost_thoughts, warn)
        if not any(turn.parts and has_untrained_parts(turn) for turn in turns):
            return Rendered(text + found.stop, found.spans, escape)

        def render(marked: list[Turn]) -> str:
            spelled = finder.dialect.messages(marked)
            return finder.dialect.render(self._typed.escaped(spelled, escape) if escape else spelled, tools)

        holes = untrained_spans(turns, text, render)
        return Rendered(text + found.stop, without(found.spans, holes), escape, tuple(words_within(text, holes)))

    def render_pair(self, three: list[Conversation], warn: Callable[[str], None]) -> list[Rendered]:
        """The prompt as a model is asked for the next answer, and the prompt with each completion."""
        *_, text, escape = self._spelled(three[0], prompt=True)
        rendered, asked = [Rendered(text, [], escape)], len(three[0].turns)
        for conversation in three[1:]:
            finder, messages, tools, text, escape = self._spelled(conversation)
            for number, turn in enumerate(conversation.turns[asked:], asked + 1):
                check_turn(turn, number, finder.template.source, self._ignored, whole=True)
            lost = finder.trace(messages, tools, text).unwritten
            self._refuse_losses(finder, conversation.turns, messages, tools, text, lost, warn)
            rendered.append(Rendered(text, [], escape))
        return rendered

    def _refuse_losses(
        self,
        finder: AnswerFinder,
        turns: list[Turn],
        messages: list[Message],
        tools: Any,
        text: str,
        lost_thoughts: list[Part],
        warn: Callable[[str], None],
    ) -> None:
        """A template may drop the thoughts of earlier turns by design, but not what its model is to write now."""
        if lost_thoughts and "thoughts" not in self._ignored:
            last = max(number for number, turn in enumerate(turns, 1) if turn.role == "assistant")
            if turns[last - 1].weight and any(part.turn == last for part in lost_thoughts):
                raise UnwrittenError(
                    f"the chat template leaves out the thought of turn {last}, or the words beside its call. "
                    'Give a template that writes them, or set ignore=["thoughts"] to train without them.'
                )
            warn(_EARLIER_THOUGHTS)
        if (
            "tools" not in self._ignored
            and finder.dialect.leaves_out(tools, messages, text)
            and not _describe(turns, tools)
        ):
            raise UnwrittenError(
                "the chat template leaves out the record's tools. "
                'Give a template that writes them, or set ignore=["tools"] to train without them.'
            )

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
        for start, stop in self._cover(conversations, encoded, [one.answers for one in conversations]):
            labels[start:stop] = encoded.ids[start:stop]
        for start, stop in self._cover(conversations, encoded, [one.untrained for one in conversations]):
            labels[start:stop] = IGNORED_LABEL
        return encoded, labels

    def _cover(self, conversations: list[Rendered], encoded: Encoded, spans: list[Sequence[Span]]) -> list[Span]:
        """The spans of `encoded.ids` that touch these spans of each conversation."""
        unescaped = [() if one.escape else its_spans for one, its_spans in zip(conversations, spans, strict=True)]
        covered = self._tokenizer.cover([one.text for one in conversations], encoded, unescaped)
        for i, one in enumerate(conversations):
            if one.escape:
                encode, offset = partial(self._typed.encode, escape=one.escape), int(encoded.offsets[i])
                within = cover_by_prefixes(encode, one.text, encoded.document(i), spans[i])
                covered += [(offset + start, offset + stop) for start, stop in within]
        return covered


def _describe(turns: list[Turn], tools: Any) -> bool:
    """Whether the turns name all these tools by themselves, as a system text that lists them does."""
    tools = tools if isinstance(tools, list | dict) else [tools]
    told = [turn for turn in turns if turn.role in {"system", "developer", "user"}][:1]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    names = [function.get("name") if isinstance(function, dict) else function for function in functions]
    return all(said_in([f'"{name}"' if turn.role == "user" else name], [turn]) for name in names for turn in told)


def _acts_on_typed(finder: AnswerFinder, escaped: Any, escape: str) -> str:
    if any_of(finder.turn_markers).search(text_in(escaped).replace(escape, "")):
        return "the chat template may act on a turn marker that is typed in a message. Remove it."
    return (
        "the chat template acts on a special token that is typed in a message. "
        "Set parse_special: true if it is meant as that token, or else remove it."
    )
