"""The shapes that conversations are stored in, brought to one."""

import re
from typing import Any, NamedTuple

from streamdata.core.chunks import Record
from streamdata.sources.formats.shaping import missing_column
from streamdata.tokenization.chat_template import GEMMA_END, GEMMA_START
from streamdata.tokenization.turns import ROLES, AsWritten, BadConversationError, Turn, decoded, listed, read_turns

_COLUMNS = ("messages", "conversations", "conversation")
_SHAPES = (
    "A conversation is messages, conversations, prompt with completion, or text in Gemma's format. "
    "Name its column with column=, or write messages from other columns with format(messages=)."
)
_PLAIN = f"(?:(?!{GEMMA_START}|{GEMMA_END}).)*"
_GEMMA_TURN = re.compile(rf"\s*{GEMMA_START}(user|model|system)\r?\n({_PLAIN}{GEMMA_END})", re.DOTALL)


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: Any
    variables: dict[str, Any]  # the record's own values for the template
    rendered: str | None = None  # the text, if it came already in Gemma's format


def read_conversation(record: Record, column: str | None, as_written: AsWritten) -> Conversation:
    name = column or _column_of(record)
    if (value := record.get(name)) is None:
        raise BadConversationError(missing_column(name, record, _SHAPES))
    if name != "completion" and isinstance(value, str) and GEMMA_START in value and not holds_turns(value):
        spans = gemma_turns(value)
        turns = [Turn(ROLES[role], value[start : stop - len(GEMMA_END)], {}) for role, start, stop in spans]
        return Conversation(turns, None, {}, rendered=value)

    asked_in, completion = prompt_column(record, name), record.get("completion")
    if asked_in is None or (column is None and name in _COLUMNS):
        turns = _turns(value, name, as_written)
    else:
        turns = turns_or_text(value, "assistant", as_written)
    if asked_in is not None and ((column is None and name == "completion") or _lacks_its_prompt(turns, name)):
        prompt = turns_or_text(record[asked_in], "user", as_written)
        # Many data sets repeat a question of the conversation in a column of its own.
        if name == "completion" or all(turn[:2] != prompt[-1][:2] for turn in turns):
            turns = _as_prompt(prompt) + turns
    elif column is None and turns[-1].role != "assistant" and completion and isinstance(completion, str | list):
        turns = _as_prompt(turns) + turns_or_text(completion, "assistant", as_written)
    return conversation_of(turns, record, as_written)


def conversation_of(turns: list[Turn], record: Record, as_written: AsWritten) -> Conversation:
    """These turns, with the system text, the tools and the template values of their record."""
    if isinstance(system := record.get("system"), str) and system and all(turn.role != "system" for turn in turns):
        turns = [Turn("system", system, {}), *turns]
    variables = _setting(record, "chat_template_kwargs", as_written) or {}
    if not isinstance(variables, dict):
        raise BadConversationError(f"its 'chat_template_kwargs' is {variables!r:.60}. Write it as an object.")
    tools = _setting(record, "tools", as_written) or variables.get("tools")
    if tools:
        tools = [decoded(tool) for tool in tools] if isinstance(tools := _tool_list(tools), list) else tools
    elif isinstance(functions := _tool_list(_setting(record, "functions", as_written)), list):
        tools = [{"type": "function", "function": one} for one in functions if isinstance(one, dict) and "name" in one]
    return Conversation(turns, tools or None, variables)


def prompt_column(record: Record, answer_column: str) -> str | None:
    """Where the turns are that may come before those of `answer_column`."""
    if answer_column == "prompt":
        return None
    names = ("prompt",) if answer_column in _COLUMNS else ("prompt", *_COLUMNS)
    return next((name for name in names if record.get(name) is not None), None)


def holds_turns(value: Any) -> bool:
    """Whether this is anything but plain text. A CSV file holds a list of turns as JSON."""
    if not isinstance(value, str):
        return True
    found = decoded(value) if value.lstrip().startswith("[") else None
    return bool(found) and isinstance(found, list) and all(map(_is_turn, found))


def turns_or_text(value: Any, role_of_text: str, as_written: AsWritten) -> list[Turn]:
    return _turns(value, role_of_text, as_written) if holds_turns(value) else [Turn(role_of_text, value, {})]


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


def _turns(value: Any, column: str, as_written: AsWritten) -> list[Turn]:
    if isinstance(value, str):
        return read_turns(_parsed(value, column), lambda part: part)  # every null in JSON text was written
    return read_turns(value, as_written)


def _column_of(record: Record) -> str:
    for name in _COLUMNS:
        if record.get(name) is not None:
            return name
    if record.get("prompt") is not None and record.get("completion") is not None:
        return "completion"
    return "text" if GEMMA_START in str(record.get("text")) else _COLUMNS[0]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("role") or value.get("from")).lower() in ROLES


def _lacks_its_prompt(turns: list[Turn], column: str) -> bool:
    """A whole conversation may open with the assistant too, as a greeting."""
    completes = column in {"chosen", "rejected", "completion"} or all(turn.role != "user" for turn in turns)
    return completes and turns[0].role == "assistant"


def _as_prompt(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(weight=0.0) for turn in turns]


def _tool_list(tools: Any) -> Any:
    if isinstance(tools, dict):
        return listed(tools) if tools.keys() & {"name", "function"} else tools
    return tools


def _setting(record: Record, column: str, as_written: AsWritten) -> Any:
    if (value := record.get(column)) is None:
        return None
    if isinstance(value, str):
        return value.strip() and (decoded(value) if column == "functions" else _parsed(value, column))
    return as_written(value)


def _parsed(text: str, column: str) -> Any:
    if (value := decoded(text)) is text:
        raise BadConversationError(f"its '{column}' is neither a list nor JSON text. Mend the record.")
    return value
