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


def text_of(record: Record, column: str | None) -> str | None:
    """By default its conversation, or else its text. None if it has neither."""
    if column is not None:
        return text_in(record[column]) if isinstance(record.get(column), str | list | dict) else None
    if not record.keys().isdisjoint(_OF_A_CONVERSATION) and any(record.get(n) is not None for n in _OF_A_CONVERSATION):
        return text_in([record.get(name) for name in COLUMNS])
    return text if isinstance(text := record.get("text"), str) else None


def searched_texts(chunk: Records, column: str | None, scope: Scope) -> tuple[Records, list[str]]:
    """The records that have text or a conversation, and the text of each. Any other is a bad record."""
    texts = [text_of(record, column) for record in chunk.records]
    if lacking := [index for index, text in enumerate(texts) if text is None]:
        texts_of(chunk.pick(np.array(lacking)), column or "text", scope)  # which rejects each
        chunk = chunk.pick(np.delete(np.arange(len(texts)), lacking))
    return chunk, [text for text in texts if text is not None]
