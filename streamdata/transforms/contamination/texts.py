"""The text of a record or of an item, whatever shape it is stored in."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Scope
from streamdata.tokenization.conversations import holds_turns
from streamdata.tokenization.turns import decoded
from streamdata.transforms.columns import texts_of

_OF_A_CONVERSATION = ("messages", "conversations", "conversation", "history", "completion", "chosen", "rejected")
# In the order in which a model reads them.
COLUMNS = ("text", "system", "prompt", *_OF_A_CONVERSATION, "tool", "content")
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


def _as_text(record: Record, column: str | None) -> Record:
    """The record with its conversation as the text of the column, or as it is if it has none."""
    if column is not None:
        return {column: text_in(record[column])} if isinstance(record.get(column), str | list | dict) else record
    if record.keys().isdisjoint(_OF_A_CONVERSATION) or all(record.get(name) is None for name in _OF_A_CONVERSATION):
        return record
    return {"text": text_in([record.get(name) for name in COLUMNS])}


def searched_texts(chunk: Records, column: str | None, scope: Scope) -> tuple[Records, list[str]]:
    """The records that have text or a conversation, and the text of each. Any other is a bad record."""
    as_text = Records(chunk.tags, [_as_text(record, column) for record in chunk.records])
    kept, texts = texts_of(as_text, column or "text", scope)
    if len(kept) == len(chunk):
        return chunk, texts
    return chunk.pick(np.flatnonzero([isinstance(one.get(column or "text"), str) for one in as_text.records])), texts
