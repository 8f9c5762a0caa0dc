"""Tells the nulls that a table's schema filled in from those that someone wrote.

A table gives each object of a column the keys of all the others. So a null was filled in if its object has all the
fields of one of the schema's structs. That holds after a function has moved the object, and spares whatever was JSON.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamdata.sources.formats.base import DataFile

UNSTATED_SCHEMA = "unstated"  # of records that come from tables, where any null may have been filled in
_MOST_UNITS = 4096

Structs = frozenset[frozenset[str]] | None  # the field names of each; None if they are not known


class SchemaNulls:
    def __init__(self, open_part: Callable[[int], DataFile]) -> None:
        self._open = open_part
        self._known: dict[tuple[int, int], Structs] = {}

    def removed(self, value: Any, tag: np.void) -> Any:
        """A copy of `value` without them. The schema is looked up only if there is a null."""
        return _without_nulls(value, partial(self._structs, tag))

    def _structs(self, tag: np.void) -> Structs:
        known, (file, unit) = self._known, (int(tag["file"]), int(tag["unit"]))
        if (file, unit) not in known:
            if len(known) >= _MOST_UNITS:
                known = self._known = {}
            schema = self._open(file).schema(unit)
            known[file, unit] = None if isinstance(schema, str) else _structs_of(tuple(schema or ()))
        return known[file, unit]


@lru_cache(maxsize=64)
def _structs_of(columns: tuple[Any, ...]) -> Structs:
    return frozenset(names for column in columns for names in _field_names(column.type))


def _field_names(kind: Any) -> Iterator[frozenset[str]]:
    import pyarrow as pa

    fields = [kind.field(i) for i in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        yield frozenset(field.name for field in fields)
    for field in fields:
        yield from _field_names(field.type)


def _without_nulls(value: Any, structs: Callable[[], Structs]) -> Any:
    if isinstance(value, list):
        if not value or not all(isinstance(item, tuple) and len(item) == 2 for item in value):
            return [_without_nulls(item, structs) for item in value]
        return {key: _without_nulls(item, structs) for key, item in value}  # Arrow gives a map as pairs
    if not isinstance(value, dict):
        return value
    filled: Any = ()
    if any(item is None for item in value.values()):
        known = structs()
        filled = value if known is None else {name for names in known if names <= value.keys() for name in names}
    return {key: _without_nulls(item, structs) for key, item in value.items() if item is not None or key not in filled}
