"""A turn of a conversation, read from any of its usual spellings."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
RESULT_ROLES = frozenset({"tool", "function", "ipython"})

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
TRAIN_FLAGS = (*_WEIGHTS, "train", "training", "trainable", "loss", "masked")
_CALL_ROLES = frozenset({"function_call", "tool_call"})
_PLAIN_ROLES = {name: role for name, role in ROLES.items() if name not in _CALL_ROLES}
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text"), "thought"),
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


class ContentPart(NamedTuple):
    kind: str  # text, thought or call
    text: str
    keys: dict[str, Any]  # its further keys, such as a train flag
    weight: float = 1.0


class Turn(NamedTuple):
    role: str
    content: Any  # text; a tool's may be any JSON value
    extras: dict[str, Any]  # further keys, for the template
    calls: tuple[Call, ...] = ()
    thought: str = ""
    weight: float = 1.0
    call_text: str | None = None  # ShareGPT writes a call as the text of a turn
    parts: tuple[ContentPart, ...] = ()  # of the thought, the content and the calls, if any has further keys


def read_turns(value: Any, as_written: AsWritten) -> list[Turn]:
    value = listed(value)
    if not isinstance(value, list) or not value:
        raise BadConversationError(f"a conversation must be a list of turns, not {value!r:.60}. Mend the record.")
    with suppress(LookupError, TypeError):  # nearly all conversations have nothing but these two keys
        plain = [
            Turn(_PLAIN_ROLES[turn["role"]], content, {})
            for turn in value
            if type(turn) is dict and len(turn) == 2 and type(content := turn["content"]) is str
        ]
        if len(plain) == len(value):
            return plain
    turns: list[Turn] = []
    for number, written in enumerate(value, 1):
        turn = _turn(written, number, as_written)
        if turns and turn.role == turns[-1].role == "assistant" and _goes_on(turns[-1], turn, written):
            turn = _merged(turns.pop(), turn)
        turns.append(turn)
    if any(turn.extras and _is_only_a_thought(turn) for turn in turns):
        raise BadConversationError("no answer or call follows a turn of the analysis channel. Add one, or remove it.")
    return turns


def text_of_parts(value: Any) -> str | None:
    """Of text, or of a list of texts or of parts that hold text. None for anything else."""
    if isinstance(value, str):
        return value
    parts = _text_parts(value, "text")
    return None if parts is None else "".join(part.text for part in parts)


def flag_value(value: Any) -> Any:
    """What a flag says, which a CSV file holds as text. None if it is missing."""
    if isinstance(value, str):
        value = None if (text := value.strip().lower()) in {"", "nan"} else decoded(text)
    return None if isinstance(value, float) and math.isnan(value) else value  # as pandas writes a missing one


def weight_of(keys: dict[str, Any], place: str) -> float:
    """What the train flags among these keys come to."""
    if isinstance(keys.get("mask"), bool | int):
        raise BadConversationError(
            f"{place} has a 'mask', which some use for turns to train on and some for turns to leave out. "
            "Replace it with 'train', true or false."
        )
    weight = 1.0
    for key in TRAIN_FLAGS:
        if key not in keys or (value := flag_value(keys[key])) is None:
            continue
        if not isinstance(value, int | float) or value < 0:
            raise BadConversationError(f"the '{key}' of {place} is {value!r:.60}. Write it as 0 or 1.")
        weight *= not value if key == "masked" else value
    return weight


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
    if len(turn) == 2 and isinstance(content, str) and name not in _CALL_ROLES:
        return Turn(role, content, {})

    # Templates ask whether a key is there, so here even a written null has to go.
    extras = {key: as_written(value) for key, value in turn.items() if value is not None and key not in _READ}
    content, parts, given = _parts(as_written(content))
    thought = "".join(part.text for part in parts if part.kind == "thought")
    given += _calls_in(as_written(turn.get("tool_calls")) or extras.get("function_call"))
    call_text = None
    if name in _CALL_ROLES and not given:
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
        return Turn(role, content, extras, parts=tuple(parts) if any(part.keys for part in parts) else ())
    turn = _with_thought(Turn(role, content, extras, calls, thought, 1.0, call_text, tuple(parts)), number)
    return _weighed(_in_its_channel(turn, number) if "channel" in extras else turn, number)


def _parts(content: Any) -> tuple[Any, list[ContentPart], list[Any]]:
    """The text, the parts and the calls in a list of parts. Other content is left as it is."""
    if not isinstance(content, list) or not content:
        return content, [], []
    parts, calls = [], []
    for part in content:
        if not isinstance(part, dict) or (kind := _PARTS.get(str(part.get("type")))) is None:
            return content, [], []
        value = next((part[key] for key in ("text", "value", part["type"]) if part.get(key) is not None), None)
        if kind == "call":
            calls += _calls_in(value or part)
        elif not isinstance(value, str):
            return content, [], []
        parts.append(ContentPart(kind, "" if kind == "call" else str(value), _further_keys(part)))
    return "".join(part.text for part in parts if part.kind == "text"), parts, calls


def _further_keys(part: dict[str, Any]) -> dict[str, Any]:
    read = ("type", "text", "value", part.get("type"), "id", "name", "function", "arguments", "parameters", "args")
    return {key: value for key, value in part.items() if value is not None and key not in read}


def _text_parts(value: Any, kind: str) -> list[ContentPart] | None:
    parts = []
    for part in value if isinstance(value, list) else [value]:
        part = part if isinstance(part, dict) else {"text": part}
        texts = (part.get(key) for key in ("text", "value", "content", str(part.get("type"))))
        if (text := next((text for text in texts if isinstance(text, str)), None)) is None:
            return None
        parts.append(ContentPart(kind, text, _further_keys(part)))
    return parts


def _with_thought(turn: Turn, number: int) -> Turn:
    """A thought under a key of its own comes before one among the parts. Templates read it only as text."""
    for key in reversed(THOUGHT_KEYS):
        if not (value := turn.extras.get(key)) or not isinstance(value, str | list | dict):
            continue
        if (parts := _text_parts(value, "thought")) is not None:
            thought = "".join(part.text for part in parts)
            parts += [part for part in turn.parts if part.kind != "thought"]
            turn = turn._replace(extras=turn.extras | {key: thought}, thought=thought, parts=tuple(parts))
        elif not isinstance(value, dict) or any(isinstance(inner, list) and inner for inner in value.values()):
            raise BadConversationError(f"the '{key}' of turn {number} is {value!r:.60}. Write it as text.")
    return turn


def _in_its_channel(turn: Turn, number: int) -> Turn:
    """OpenAI's harmony format gives a thought, and a call, a turn of its own."""
    channel, recipient = turn.extras["channel"], turn.extras.get("recipient")
    if channel not in ("analysis", "commentary") or turn.calls:
        return turn
    if recipient in (None, "all", "user"):
        if channel == "commentary":
            return turn
        parts = tuple(part._replace(kind="thought") for part in turn.parts)
        return turn._replace(content="", thought=turn.thought + turn.content, parts=parts)
    if not str(recipient).startswith("functions."):
        raise BadConversationError(f"turn {number} is sent to {recipient!r:.60}. Write it as a call in tool_calls.")
    call = _call({"name": recipient.removeprefix("functions."), "arguments": turn.content}, number)
    extras = {key: value for key, value in turn.extras.items() if key != "recipient"}
    parts = tuple(part._replace(kind="call", text="") for part in turn.parts)
    return turn._replace(content="", extras=extras, calls=(call,), parts=parts)


def _weighed(turn: Turn, number: int) -> Turn:
    weight = weight_of(turn.extras, f"turn {number}")
    of_calls = [_further_keys({**call.function, **(call.outer or {})}) for call in turn.calls]
    if not any(of_calls) and not any(part.keys for part in turn.parts):
        return turn._replace(weight=weight, parts=())
    parts = list(turn.parts)
    if turn.content and all(part.kind != "text" for part in parts):
        parts.append(ContentPart("text", turn.content, {}))
    if any(of_calls) or all(part.kind != "call" for part in parts):
        parts += [ContentPart("call", "", keys) for keys in of_calls]
    parts = [part._replace(weight=weight_of(part.keys, f"a part of turn {number}")) for part in parts]
    if not weight and any(part.weight and not part.keys.keys().isdisjoint(TRAIN_FLAGS) for part in parts):
        raise BadConversationError(f"turn {number} is not to be trained, but a part of it is. Flag only its parts.")
    return turn._replace(weight=weight if any(part.weight for part in parts) else 0.0, parts=tuple(parts))


def _is_only_a_thought(turn: Turn) -> bool:
    return turn.role == "assistant" and turn.extras.get("channel") == "analysis" and not turn.calls


def _goes_on(earlier: Turn, turn: Turn, written: dict[str, Any]) -> bool:
    """Whether a template takes these two assistant turns as one."""
    if _is_only_a_thought(earlier):
        return True
    own_turn = str(written.get("role") or written.get("from")).strip().lower() == "tool_call"
    return bool(turn.calls) and (own_turn or turn.extras.get("channel") == "commentary")


def _merged(first: Turn, second: Turn) -> Turn:
    parts: list[ContentPart] = []
    if first.parts or second.parts or first.weight != second.weight:
        for turn in (first, second):
            whole = [ContentPart("thought", turn.thought, {}), ContentPart("text", turn.content, {})]
            whole = [part for part in whole if part.text] + [ContentPart("call", "", {})] * len(turn.calls)
            parts += [part._replace(weight=part.weight * turn.weight) for part in turn.parts or whole]
    extras = {key: value for key, value in first.extras.items() if key != "channel"} | second.extras
    thought = "\n\n".join(filter(None, (first.thought, second.thought)))
    extras |= {key: thought for key in THOUGHT_KEYS if isinstance(extras.get(key), str)}
    call_text = second.call_text and "\n".join(filter(None, (first.call_text or first.content, second.call_text)))
    content, calls, weight = (
        first.content + second.content,
        first.calls + second.calls,
        max(first.weight, second.weight),
    )
    return Turn("assistant", content, extras, calls, thought, weight, call_text, tuple(parts))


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
