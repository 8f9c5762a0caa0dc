"""Arrow rows as records, for Parquet and for Arrow's own files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from streamdata.core.ragged import Indices
from streamdata.sources.formats.base import Decoded, Fault, UnreadableError
from streamdata.sources.formats.token_records import token_columns
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import first_line

_JSON_TYPE = "arrow.json"


@contextmanager
def reporting(kind: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, pa.ArrowCapacityError) as error:
        cause = f"this {kind} data does not fit in memory ({first_line(error)})"
        raise UnreadableError(f"{cause}. Write it in smaller batches or, if it is damaged, fetch it again.") from None
    except pa.ArrowNotImplementedError as error:
        cause = f"this {kind} data uses something that pyarrow {pa.__version__} cannot read ({first_line(error)})"
        raise UnreadableError(f"{cause}. Upgrade pyarrow, or write the file with plainer types.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        message = f"this {kind} data is corrupt or truncated ({first_line(error)}). Fetch or write the file again."
        raise UnreadableError(message) from None


def needed_columns(names: list[str], later: frozenset[str] | None, options: SourceOptions) -> list[str]:
    if len(set(names)) < len(names):
        raise UnreadableError(f"two columns have one name, among {', '.join(names)}. Rename one.")
    if options.format == "tokens" and not options.records:
        ids, labels, masks = token_columns(names, options)
        later = frozenset({ids, labels or ids, *masks})
    # Where one is missing all are kept, so that the error can list them.
    return [name for name in names if name in later] if later and later <= set(names) else names


def decode_rows(table: Any, options: SourceOptions, kept: Any, wanted: Indices) -> Decoded:
    """The `wanted` rows as records. Those that `kept` marks as false are counted instead."""
    names = table.schema.names
    with reporting("Arrow"):
        table = table if len(wanted) == len(table) else _rows(table, wanted)
        columns = [_values(name, column, options) for name, column in zip(names, table.columns, strict=True)]
    records = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    excluded = [] if kept is None else np.flatnonzero(~kept[wanted]).tolist()
    return Decoded(records or [{} for _ in wanted], dict.fromkeys(excluded, Fault("filters", outcome="excluded")))


def concatenated(batches: list[Any]) -> Any:
    """One record batch of several. `pa.concat_batches` needs pyarrow 19."""
    if len(batches) == 1:
        return batches[0]
    return pa.RecordBatch.from_struct_array(pa.concat_arrays([batch.to_struct_array() for batch in batches]))


def _rows(table: Any, wanted: Indices) -> Any:
    try:
        # Given a NumPy array, Arrow would import pandas, which takes a second in each worker.
        return table.take(pa.Array.from_buffers(pa.int64(), len(wanted), [None, pa.py_buffer(wanted.astype("i8"))]))
    except pa.ArrowNotImplementedError:  # string_view, for one, can only be sliced
        return concatenated([table.slice(row, 1) for row in wanted.tolist()])


def _values(name: str, column: Any, options: SourceOptions) -> Any:
    if options.format == "tokens" and _holds_ids(column):
        return column.to_numpy(zero_copy_only=False)  # an array a document, with no Python ints
    try:
        values = column.to_pylist()
        return [_with_json(value, column.type) for value in values] if _JSON_TYPE in str(column.type) else values
    except (OverflowError, ValueError) as error:
        raise UnreadableError(
            f"column '{name}' holds a value that Python cannot read ({first_line(error)}). "
            "Mend it, or leave it out with the source's columns."
        ) from None


def _holds_ids(column: Any) -> bool:
    """A single null among the numbers would make NumPy turn those of every row into floats."""
    is_list = pa.types.is_nested(column.type) and pa.types.is_integer(getattr(column.type, "value_type", pa.null()))
    return bool(is_list and not column.flatten().null_count)


def _with_json(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON strings of a marked type."""
    if value is None or _JSON_TYPE not in str(kind):
        return value
    if pa.types.is_struct(kind):
        return {field.name: _with_json(value[field.name], field.type) for field in kind}
    return [_with_json(item, kind.value_type) for item in value] if isinstance(value, list) else json.loads(value)
