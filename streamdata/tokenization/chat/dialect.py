"""Spells turns as one chat template reads them. What it reads is learned by rendering a few known conversations.

Where a template reads a turn as the record has it, it gets it so.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from streamdata.tokenization.chat.template import ChatTemplate, Message, TemplateRefusalError
from streamdata.tokenization.chat.turns import RESULT_ROLES, THOUGHT_KEYS, BadConversationError, Call, Turn

_WORD, _NAME, _NUMBER, CALL_ID = "ProbeWord", "probe_call", 7040211, "probe0001"  # some insist on nine characters
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_FUNCTION = {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION}]
# A prompt may have filled in the opening tag already.
_THOUGHT_IN_TAGS = re.compile(r"(?:\s*<think>(.*?)|((?:(?!<think>).)*)\n)</think>\s*(.*)", re.DOTALL)
_RESULT_SAMPLES: dict[type, Any] = {dict: {"value": _NUMBER}, list: [{"value": _NUMBER}]}


class _CallForm(NamedTuple):
    nested: bool  # in OpenAI's {"type": "function", "function": ...}
    typed: bool  # with that "type"
    as_text: bool  # its arguments
    no_content: str | None  # the content of a turn that only calls


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._known: dict[Any, Any] = {}
        self._as_parts = False  # templates for images read nothing but lists of parts
        if _WORD not in self._render([{"role": "user", "content": _WORD}]):
            self._as_parts = _WORD in self._render([{"role": "user", "content": [{"type": "text", "text": _WORD}]}])

    def messages(self, turns: list[Turn]) -> list[Message]:
        messages, waiting = [], []  # the names of ShareGPT's calls, whose results do not repeat them
        for number, turn in enumerate(turns, 1):
            if turn.role == "assistant" and "</think>" in turn.content and self._wants_thoughts_apart:
                turn = _with_thought_apart(turn)
            message = {"role": turn.role, "content": turn.content, **turn.extras}
            if turn.role == "assistant":
                if turn.calls or turn.thought or turn.call_text is not None:
                    self._spell_answer(turn, message, number)
                waiting = [call.name for call in turn.calls] if turn.call_text else []
            elif turn.role in RESULT_ROLES:
                self._spell_result(turn, message)
                if waiting and self._writes_calls:
                    message.setdefault("name", waiting.pop(0))
            elif turn.role == "developer" and not self._writes_role("developer"):
                message["role"] = "system"
            messages.append(message)
        return messages

    def tools(self, tools: Any) -> Any:
        if not isinstance(tools, list) or all(map(_is_nested, tools)) or self._writes_flat_tools:
            return tools
        return [tool if _is_nested(tool) else {"type": "function", "function": tool} for tool in tools]

    def leaves_out(self, tools: Any, messages: list[Message], text: str) -> bool:
        """Whether `text`, their render, would be the same without the tools."""
        if not tools or self._always_writes_tools:
            return False
        try:
            return self.render(messages) == text
        except TemplateRefusalError:
            return False

    def render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        if self._as_parts:
            messages = [{**one, "content": [{"type": "text", "text": _as_text(one["content"])}]} for one in messages]
        return self._template.render(messages, tools, **options)

    def _spell_answer(self, turn: Turn, message: Message, number: int) -> None:
        if turn.call_text is not None and not self._writes_calls:
            message["content"] = turn.call_text
            return
        if turn.call_text is not None and not turn.calls:
            raise BadConversationError(f"turn {number} is a call, but not JSON. Write it as {{name, arguments}}.")
        if turn.thought and not any(message.get(key) for key in self._thought_keys):
            message[(self._thought_keys or THOUGHT_KEYS)[0]] = turn.thought
        if turn.calls and (self._writes_calls or "function_call" not in message):
            message.pop("function_call", None)
            as_given, outer = "function_call" not in turn.extras and turn.call_text is None, turn.calls[0].outer
            form = self._call_form(nested=not as_given or bool(outer), typed=not outer or "type" in outer)
            for call in turn.calls:
                if isinstance(call.arguments, str) and not self._writes_call(form._replace(as_text=True)):
                    raise BadConversationError(
                        f"turn {number} has the arguments {call.arguments!r:.60}. Write them as a JSON object."
                    )
            message["content"] = turn.content or form.no_content
            message["tool_calls"] = [_spelled(call, form) for call in turn.calls]

    def _spell_result(self, turn: Turn, message: Message) -> None:
        if (
            turn.role != "tool"
            and self._writes_role("tool")
            and (self._writes_calls or not self._writes_role(turn.role))
        ):
            message["role"] = "tool"
        if not isinstance(turn.content, str):
            sample = _RESULT_SAMPLES.get(kind := type(turn.content), _NUMBER)
            if not self._learn(kind, lambda: str(_NUMBER) in self._render(self.tool_round("tool", sample))):
                message["content"] = _as_text(turn.content)

    def tool_round(self, role: str, result: Any) -> list[Message]:
        """A question, a call, and its result."""
        called = self._calling(self._call_form())
        return [*called, {"role": role, "name": _NAME, "tool_call_id": CALL_ID, "content": result}]

    def _calling(self, form: _CallForm) -> list[Message]:
        call = Call(_NAME, {"key": _WORD}, None, {}, {"id": CALL_ID} if form.nested else None)
        answer = {"role": "assistant", "content": form.no_content, "tool_calls": [_spelled(call, form)]}
        return [{"role": "user", "content": "Q"}, answer]

    def _call_form(self, *, nested: bool = True, typed: bool = True) -> _CallForm:
        """The form that the template writes, nearest to the one given."""
        forms = map(_CallForm._make, product((nested, not nested), (typed, True), (False, True), ("", None)))
        return next(filter(self._writes_call, forms), _CallForm(nested, typed, False, ""))

    def _writes_call(self, form: _CallForm) -> bool:
        def probe() -> bool:
            text = self._render(self._calling(form))
            return _NAME in text and (f'"{_WORD}"' if form.as_text else _WORD) in text

        return self._learn(form, probe)

    def _writes_role(self, role: str) -> bool:
        def probe() -> bool:
            if role in RESULT_ROLES:
                return str(_NUMBER) in self._render(self.tool_round(role, str(_NUMBER)))
            return _WORD in self._render([{"role": role, "content": _WORD}, {"role": "user", "content": "Q"}])

        return self._learn(role, probe)

    @cached_property
    def _writes_calls(self) -> bool:
        return self._writes_call(self._call_form())

    @cached_property
    def _writes_flat_tools(self) -> bool:
        flat = [_FUNCTION | {"description": _WORD}]
        return _WORD in self._render([{"role": "user", "content": "Q"}], flat)

    @cached_property
    def _always_writes_tools(self) -> bool:
        tools = [{"type": "function", "function": _FUNCTION | {"description": _WORD}}]
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
        return all(_WORD in self._render(one, tools) for one in (turns, [{"role": "system", "content": "S"}, *turns]))

    @cached_property
    def _wants_thoughts_apart(self) -> bool:
        """Whether it has a place for thoughts, and would not move one in think tags there by itself."""
        question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
        apart = self._render([question, answer | dict.fromkeys(self._thought_keys, _WORD)])
        within = self._render([question, answer | {"content": f"<think>\n{_WORD}\n</think>\n\nA"}])
        return _WORD in apart and "".join(apart.split()) != "".join(within.split())

    @cached_property
    def _thought_keys(self) -> tuple[str, ...]:
        question, calling = self._calling(self._call_form())
        answers = ({"role": "assistant", "content": "A"}, calling)  # some write thoughts only before a call
        return tuple(
            key
            for key in THOUGHT_KEYS
            if any(_NAME * 2 in self._render([question, one | {key: _NAME * 2}]) for one in answers)
        )

    def _learn(self, question: Any, probe: Callable[[], bool]) -> bool:
        if question not in self._known:
            self._known[question] = probe()
        return bool(self._known[question])

    def _render(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self.render(messages, tools)
        except TemplateRefusalError:
            return "" if tools else self._render(messages, PROBE_TOOLS)  # a template for tools may need some


def _with_thought_apart(turn: Turn) -> Turn:
    if (tagged := _THOUGHT_IN_TAGS.fullmatch(turn.content)) is None:
        return turn
    thoughts = dict.fromkeys(filter(None, (turn.thought.strip(), (tagged[1] or tagged[2] or "").strip())))
    extras = {key: value for key, value in turn.extras.items() if key not in THOUGHT_KEYS}
    return turn._replace(content=tagged[3], thought="\n\n".join(thoughts), extras=extras)


def _is_nested(tool: Any) -> bool:
    return not isinstance(tool, dict) or "function" in tool or "name" not in tool


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _spelled(call: Call, form: _CallForm) -> dict[str, Any]:
    arguments = (call.text or _as_text(call.arguments)) if form.as_text else call.arguments
    function = {key: value for key, value in call.function.items() if key not in {"parameters", "args"}}
    function |= {"name": call.name, "arguments": arguments}
    if not form.nested:
        return {key: value for key, value in (call.outer or {}).items() if key == "id"} | function
    outer = call.outer or ({"id": function.pop("id")} if "id" in function else {})
    return {**outer, **({"type": outer.get("type", "function")} if form.typed else {}), "function": function}
