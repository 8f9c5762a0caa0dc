"""Parquet. A unit is a row group, and only the needed columns are fetched."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamdata.core.errors import first_line
from streamdata.core.ragged import Indices
from streamdata.sources.files import OpenFile, Seekable
from streamdata.sources.formats.arrow import decode_rows, needed_columns, reporting, rows_per_batch
from streamdata.sources.formats.base import Batch, Decoded, Fault, Layout, UnreadableError, row_batch, too_large
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.options import SourceOptions

_ONE_REQUEST_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 20  # without one, Arrow holds a row group's whole columns


class Parquet(Layout):
    may_be_parquet = True

    def __init__(self, opener: Callable[[int, int], Any], size: int, options: SourceOptions) -> None:
        self._open, self._options = opener, options
        with reporting("Parquet"):
            self._metadata = pq.read_metadata(opener(0, 0))
            self._names: list[str] = self._metadata.schema.to_arrow_schema().names
            self._groups = [self._metadata.row_group(i) for i in range(self._metadata.num_row_groups)]
            self._refuse_joined_files(size)
        self._rows_before = np.cumsum([0, *(group.num_rows for group in self._groups)]).tolist()
        self.weights = [max(1, group.total_byte_size) * bool(group.num_rows) for group in self._groups]
        self._filter: Any = None
        self._matching: set[int] | None = None
        if options.filters:
            self._filter, self._matching = self._plan_filter()

    @classmethod
    def of(cls, file: OpenFile, options: SourceOptions) -> "Parquet":
        return cls(partial(Seekable, file), file.size, options)

    def _refuse_joined_files(self, size: int) -> None:
        """After `cat`, the last footer would describe the first file's bytes."""
        gap = size - 8 - self._metadata.serialized_size - max((_extent(g, None)[1] for g in self._groups), default=4)
        if gap > 12:
            file = self._open(0, 0)
            file.seek(start := max(0, gap - (1 << 16)))
            if b"PAR1PAR1" in file.read(gap + 8 - start):
                raise UnreadableError("this is several Parquet files joined end to end. Give them as separate files.")

    def _plan_filter(self) -> tuple[Any, set[int]]:
        import pyarrow.dataset

        try:
            expression = pq.filters_to_expression(self._options.filters)
            fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(pa.PythonFile(self._open(0, 0), mode="r"))
            return expression, {group.id for group in fragment.subset(expression).row_groups}
        except (pa.ArrowException, ValueError, TypeError) as error:
            columns = ", ".join(self._names)
            raise UnreadableError(f"filters do not fit ({first_line(error)}). The columns are: {columns}.") from None

    def _columns(self, later: frozenset[str] | None) -> list[str]:
        names = needed_columns(self._names, later, self._options)
        filters: list[Any] = self._options.filters or []
        tested = {test[0] for group in filters for test in (group if isinstance(group, list) else [group])}
        return [name for name in self._names if name in names or name in tested]

    def schema(self, unit: int) -> Any:
        return self._metadata.schema.to_arrow_schema()

    def read(self, unit: int, columns: frozenset[str] | None) -> Iterator[Batch]:
        group = self._groups[unit]
        rows, row_bytes = group.num_rows, max(1, group.total_byte_size // group.num_rows)
        if row_bytes > self._options.max_record_bytes:
            raise too_large(self._options, -self._rows_before[unit] - 1)
        for first, count, decode in self._parts(unit, self._columns(columns), rows_per_batch(row_bytes)):
            yield row_batch(decode, first, count, rows, row_bytes, self._rows_before[unit])

    def _parts(
        self, unit: int, columns: list[str], step: int
    ) -> Iterator[tuple[int, int, Callable[[Indices], Decoded]]]:
        rows = self._groups[unit].num_rows
        if self._matching is not None and unit not in self._matching:
            yield from ((first, min(step, rows - first), _all_excluded) for first in range(0, rows, step))
            return
        start, stop, needed = _extent(self._groups[unit], columns)
        at_once = stop - start <= min(_ONE_REQUEST_BYTES, needed * 5 // 4 + (1 << 16))
        first = 0
        with reporting("Parquet"):
            file = pq.ParquetFile(
                self._open(start, stop if at_once else start),
                metadata=self._metadata,
                buffer_size=0 if at_once else _BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for table in file.iter_batches(step, row_groups=[unit], columns=columns, use_threads=False):
                yield first, len(table), partial(decode_rows, table, self._options, self._kept(table))
                first += len(table)
        if first != rows:
            raise UnreadableError(f"a row group holds {first} rows, not {rows}: it is corrupt. Fetch the file again.")

    def _kept(self, table: Any) -> Any:
        if self._filter is None:
            return None
        numbered = pa.Table.from_batches([table]).append_column("\0row", pa.array(np.arange(len(table))))
        return np.isin(np.arange(len(table)), numbered.filter(self._filter)["\0row"].to_numpy())


def _all_excluded(wanted: Indices) -> Decoded:
    return Decoded([None] * len(wanted), dict.fromkeys(range(len(wanted)), Fault("filters", outcome="excluded")))


def _extent(group: Any, columns: list[str] | None) -> tuple[int, int, int]:
    """Where these columns of a row group start and stop, and how many bytes of that they fill."""
    spans = []
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        if columns is None or any(path == name or path.startswith(f"{name}.") for name in columns):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            spans.append((start, start + chunk.total_compressed_size))
    spans = spans or [(0, 0)]
    return min(start for start, _ in spans), max(stop for _, stop in spans), sum(b - a for a, b in spans)


def read_packed_parquet(content: Content, options: SourceOptions, columns: frozenset[str] | None) -> Iterator[Batch]:
    """Parquet inside an archive cannot be read by ranges, so it is held in memory."""
    data = Forward(content.blocks).read(options.max_record_bytes + 1)
    if len(data) > options.max_record_bytes:
        raise UnreadableError("this Parquet file is too large to be read inside an archive. Unpack it.")
    layout = Parquet(lambda _start, _stop: io.BytesIO(data), len(data), options)
    before, schema = 0, layout.schema(0)
    for unit, weight in enumerate(layout.weights):
        if weight:
            for batch in layout.read(unit, columns):
                yield batch._replace(starts=batch.starts + before, total=sum(layout.weights), schema=schema)
        before += weight
