"""The text of a record or of an item, whatever shape it is stored in."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Scope
from streamdata.tokenization.chat.conversations import ANSWER_COLUMNS, HISTORY_COLUMNS, WHOLE_COLUMNS, holds_turns
from streamdata.tokenization.chat.turns import decoded
from streamdata.transforms.records.columns import texts_of

_OF_A_CONVERSATION = (*WHOLE_COLUMNS, *HISTORY_COLUMNS, *ANSWER_COLUMNS)
# In the order in which a model reads them.
COLUMNS = ("text", "system", "prompt", *_OF_A_CONVERSATION, "tool", "content")
_QUESTIONS = ("context", "instruction", "input", "problem", "query", "question")
_LABELS = frozenset({"role", "from", "type"})


def text_in(value: Any) -> str:
    """Every string in a value, in order, without the names of roles."""
    return "\n".join(_strings(value))


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and not holds_turns(value):
            yield value
        elif isinstance(value, str):
            pending.append(decoded(value))
        elif isinstance(value, dict):
            inner = (decoded(one) if key == "arguments" else one for key, one in value.items() if key not in _LABELS)
            pending += reversed(list(inner))
        elif isinstance(value, list | tuple | np.ndarray):
            pending += reversed(list(value))


def text_of(record: Record, column: str | None) -> str | None:
    """By default its conversation, or else its text. None if it has neither."""
    if column is not None:
        return text_in(record[column]) if isinstance(record.get(column), str | list | dict) else None
    if _is_conversation(record):
        return text_in([record.get(name) for name in COLUMNS])
    return text if isinstance(text := record.get("text"), str) else None


def _is_conversation(record: Record) -> bool:
    return not record.keys().isdisjoint(_OF_A_CONVERSATION) and any(
        record.get(n) is not None for n in _OF_A_CONVERSATION
    )


def _all_text(record: Record) -> str:
    """A later stage may take a part of the conversation from any column. A question goes just before its answers."""
    others = sorted(record.keys() - {*COLUMNS, *_QUESTIONS}, key=str)
    values = [record.get(name) for name in (*others, *_QUESTIONS, *COLUMNS)]
    # In JSON text, escapes such as \n and \u00e9 would hide the words.
    escaped = [decoded(one) for one in values if isinstance(one, str) and one.startswith(("{", "[")) and "\\" in one]
    return text_in([*values, *escaped])


def searched_texts(chunk: Records, column: str | None, scope: Scope) -> tuple[Records, list[str]]:
    """The records that have text or a conversation, and the text of each. Any other is a bad record."""
    texts = [_all_text(r) if column is None and _is_conversation(r) else text_of(r, column) for r in chunk.records]
    if lacking := [index for index, text in enumerate(texts) if text is None]:
        texts_of(chunk.pick(np.array(lacking)), column or "text", scope)  # which rejects each
        chunk = chunk.pick(np.delete(np.arange(len(texts)), lacking))
    return chunk, [text for text in texts if text is not None]
