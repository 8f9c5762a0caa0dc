"""A turn of a conversation, read from any of its usual spellings."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
RESULT_ROLES = frozenset({"tool", "function", "ipython"})

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TRAIN_FLAGS = (*_WEIGHTS, "train", "training", "trainable", "loss", "masked")
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("thinking", "reasoning"), "thought"),
    "tool_call": "call",
}
_READ = frozenset({"role", "from", "content", "value", "tool_calls"})

AsWritten = Callable[[Any], Any]  # takes out the nulls that a table's schema filled in


class BadConversationError(Exception):
    reason = "bad_conversation"


class Call(NamedTuple):
    name: str
    arguments: Any  # an object, unless they were written as text that is none
    text: str | None  # the arguments, if they were written as text
    function: dict[str, Any]  # as written, for its further keys and their order
    outer: dict[str, Any] | None  # the same of OpenAI's {"type": "function", "function": ...} around it


class Turn(NamedTuple):
    role: str
    content: Any  # text; a tool's may be any JSON value
    extras: dict[str, Any]  # further keys, for the template
    calls: tuple[Call, ...] = ()
    thought: str = ""
    weight: float = 1.0
    call_text: str | None = None  # ShareGPT writes a call as the text of a turn


def read_turns(value: Any, as_written: AsWritten) -> list[Turn]:
    value = listed(value)
    if not isinstance(value, list) or not value:
        raise BadConversationError(f"a conversation must be a list of turns, not {value!r:.60}. Mend the record.")
    return [_turn(turn, number, as_written) for number, turn in enumerate(value, 1)]


def listed(value: Any) -> Any:
    """A list of objects, given one object or, as `datasets` may store it, an object of lists."""
    if not isinstance(value, dict) or not value:
        return value
    columns = {key: column for key, column in value.items() if column is not None}
    if all(isinstance(column, list) for column in columns.values()) and len(set(map(len, columns.values()))) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [value]


def decoded(value: Any) -> Any:
    """What JSON text spells. Anything else comes back as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _turn(turn: Any, number: int, as_written: AsWritten) -> Turn:
    if not isinstance(turn, dict):
        raise BadConversationError(f"turn {number} is not an object with a role and content. Mend the record.")
    spelled = turn.get("role") or turn.get("from")
    if (role := ROLES.get(name := str(spelled).strip().lower())) is None:
        raise BadConversationError(f"turn {number} has the role {spelled!r}. Use system, user, assistant or tool.")
    if (content := turn.get("content")) is None:
        content = turn.get("value")
    if len(turn) == 2 and isinstance(content, str) and name != "function_call":
        return Turn(role, content, {})

    # Templates ask whether a key is there, so here even a written null has to go.
    extras = {key: as_written(value) for key, value in turn.items() if value is not None and key not in _READ}
    content, thought, given = _parts(as_written(content))
    given += _calls_in(as_written(turn.get("tool_calls")) or extras.get("function_call"))
    call_text = None
    if name == "function_call" and not given:
        call_text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        thought, given = _call_as_text(call_text)
        content = "" if given else call_text
    calls = tuple(_call(call, number) for call in given)
    if content is None and calls:
        content = ""
    if not isinstance(content, str) and (content is None or role not in RESULT_ROLES):
        raise BadConversationError(f"the content of turn {number} is {content!r:.60}, not text. Mend the record.")
    if role != "assistant":
        if calls:
            raise BadConversationError(f"turn {number} calls a tool as {spelled!r}. Give it the role assistant.")
        return Turn(role, content, extras)
    thought = next((extras[key] for key in THOUGHT_KEYS if extras.get(key) and isinstance(extras[key], str)), thought)
    return Turn(role, content, extras, calls, thought, _weight(extras, number), call_text)


def _parts(content: Any) -> tuple[Any, str, list[Any]]:
    """The text, the thought and the calls in a list of parts. Other content is left as it is."""
    if not isinstance(content, list) or not content:
        return content, "", []
    found: dict[str, list[Any]] = {"text": [], "thought": [], "call": []}
    for part in content:
        if not isinstance(part, dict) or (kind := _PARTS.get(str(part.get("type")))) is None:
            return content, "", []
        value = next((part[key] for key in ("text", "value", part["type"]) if part.get(key) is not None), None)
        if kind != "call" and not isinstance(value, str):
            return content, "", []
        found[kind] += _calls_in(value or part) if kind == "call" else [value]
    return "".join(found["text"]), "".join(found["thought"]), found["call"]


def _calls_in(value: Any) -> list[Any]:
    value = listed(decoded(value.strip() if isinstance(value, str) else value))
    return [] if not value else value if isinstance(value, list) else [value]


def _call_as_text(text: str) -> tuple[str, list[Any]]:
    """The thought that may come first, and the calls. There are none if the text is not JSON."""
    thought = ""
    if text.lstrip().startswith("<think>"):
        thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    calls = _calls_in(text)
    named = calls and all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls)
    return (thought.strip(), calls) if named else ("", [])


def _call(written: Any, number: int) -> Call:
    call = decoded(written)
    outer = call if isinstance(call, dict) and call.get("function") is not None else None
    function = decoded(outer["function"]) if outer else call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadConversationError(
            f"turn {number} has the call {written!r:.60}. Write it as an object with a name and arguments."
        )
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if key in function), {})
    if not isinstance(arguments, str):
        return Call(name, {} if arguments == [] else arguments, None, function, outer)
    found = decoded(decoded(arguments)) if arguments.strip() else {}  # some exports encode them twice
    return Call(name, found if isinstance(found, dict) else arguments, arguments, function, outer)


def _weight(extras: dict[str, Any], number: int) -> float:
    if isinstance(extras.get("mask"), bool | int):
        raise BadConversationError(
            f"turn {number} has a 'mask', which some use for turns to train on and some for turns to leave out. "
            "Replace it with 'train', true or false."
        )
    weight = 1.0
    for key in _TRAIN_FLAGS:
        value = decoded(value.lower()) if isinstance(value := extras.get(key), str) else value
        if value is None or value in ("", "nan") or value != value:  # pandas writes a missing value as NaN
            continue
        if not isinstance(value, int | float) or value < 0:
            raise BadConversationError(f"the '{key}' of turn {number} is {value!r:.60}. Write it as 0 or 1.")
        weight *= not value if key == "masked" else value
    return weight
