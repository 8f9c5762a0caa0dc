"""The shapes that conversations are stored in, brought to one: a list of messages with `role` and `content`."""

import json
import re
from typing import Any, NamedTuple

from streamdata.core.chunks import Record
from streamdata.sources.formats.shaping import missing_column
from streamdata.tokenization.chat_template import GEMMA_END, GEMMA_START, Message

_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
_PLAIN = f"(?:(?!{GEMMA_START}|{GEMMA_END}).)*"
_GEMMA_TURN = re.compile(rf"\s*{GEMMA_START}(user|model|system)\r?\n({_PLAIN}{GEMMA_END})", re.DOTALL)


class BadConversationError(Exception):
    pass


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None
    prompt_turns: int = 0  # assistant turns that belong to a prompt, and are never labelled
    rendered: str | None = None  # the text, if it came already in Gemma's format


def read_conversation(record: Record, column: str | None) -> Conversation:
    tools = _tools(record.get("tools"))
    if column is None and not any(record.get(name) is not None for name in _COLUMNS):
        if record.get("prompt") is not None and record.get("completion") is not None:
            prompt, completion = _turns(record["prompt"], "user"), _turns(record["completion"], "assistant")
            prompt_turns = sum(turn["role"] == "assistant" for turn in prompt)
            return Conversation(_with_system(prompt + completion, record), tools, prompt_turns)
        if GEMMA_START in str(record.get("text")):
            column = "text"
    column = column or next((name for name in _COLUMNS if record.get(name) is not None), _COLUMNS[0])
    if (value := record.get(column)) is None:
        remedy = (
            "A conversation is messages, conversations, prompt with completion, or text in Gemma's format. "
            "Write messages from other columns with format(messages=)."
        )
        raise BadConversationError(missing_column(column, record, remedy))
    if isinstance(value, str) and value.lstrip().startswith("["):  # as CSV files hold it
        value = _parsed(value, column)
    if isinstance(value, str):
        turns = [
            {"role": _ROLES[role], "content": value[start : stop - len(GEMMA_END)]}
            for role, start, stop in gemma_turns(value)
        ]
        return Conversation(turns, rendered=value)
    return Conversation(_with_system(_turns(value, "user"), record), tools)


def _with_system(messages: list[Message], record: Record) -> list[Message]:
    if isinstance(system := record.get("system"), str) and system and all(t["role"] != "system" for t in messages):
        return [{"role": "system", "content": system}, *messages]
    return messages


def gemma_turns(text: str) -> list[tuple[str, int, int]]:
    """Each turn's role, and the span of its content with its end marker."""
    turns, position = [], len("<bos>") if text.startswith("<bos>") else 0
    while turn := _GEMMA_TURN.match(text, position):
        turns.append((turn[1], *turn.span(2)))
        position = turn.end()
    if not turns or text[position:].strip() not in {"", "<eos>"}:
        raise BadConversationError(
            f"from character {position + 1} on, the text is not a turn of the form '{GEMMA_START}user' or "
            f"'{GEMMA_START}model', a line break, content, '{GEMMA_END}'. Mend it, or give messages."
        )
    return turns


def _tools(value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip() and _parsed(value, "tools")
    return value or None


def _parsed(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadConversationError(f"its '{column}' is neither a list nor JSON text. Mend the record.") from None


def _turns(value: Any, role_of_text: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list) or not value:
        raise BadConversationError(f"a conversation must be a list of turns, not {value!r:.60}. Mend the record.")
    return [_message(turn, number) for number, turn in enumerate(value, 1)]


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadConversationError(f"turn {number} is not an object with a role and content. Mend the record.")
    # Parquet gives every turn every key, and templates ask whether a key is there.
    message = {key: value for key, value in turn.items() if value is not None and key not in {"from", "value"}}
    written = turn.get("role") or turn.get("from")
    if (role := _ROLES.get(str(written).lower())) is None:
        raise BadConversationError(f"turn {number} has the role {written!r}. Use system, user, assistant or tool.")
    content = message.get("content", turn.get("value"))
    if isinstance(content, list) and content and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str) and (content is None or role in {"system", "user", "assistant"}):
        raise BadConversationError(f"the content of turn {number} is {content!r:.60}, not text. Mend the record.")
    return {**message, "role": role, "content": content}
