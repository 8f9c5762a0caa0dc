"""Reading a column of text, with a clear word on the records that lack it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Scope
from streamdata.sources.formats.encodings import mend_surrogates
from streamdata.sources.formats.shaping import missing_column


def with_column(later: frozenset[str] | None, *columns: str) -> frozenset[str] | None:
    return None if later is None else later | set(columns)


def texts_of(chunk: Records, column: str, scope: Scope) -> tuple[Records, list[str]]:
    """The records whose `column` is text, and those texts. Any other is a bad record."""
    with suppress(KeyError):
        if set(map(type, texts := chunk.column(column))) <= {str}:
            return chunk, texts
    texts = [record.get(column) for record in chunk.records]
    for tag, record, text in zip(chunk.tags, chunk.records, texts, strict=True):
        if column not in record:
            scope.reject(tag, "missing_column", missing_column(column, record, _remedy(record)))
        elif not isinstance(text, str):
            found = "null" if text is None else f"{text!r:.60}"
            scope.reject(tag, "not_text", f"its '{column}' is {found}, not text. Mend it, or filter it out.")
    good = [i for i, text in enumerate(texts) if isinstance(text, str)]
    return chunk.pick(np.array(good, dtype=np.int64)), [chunk.records[i][column] for i in good]


def _remedy(record: Record) -> str:
    texts = {name: value for name, value in record.items() if isinstance(value, str)}
    longest = str(max(texts, key=lambda name: len(texts[name]), default="NAME"))
    value = longest if longest.isidentifier() else f"record[{longest!r}]"
    return f'Name the right one with column=, or give this source the transform format: "{{{{ {value} }}}}" first.'


def as_written(chunk: Records, position: int, scope: Scope) -> Callable[[Any], Any]:
    """Takes the nulls that a table's schema filled in out of any value of this record."""

    def without_nulls(value: Any) -> Any:
        if not isinstance(value, dict | list):
            return value
        tag = chunk.tags[position]
        return scope.lane.origins[int(tag["source"])].as_written(tag, value)

    return without_nulls


def without_surrogates(chunk: Records, texts: list[str], scope: Scope) -> list[str]:
    """Files are mended as they are read; this is for text that a function or a `datasets` object made."""
    mended = list(map(mend_surrogates, texts))
    scope.repair(chunk.tags[[a != b for a, b in zip(texts, mended, strict=True)]], "lone_surrogate")
    return mended


class NoSuchFieldError(LookupError):
    """Its message says what the record has in that place."""


def field_columns(field: str) -> tuple[str, str]:
    """The columns that a field may be, or lie in."""
    return field, field.partition(".")[0]


def field_of(record: Record, field: str, remedy: str) -> Any:
    """Dots reach into objects and lists, as in `scores.0.value`. Whatever lies below a null is null."""
    if field in record:
        return record[field]
    value: Any = record
    keys = field.split(".")
    while keys and value is not None:
        if isinstance(value, list | tuple) and keys[0].removeprefix("-").isdecimal():
            if not -len(value) <= (index := int(keys.pop(0))) < len(value):
                raise NoSuchFieldError(f"'{field}' asks for entry {index} of a list of {len(value)}. {remedy}")
            value = value[index]
            continue
        within = value if isinstance(value, dict) else {}
        # A key may have dots of its own.
        length = next((n for n in range(1, len(keys) + 1) if ".".join(keys[:n]) in within), 0)
        if not length:
            raise NoSuchFieldError(missing_column(keys[0], within, remedy))
        value, keys = value[".".join(keys[:length])], keys[length:]
    return value


def fields_of(chunk: Records, field: str, scope: Scope, remedy: str) -> tuple[Records, list[Any]]:
    """The records that have the field, and its values. Any other is a bad record."""
    with suppress(KeyError):
        return chunk, chunk.column(field)
    values = {}
    for position, record in enumerate(chunk.records):
        try:
            values[position] = field_of(record, field, remedy)
        except NoSuchFieldError as error:
            scope.reject(chunk.tags[position], "missing_column", str(error))
    return chunk.pick(np.fromiter(values, np.int64, len(values))), list(values.values())
