"""How a chat template opens and ends an answer, learned by rendering a few known conversations."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import Tokenizer, common_start
from streamdata.tokenization.chat.dialect import PROBE_TOOLS, Dialect
from streamdata.tokenization.chat.template import Message, TemplateRefusalError
from streamdata.tokenization.chat.turns import THOUGHT_KEYS, BadConversationError

_TAG_REMEDY = "Give a template that puts {% generation %} ... {% endgeneration %} around each answer."
_Q1, _A1, _Q2, _A2 = "ProbeFirstQuestion", "ProbeFirstAnswer", "ProbeSecondQuestion", "ProbeSecondAnswer"
_RESULT, _THOUGHT = "ProbeToolResult", "ProbeThought"
_PROBE: list[Message] = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, (_Q1, _A1, _Q2, _A2), strict=True)
]


class UncertainMaskError(BadConversationError):
    reason = "uncertain_mask"

    def __init__(self, cause: str, remedy: str = _TAG_REMEDY) -> None:
        super().__init__(f"the answers cannot be found for certain: {cause}. {remedy}")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these strings."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Probe:
    """A template's renders of the known conversations."""

    def __init__(self, template: Dialect) -> None:
        tools: Any = PROBE_TOOLS  # a template meant for tools may not render without them
        with suppress(TemplateRefusalError):
            template.render(_PROBE)
            tools = None
        try:
            self.whole, self.asked = template.render(_PROBE, tools), template.render(_PROBE[:1], tools)
            self.after_prompt = template.render(_PROBE[:1], tools, prompt=True).partition(_Q1)[2]
        except TemplateRefusalError as error:
            raise ConfigError(
                f"The chat template cannot render a plain conversation: {error}. Mend it, or give another template."
            ) from None
        self.after_question, self.with_tool, self.with_call = self.asked.partition(_Q1)[2], "", ""
        with suppress(TemplateRefusalError):
            self.with_tool = template.render([*template.tool_round("tool", _RESULT), _PROBE[3]], PROBE_TOOLS)
            self.with_call = template.render(template.tool_round("tool", _RESULT)[:-1], PROBE_TOOLS)
        self.with_thought = ""
        with suppress(TemplateRefusalError):
            self.with_thought = template.render([_PROBE[0], _PROBE[1] | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)], tools)

    def turn_markers(self, tokenizer: Tokenizer) -> dict[str, int]:
        """The tokens that set turns apart. Not every tokenizer flags them as special."""
        added = {token: i for token, i in tokenizer.added.items() if token.strip()}
        tokens_in = any_of(added).findall
        # Only those next to a turn: a system prompt may mention others, such as <think>, that answers are meant to use.
        following = [self.after_question, self.after_prompt.removeprefix(self.after_question)]
        following += [self.whole.partition(answer)[2] for answer in (_A1, _A2)]
        names = tokens_in(self.asked.partition(_Q1)[0])[-1:]
        names += [token for text in following for token in tokens_in(text)[:1] if text.lstrip().startswith(token)]
        names += [token for token, i in added.items() if i in {tokenizer.bos_id, tokenizer.eos_id}]
        before, _, after = self.with_tool.partition(_RESULT)
        around_result = tokens_in(before)[-1:] + tokens_in(after)[:1]
        names += [token for token in tokens_in(self.asked) + around_result if token in tokenizer.special]
        return {token: added[token] for token in names}


class TurnLayout:
    def __init__(self, probe: Probe, markers: Iterable[str], eos: str | None) -> None:
        found = re.search(f"{_Q1}(.*?){_A1}(.*?){_Q2}(.*?){_A2}(.*)", probe.whole, re.DOTALL)
        if found is None or not found[1].strip():
            raise ConfigError(f"The chat template does not set its answers apart from its questions. {_TAG_REMEDY}")
        first_header, self._between_turns, last_header, self._last_closing = found.groups()
        self._markers = tuple(markers)
        marker = any_of(self._markers)

        headers = self._headers([first_header, last_header, probe.after_prompt], probe.after_question)
        # Some prompt with an empty thought. An answer that does think shares only the beginning of that header.
        thinking = re.search(f"{_Q1}(.*?){_THOUGHT}", probe.with_thought, re.DOTALL)
        if thinking and not any_of(headers).search(thinking[1]):
            headers += self._shared_header(headers[0], thinking[1].removeprefix(probe.after_question))
        self._opener = first[0] if (first := marker.match(headers[0])) else None

        # The last turn may end with another token than the earlier ones, such as EOS.
        self._closing = common_start(self._between_turns, self._last_closing).rstrip()
        ends = [marker.search(text) for text in (self._between_turns, self._last_closing)]
        self._ends = {end[0] for end in ends if end and end.start() <= len(self._closing)} if all(ends) else set()
        self._end = any_of(self._ends)
        # GLM ends an answer only by opening the next turn, so that is the token which a model stops with.
        self._stops: dict[bool, str] = {}  # by whether the answer is a call
        if not self._ends and not self._closing:
            following = {False: self._between_turns, True: probe.with_tool.removeprefix(probe.with_call)}
            if not probe.with_call or not probe.with_tool.startswith(probe.with_call):
                del following[True]
            self._stops = {calls: m[0] for calls, text in following.items() if (m := marker.match(text.lstrip()))}
        self._stop, self.ends_answers = any_of(self._stops.values()), bool(self._ends or self._closing or self._stops)
        # Some close the answer with one token and then the turn with another.
        closers = [*marker.findall(probe.after_question)[:1], *([eos] if eos else [])]
        self._second_ends = [c for c in closers if any(end + c in self._between_turns for end in self._ends)]

        # Some have no header after a tool's result: there the answer follows the token that closes the result.
        after_result = probe.with_tool.partition(_RESULT)[2].partition(_A2)[0]
        bare = self._ends and not any_of(headers).search(after_result)
        self._result_ends = [token for token in marker.findall(after_result)[-1:] if bare and token not in self._ends]
        self._header = any_of([*headers, *self._result_ends])

    def _headers(self, seen: list[str], after_question: str) -> list[str]:
        """What a model is prompted with is a header; whatever the template adds after it, the model must write."""
        if seen[0].startswith(after_question) and seen[0][len(after_question) :].strip():
            seen = [text.removeprefix(after_question) for text in seen]
        first, last, prompt = seen
        if not prompt.strip():
            prompt = first
        return [prompt if first.startswith(prompt) else first, *self._shared_header(first, last, prompt)]

    def _shared_header(self, *openings: str) -> list[str]:
        """A template for a thinking model goes on from the header in several ways. Never stop inside a tag."""
        shared = re.sub(r"<[^<>]*$", "", common_start(*openings))
        return [shared] if shared.strip() and shared not in self._between_turns else []

    def answers_within(self, text: str, start: int, limit: int) -> Iterator[tuple[int, int, int]]:
        """Where each header starts, and its answer, in a stretch of `text` that holds nobody else's words."""
        while header := self._header.search(text, start, limit):
            start = header.end()
            if header[0] not in self._result_ends or self._end.search(text, start, limit):  # else another result
                start = self._end_of_turn(text, start, limit)
                yield header.start(), header.end(), start

    def missing_stop(self, text: str, *, calls: bool) -> str:
        """The token to add to a text that ends with an answer, since no next turn brings it."""
        return "" if text.endswith(tuple(self._stops.values())) else self._stops.get(calls, self._stops.get(False, ""))

    def _end_of_turn(self, text: str, start: int, limit: int) -> int:
        bound = limit
        if self._opener not in {None, *self._ends} and (opened := text.find(str(self._opener), start, limit)) >= 0:
            bound = opened
        if end := self._end.search(text, start, bound):
            return end.end() + next((len(c) for c in self._second_ends if text.startswith(c, end.end(), limit)), 0)
        if self._ends:
            turn = text[start:bound].rstrip()
            # Some templates end a call with a token of its own. Others go on to write the result in the same turn.
            if turn.endswith(self._markers) and (bound < limit or bound == len(text)):
                return start + len(turn)
        elif self._stops:
            if stop := self._stop.search(text, start, bound):
                return stop.end()
            if bound == len(text):
                return bound
        else:
            after = self._last_closing if bound == len(text) else self._between_turns
            if text.endswith(after, start, bound):
                return bound - len(after) + len(self._closing)
        raise UncertainMaskError("an assistant turn does not end as the template's others do")
