"""Arrow IPC files and streams, and turning Arrow rows into records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamdata.core.errors import first_line
from streamdata.core.ragged import Indices
from streamdata.sources.formats.base import Batch, Decoded, Fault, UnreadableError, too_large
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.formats.token_records import token_columns
from streamdata.sources.options import SourceOptions

FILE_MAGIC = b"ARROW1\0\0"
BATCH_BYTES = 1 << 18
_LARGEST_FOOTER = 64 << 20
_JSON_TYPE = "arrow.json"


@contextmanager
def reporting(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        message = f"this {kind} data is corrupt or truncated ({first_line(error)}). Fetch or write the file again."
        raise UnreadableError(message) from None


def rows_per_batch(row_bytes: int) -> int:
    return min(1024, max(1, BATCH_BYTES // row_bytes))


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
        table = table if len(wanted) == len(table) else table.take(wanted)
        columns = [_values(name, column, options) for name, column in zip(names, table.columns, strict=True)]
    records = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    excluded = [] if kept is None else np.flatnonzero(~kept[wanted]).tolist()
    return Decoded(records or [{} for _ in wanted], dict.fromkeys(excluded, Fault("filters", outcome="excluded")))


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


def read_arrow(content: Content, options: SourceOptions, columns: frozenset[str] | None) -> Iterator[Batch]:
    file, rows = Forward(content.blocks), 0
    has_footer = content.head.startswith(FILE_MAGIC)
    file.read(len(FILE_MAGIC) * has_footer)
    file.skip_zeros()  # some writers pad to 64 bytes
    with reporting("Arrow"):
        while not file.at_end():
            with pa.ipc.open_stream(file) as reader:
                start = file.tell()
                names = needed_columns(reader.schema.names, columns, options)
                for whole in reader:
                    table = whole if names == reader.schema.names else whole.select(names)
                    row_bytes = max(1, (file.tell() - start) // max(1, len(table)))
                    if len(table) and row_bytes > options.max_record_bytes:
                        raise too_large(options, -rows - 1)
                    step = rows_per_batch(row_bytes)
                    for first in range(0, len(table), step):
                        part = table.slice(first, step)
                        numbers = np.arange(first, first + len(part))
                        starts, sizes = start + numbers * row_bytes, np.full(len(part), row_bytes)
                        decode = partial(decode_rows, part, options, None)
                        yield Batch(starts, sizes, content.total, -(rows + numbers + 1), decode, schema=part.schema)
                    rows, start = rows + len(table), file.tell()
            if has_footer:
                footer = file.read(_LARGEST_FOOTER)
                if not footer.endswith(b"ARROW1") or b"ARROW1" + FILE_MAGIC in footer or not file.at_end():
                    raise UnreadableError("this Arrow file is truncated, or several are joined. Give each one whole.")
