"""The shapes that conversations are stored in, brought to one."""

import re
from typing import Any, NamedTuple

from streamdata.core.chunks import Record
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.formats.shaping import missing_column
from streamdata.tokenization.chat.prompts import alike, as_prompt, joined, missing_from, said_in
from streamdata.tokenization.chat.template import GEMMA_END, GEMMA_START
from streamdata.tokenization.chat.turns import (
    ROLES,
    AsWritten,
    BadConversationError,
    Turn,
    decoded,
    listed,
    read_turns,
    text_of_parts,
)

WHOLE_COLUMNS = ("messages", "conversations", "conversation")
ANSWER_COLUMNS = ("completion", "chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
_READ_BESIDE_TURNS = frozenset(
    {"prompt", "completion", "system", "tools", "functions", "chat_template_kwargs", *HISTORY_COLUMNS}
)
_OPENS_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']""")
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
    if name in WHOLE_COLUMNS and isinstance(record.get(name), list) and _READ_BESIDE_TURNS.isdisjoint(record):
        return Conversation(read_turns(record[name], as_written), None, {})
    if name not in WHOLE_COLUMNS:
        record = unwrapped(record, [name], as_written)
    if (value := record.get(name)) is None:
        raise BadConversationError(missing_column(name, record, _SHAPES))
    if name != "completion" and isinstance(value, str) and GEMMA_START in value and not holds_turns(value):
        spans = gemma_turns(value)
        turns = [Turn(ROLES[role], value[start : stop - len(GEMMA_END)], {}) for role, start, stop in spans]
        whole = with_history(turns, record, as_written, read=name)
        return Conversation(whole, None, {}, rendered=value if len(whole) == len(turns) else None)

    asked_in, completion = prompt_column(record, name), record.get("completion")
    if asked_in is None or (column is None and name in WHOLE_COLUMNS):
        turns = _turns(value, name, as_written)
    else:
        turns = turns_or_text(value, "assistant", as_written)
    prompt: list[Turn] = []
    if asked_in is not None and _takes_a_prompt(turns, record[asked_in], name, named=column is not None):
        prompt = missing_from(turns, prompt_turns(record, asked_in, [turns], as_written))
    elif column is None and turns[-1].role != "assistant" and completion and isinstance(completion, str | list):
        prompt, turns = turns, turns_or_text(completion, "assistant", as_written)
    if prompt:
        turns = joined(as_prompt(with_history(prompt, record, as_written, read=name)), turns)
    else:
        turns = with_history(turns, record, as_written, read=name)
    return conversation_of(turns, record, as_written)


def plain_texts(record: Record, column: str | None) -> tuple[str, str] | None:
    """The prompt and the completion, if the record has them as plain text."""
    name = column or _column_of(record)
    if name in WHOLE_COLUMNS or prompt_column(record, name) != "prompt":
        return None
    prompt, completion = record["prompt"], record.get(name)
    return None if holds_turns(prompt) or holds_turns(completion) else (prompt, str(completion))


def is_spread(record: Record, column: str | None) -> bool:
    """Whether the conversation is put together from a `prompt` and another column."""
    name = column or _column_of(record)
    return name not in WHOLE_COLUMNS and prompt_column(record, name) == "prompt"


def prompt_turns(record: Record, column: str, completions: list[list[Turn]], as_written: AsWritten) -> list[Turn]:
    """The turns that come before these completions. `messages` may hold one of the record's answers already."""
    turns = turns_or_text(record[column], "user", as_written)
    if turns[-1].role != "assistant":
        return turns
    others = [turns_or_text(record[name], "assistant", as_written) for name in ANSWER_COLUMNS if record.get(name)]
    for answer in completions + others:
        same_end = all(map(alike, reversed(turns), reversed(answer)))
        if same_end and len(answer) > 1 and answer[0].role != "assistant":
            return turns[:-1]
        if same_end and column in WHOLE_COLUMNS and len(answer) < len(turns):
            return turns[: -len(answer)]
    if column not in WHOLE_COLUMNS:
        return turns
    if completions[0][0].role == "assistant":
        raise BadConversationError(f"its '{column}' ends with an answer, and another would follow. Remove the first.")
    answered_anew = len(completions[0]) == len(turns) and all(map(alike, turns[:-1], completions[0]))
    return turns[:-1] if answered_anew else turns


def with_history(turns: list[Turn], record: Record, as_written: AsWritten, *, read: str = "") -> list[Turn]:
    """These turns after the record's earlier exchanges, unless they hold those already."""
    for column in HISTORY_COLUMNS:
        history = [] if column == read else history_turns(record.get(column), as_written)
        if history and turns and turns[0].role == "system":
            history = [turn for turn in history if turn.role != "system"]
        if not history or said_in((turn.content for turn in history), turns):
            continue
        if history[-1].role == "user" and any(alike(history[-1], turn) for turn in turns[:2]):
            history.pop()  # the present question, which some keep there too
        turns = joined(as_prompt(history), turns)
    return turns


def history_turns(value: Any, as_written: AsWritten) -> list[Turn]:
    """Of a list of turns, or of pairs of a question and its answer. There are none in any other value."""
    if value is None or not isinstance(exchanges := listed(decoded(value)), list) or not exchanges:
        return []
    if all(map(_is_turn, exchanges)):
        return _turns(value, "history", as_written)
    if not all(isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in exchanges):
        return []
    return [Turn(role, text, {}) for pair in exchanges for role, text in zip(("user", "assistant"), pair, strict=True)]


def unwrapped(record: Record, columns: list[str], as_written: AsWritten) -> Record:
    """The record with turns in those of `columns` that hold a record of their own, or one answer as JSON text."""
    for column in columns:
        value = record.get(column)
        inner = decoded(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
        if not isinstance(inner, dict):
            continue
        if name := next((name for name in WHOLE_COLUMNS if inner.get(name)), None):
            turns = inner[name]
            if inner is not value and not _continues_the_prompt(turns, record, column, as_written):
                continue
            beside = {key: item for key, item in inner.items() if key != name and item is not None}
            for key in ("system", "tools"):
                if record.get(key) and beside.get(key) and record[key] != beside[key]:
                    raise BadConversationError(f"its '{column}' has other {key} than the rest. Make them the same.")
            record = {**record, **{key: item for key, item in beside.items() if not record.get(key)}, column: turns}
        elif inner is not value and _is_turn(inner) and inner.keys() & {"content", "value", "tool_calls"}:
            is_answer = _continues_the_prompt([inner], record, column, as_written)
            record = {**record, column: f"[{value}]" if is_answer else value}
    return record


def conversation_of(turns: list[Turn], record: Record, as_written: AsWritten) -> Conversation:
    """These turns, with the system text, the tools and the template values of their record."""
    system = record.get("system") and text_of_parts(record["system"])
    if system and all(turn.role != "system" for turn in turns):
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
    names = ("prompt",) if answer_column in WHOLE_COLUMNS else ("prompt", *WHOLE_COLUMNS)
    return next((name for name in names if record.get(name) is not None), None)


def holds_turns(value: Any) -> bool:
    """Whether this is anything but plain text. A CSV file holds a list of turns as JSON."""
    if not isinstance(value, str):
        return True
    found = decoded(value) if value.lstrip().startswith("[") else None
    return bool(found) and isinstance(found, list) and all(map(_is_turn, found))


def turns_or_text(value: Any, role_of_text: str, as_written: AsWritten) -> list[Turn]:
    if holds_turns(value):
        return _turns(value, role_of_text, as_written)
    refuse_broken_turns(value)
    return [Turn(role_of_text, value, {})]


def refuse_broken_turns(text: str) -> None:
    """Turns that were cut short, or printed by Python, must not be trained as the words of one turn."""
    if _OPENS_LIKE_TURNS.match(text) and _NAMES_A_ROLE.search(text) and decoded(text) is text:
        raise BadConversationError(f"{text!r:.60} looks like turns, but is not JSON. Write them with json.dumps.")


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
    for name in WHOLE_COLUMNS:
        if record.get(name) is not None:
            return name
    if isinstance(record.get(BARE_VALUE), list):  # in a file of items to insert
        return BARE_VALUE
    if record.get("prompt") is not None and record.get("completion") is not None:
        return "completion"
    return "text" if GEMMA_START in str(record.get("text")) else WHOLE_COLUMNS[0]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("role") or value.get("from")).lower() in ROLES


def _takes_a_prompt(turns: list[Turn], prompt: Any, column: str, *, named: bool) -> bool:
    """A whole conversation may open with the assistant too, as a greeting."""
    if column in ANSWER_COLUMNS:
        return not named or turns[0].role == "assistant" or holds_turns(prompt)
    return turns[0].role == "assistant" and all(turn.role != "user" for turn in turns)


def _continues_the_prompt(value: Any, record: Record, column: str, as_written: AsWritten) -> bool:
    """A prompt may also ask for a dialogue in JSON, which is then the text of its answer."""
    if not isinstance(value, list) or not all(map(_is_turn, value)):
        return False
    if (asked_in := prompt_column(record, column)) is None:
        return True
    turns, prompt = read_turns(value, as_written), turns_or_text(record[asked_in], "user", as_written)
    return turns[0].role == "assistant" or any(alike(turn, asked) for turn in turns for asked in prompt)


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
