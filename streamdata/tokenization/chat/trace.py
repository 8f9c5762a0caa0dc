"""Renders a conversation with a mark on each of its parts, to see where the template writes them, and whether."""

import re
from typing import Any, Literal, NamedTuple

from streamdata.tokenization.base import Span
from streamdata.tokenization.chat.dialect import Dialect
from streamdata.tokenization.chat.template import Message
from streamdata.tokenization.chat.turns import RESULT_ROLES, THOUGHT_KEYS

_FIRST_KEY = 70319
END_OF_THOUGHT = "</think>"


class Part(NamedTuple):
    kind: Literal["system", "foreign", "answer", "call", "thought"]  # foreign: the words of a user or a tool
    turn: int  # from 1
    answer: int  # how many assistant turns come before it, or before its own


class Trace(NamedTuple):
    """Where a render has the parts of its conversation."""

    text: str
    places: list[tuple[int, Part]]  # of a character of each part, where it is first written
    others: list[Span]  # whatever is neither the assistant's nor the template's
    blocks: list[Span]  # what generation tags enclose
    unwritten: list[Part]
    balanced: bool  # whether each of `others` was written with both its marks


def trace_of(dialect: Dialect, messages: list[Message], tools: Any, plain: str, *, fully: bool) -> Trace:
    """`plain` is the render without marks. See `_Marks` for `fully`."""
    marks, marked, answers = _Marks(plain, fully=fully), [], 0
    for turn, message in enumerate(messages, 1):
        is_answer = message["role"] == "assistant"
        marked.append((marks.on_answer if is_answer else marks.on_other)(message, turn, answers))
        answers += is_answer
    return marks.read(dialect.render(marked, tools, marks=marks.around_blocks))


class _Marks:
    """A foreign or system part has marks around it. The assistant's have one at their end.

    The marks are digits and signs, which stay as they are in JSON. `fully=False` marks only what is text already and
    is not the assistant's, which fewer templates notice.
    """

    def __init__(self, plain: str, *, fully: bool) -> None:
        number = _FIRST_KEY
        while f"^{number}" in plain:
            number += 1
        self._key, self._fully = f"^{number}", fully
        self.parts: list[Part] = []
        self.around_blocks = f"{self._key}(0^", f"{self._key})0^"

    def _mark(self, part: Part) -> str:
        self.parts.append(part)
        return f"{self._key}.{len(self.parts) - 1}^"

    def _ending(self, text: str, part: Part) -> str:
        """Marks go inside any outer white space, which templates often trim."""
        core = text.rstrip()
        return core + self._mark(part) + text[len(core) :] if core else text

    def _around(self, text: str, part: Part) -> str:
        self.parts.append(part)
        core, number = text.strip(), len(self.parts) - 1
        return text.replace(core, f"{self._key}+{number}^{core}{self._key}-{number}^", 1)

    def on_other(self, message: Message, turn: int, answers: int) -> Message:
        role, content = message["role"], message["content"]
        if not isinstance(content, str) or not content or content.isspace():
            if not self._fully or role not in RESULT_ROLES:
                return message
            content = "result"
        kind: Any = "system" if role in {"system", "developer"} else "foreign"
        return {**message, "content": self._around(content, Part(kind, turn, answers))}

    def on_answer(self, message: Message, turn: int, answer: int) -> Message:
        if not self._fully:
            return message
        marked = dict(message)
        if content := message["content"]:
            thought = ""
            if END_OF_THOUGHT in content:
                thought, end, content = content.rpartition(END_OF_THOUGHT)
                if thought.replace("<think>", "").strip():
                    thought = self._ending(thought, Part("thought", turn, answer))
                thought += end
            # Many templates take the words beside a call for a thought.
            kind: Any = "thought" if "tool_calls" in message else "answer"
            marked["content"] = thought + self._ending(content, Part(kind, turn, answer))
        if len(message) > 2:
            self._mark_further_keys(marked, turn, answer)
        return marked

    def _mark_further_keys(self, marked: Message, turn: int, answer: int) -> None:
        if keys := [key for key in THOUGHT_KEYS if isinstance(marked.get(key), str) and marked[key].strip()]:
            mark = self._mark(Part("thought", turn, answer))  # one for all, as a template reads one of them
            marked |= {key: marked[key].rstrip() + mark + marked[key][len(marked[key].rstrip()) :] for key in keys}
        call = Part("call", turn, answer)
        if "tool_calls" in marked:
            marked["tool_calls"] = [self._named(one, call) for one in marked["tool_calls"]]
        else:  # keys that only a few templates read
            marked |= {
                key: self._named(marked[key], call) for key in ("function_call", "function_calls") if marked.get(key)
            }
        if isinstance(results := marked.get("tool_responses"), list):
            result = Part("foreign", turn, answer + 1)
            marked["tool_responses"] = [
                {**one, "response": self._around("result", result)} for one in results if isinstance(one, dict)
            ]

    def _named(self, call: Any, part: Part) -> Any:
        if isinstance(call, str):
            return self._ending(call, part)
        if not isinstance(call, dict):
            return call
        key = "function" if call.get("function") else "name"
        return {**call, key: self._named(call.get(key), part)}

    def read(self, marked: str) -> Trace:
        pieces = re.split(rf"\{self._key}([-+.()])(\d+)\^", marked)
        texts, position, opened, block = pieces[::3], 0, None, 0
        places, others, blocks, unwritten = [], list[Span](), [], dict(enumerate(self.parts))
        for text, sign, number in zip(texts, pieces[1::3], pieces[2::3], strict=False):
            position += len(text)
            if sign == "(":
                block = position
            elif sign == ")":
                blocks.append((block, position))
            else:
                if sign == "+":
                    opened = position
                elif sign == "-" and opened is not None:
                    others.append((opened, position))
                    opened = None
                if (part := unwritten.pop(int(number), None)) is not None:
                    places.append((position - (sign != "+"), part))
        balanced = pieces[1::3].count("+") == pieces[1::3].count("-") == len(others)
        return Trace("".join(texts), places, others, blocks, list(unwritten.values()), balanced)
