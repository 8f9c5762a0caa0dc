"""Arrow IPC files and streams."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamdata.sources.formats.arrow_rows import decode_rows, needed_columns, reporting
from streamdata.sources.formats.arrow_sizes import small_slices
from streamdata.sources.formats.base import DataFile, Need, Parcel, UnreadableError, row_parcel
from streamdata.sources.formats.content import Content, Forward, Opener
from streamdata.sources.options import SourceOptions

_FILE_MAGIC = b"ARROW1\0\0"
_LARGEST_FOOTER = 64 << 20
_NOT_WHOLE = "this Arrow file is truncated, or several are joined. Give each one whole."


def read_arrow(content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    """From the start, as a stream."""
    file, rows = Forward(content.blocks), 0
    has_footer = content.head.startswith(_FILE_MAGIC)
    file.read(len(_FILE_MAGIC) * has_footer)
    file.skip_zeros()  # some writers pad to 64 bytes
    with reporting("Arrow"):
        while not file.at_end():
            with pa.ipc.open_stream(file) as reader:
                start = file.tell()
                names = needed_columns(reader.schema.names, need.columns, options)
                for whole in reader:
                    row_bytes = max(1, (file.tell() - start) // max(1, len(whole)))
                    for first, part in small_slices(whole.select(names), options, need, rows):
                        numbers = np.arange(first, first + len(part))
                        starts, sizes = start + numbers * row_bytes, np.full(len(part), row_bytes)
                        decode = partial(decode_rows, part, options, None)
                        yield Parcel(starts, sizes, content.total, -(rows + numbers + 1), decode, schema=part.schema)
                    rows, start = rows + len(whole), file.tell()
            if has_footer:
                footer = file.read(_LARGEST_FOOTER)
                if not footer.endswith(b"ARROW1") or b"ARROW1" + _FILE_MAGIC in footer or not file.at_end():
                    raise UnreadableError(_NOT_WHOLE)


class ArrowByFooter(DataFile):
    """A file that is no stream, as Polars writes it. A unit is a record batch."""

    def __init__(self, opener: Opener, size: int, options: SourceOptions) -> None:
        self._open, self._options = opener, options
        with reporting("Arrow"):
            file = pa.ipc.open_file(opener(0, 0))
        self._schema, batches = file.schema, file.num_record_batches
        self.weights = [size // max(1, batches)] * batches

    def schema(self, unit: int) -> Any:
        return self._schema

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        with reporting("Arrow"):
            whole = pa.ipc.open_file(file := self._open(0, 0)).get_batch(unit)
            # After `cat`, the last footer describes the first file's bytes, which end in a footer of their own.
            if unit == len(self.weights) - 1 and b"ARROW1" + _FILE_MAGIC in file.read(_LARGEST_FOOTER):
                raise UnreadableError(_NOT_WHOLE)
            rows, row_bytes = len(whole), max(1, self.weights[unit] // max(1, len(whole)))
            table = whole.select(needed_columns(whole.schema.names, need.columns, self._options))
            for first, part in small_slices(table, self._options, need, 0):
                yield row_parcel(partial(decode_rows, part, self._options, None), first, len(part), rows, row_bytes)

    def locate(self, unit: int, place: int | None) -> str:
        return ", ".join(filter(None, (f"record batch {unit + 1}", super().locate(unit, place))))
