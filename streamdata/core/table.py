"""Records held as a few columns, for when later stages read no others.

A shuffle holds many thousands of records. Without a dict for each they take less memory, and are quicker to reach.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from streamdata.core.ragged import Indices

Record = dict[str, Any]


class Table(Sequence[Record]):
    """Reads as a list of records. It has at least one column."""

    def __init__(self, columns: dict[str, NDArray[np.object_]]) -> None:
        self.columns = columns

    @classmethod
    def of(cls, records: list[Record], names: frozenset[str]) -> "Table | None":
        """None if a record lacks one of the columns, as the message on that lists all that it has."""
        # A name with dots may instead be a path into another column.
        paths = {name for name in names if "." in name and not any(name in record for record in records)}
        try:
            columns = {key: np.fromiter(map(itemgetter(key), records), object, len(records)) for key in names - paths}
        except KeyError:
            return None
        return cls(columns) if columns and all(path.partition(".")[0] in columns for path in paths) else None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice | Indices) -> "Table": ...

    def __getitem__(self, index: Any) -> "Record | Table":
        chosen = {name: column[index] for name, column in self.columns.items()}
        return Table(chosen) if isinstance(index, slice | np.ndarray) else chosen

    def __iter__(self) -> Iterator[Record]:
        rows = zip(*(column.tolist() for column in self.columns.values()), strict=True)
        return (dict(zip(self.columns, row, strict=True)) for row in rows)

    @classmethod
    def joined(cls, parts: Sequence[Sequence[Record]]) -> "Table | None":
        """None unless all the parts are tables of the same columns."""
        tables = [part.columns for part in parts if isinstance(part, Table)]
        if len(tables) < len(parts) or any(table.keys() != tables[0].keys() for table in tables):
            return None
        return cls({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})
