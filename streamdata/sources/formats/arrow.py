"""Arrow IPC files and streams, and turning Arrow rows into records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamdata.core.chunks import Indices
from streamdata.core.errors import first_line
from streamdata.sources.formats.base import Batch, Decoded, Fault, UnreadableError
from streamdata.sources.formats.content import Content, Forward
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


def decode_rows(table: Any, options: SourceOptions, kept: Any, wanted: Indices) -> Decoded:
    """The `wanted` rows as records. Those that `kept` marks as false are counted instead."""
    with reporting("Arrow"):
        table = table if len(wanted) == len(table) else table.take(wanted)
        columns = [_values(column, options) for column in table.columns]
    names = table.schema.names
    records = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    excluded = [] if kept is None else np.flatnonzero(~kept[wanted]).tolist()
    return Decoded(records or [{} for _ in wanted], dict.fromkeys(excluded, Fault("filters", outcome="excluded")))


def _values(column: Any, options: SourceOptions) -> Any:
    if options.format == "tokens" and pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)  # an array a document, with no Python ints
    values = column.to_pylist()
    return [_with_json(value, column.type) for value in values] if _JSON_TYPE in str(column.type) else values


def _with_json(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON strings of a marked type."""
    if value is None or _JSON_TYPE not in str(kind):
        return value
    if pa.types.is_struct(kind):
        return {field.name: _with_json(value[field.name], field.type) for field in kind}
    return [_with_json(item, kind.value_type) for item in value] if isinstance(value, list) else json.loads(value)


def read_arrow(content: Content, options: SourceOptions) -> Iterator[Batch]:
    file, rows = Forward(content.blocks), 0
    has_footer = content.head.startswith(FILE_MAGIC)
    file.read(len(FILE_MAGIC) * has_footer)
    with reporting("Arrow"):
        while not file.at_end():
            with pa.ipc.open_stream(file) as reader:
                start = file.tell()
                for table in reader:
                    row_bytes = max(1, (file.tell() - start) // max(1, len(table)))
                    step = rows_per_batch(row_bytes)
                    for first in range(0, len(table), step):
                        part = table.slice(first, step)
                        numbers = np.arange(first, first + len(part))
                        starts, sizes = start + numbers * row_bytes, np.full(len(part), row_bytes)
                        decode = partial(decode_rows, part, options, None)
                        yield Batch(starts, sizes, content.total, -(rows + numbers + 1), decode)
                    rows, start = rows + len(table), file.tell()
            if has_footer:
                footer = file.read(_LARGEST_FOOTER)
                if not footer.endswith(b"ARROW1") or b"ARROW1" + FILE_MAGIC in footer or not file.at_end():
                    raise UnreadableError("this Arrow file is truncated, or several are joined. Give each one whole.")
