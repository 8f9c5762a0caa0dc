"""What a record says, in one form, whatever its ids, its metadata and its file's format."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from streamdata.core.chunks import Record
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.tokenization.chat.conversations import (
    ANSWER_COLUMNS,
    HISTORY_COLUMNS,
    WHOLE_COLUMNS,
    holds_turns,
    read_conversation,
    turns_or_text,
)
from streamdata.tokenization.chat.pairs import read_pair, with_both_sides
from streamdata.tokenization.chat.template import GEMMA_START
from streamdata.tokenization.chat.turns import AsWritten, BadConversationError, Turn

_TEXT_COLUMNS = ("text", "content")
_LAST_RESORTS = ("prompt", *HISTORY_COLUMNS)
_CONTENT_COLUMNS = (*WHOLE_COLUMNS, BARE_VALUE, *ANSWER_COLUMNS, *_TEXT_COLUMNS, *_LAST_RESORTS)


def content_of(record: Record, as_written: AsWritten) -> str | None:
    """The text, or all of a conversation that comes before its last answer. None if no known column holds either."""
    # A column may have a known name and hold an id or a count, so it must read as what its name promises.
    columns = [name for name in _CONTENT_COLUMNS if _may_be_content(record.get(name))]
    for column in columns:
        value = record[column]
        if column in _LAST_RESORTS or (column in _TEXT_COLUMNS and GEMMA_START not in value):
            return as_text(value, as_written) if column in _LAST_RESORTS or not isinstance(value, str) else value
        with suppress(BadConversationError):  # for the stage that reads it to report
            return _asked(_turns_in(record, column, as_written))
    unread = (record[name] for name in columns if not isinstance(record[name], str) or name in _TEXT_COLUMNS)
    return next((as_text(value, as_written) for value in unread), None)


def _may_be_content(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | dict) and bool(value))


def as_text(value: Any, as_written: AsWritten) -> str:
    """Of one column's value."""
    with suppress(BadConversationError):
        if holds_turns(value):
            return _spelled(turns_or_text(value, "user", as_written))
    return value if isinstance(value, str) else json.dumps(_without_nulls(value), sort_keys=True, default=str)


def _turns_in(record: Record, column: str, as_written: AsWritten) -> list[Turn]:
    if (pair := with_both_sides(record, as_written)).get("chosen") is None:
        named = column if column in _TEXT_COLUMNS else None
        return read_conversation(record, named, as_written).turns
    prompt = read_pair(pair, as_written, as_turns=False)[0]
    return [Turn("user", prompt, {})] if isinstance(prompt, str) else prompt.turns


def _asked(turns: list[Turn]) -> str:
    """Answers to one question belong on one side, or a model is judged on a question that it has learned."""
    end = max((number for number, turn in enumerate(turns, 1) if turn.role == "user"), default=len(turns))
    return _spelled(turns[:end])


def _spelled(turns: list[Turn]) -> str:
    said = [turn for turn in turns if turn.role not in {"system", "developer"}] or turns
    if len(said) == 1 and isinstance(said[0].content, str) and said[0].content:
        return said[0].content
    parts = [(turn.content, [(call.name, call.arguments) for call in turn.calls]) for turn in said]
    return json.dumps(_without_nulls(parts), sort_keys=True, default=str)


def _without_nulls(value: Any) -> Any:
    """A table fills in a null for each key that only other records have."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value
