"""Parquet. A unit is a row group, and only the needed columns are fetched."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamdata.core.ragged import Indices
from streamdata.sources.formats.arrow_rows import concatenated, decode_rows, needed_columns, reporting
from streamdata.sources.formats.arrow_sizes import MOST_ROWS, small_slices
from streamdata.sources.formats.base import (
    DataFile,
    Decoded,
    Fault,
    Need,
    Parcel,
    UnreadableError,
    row_parcel,
    too_large,
)
from streamdata.sources.formats.content import Opener, releasing
from streamdata.sources.formats.parquet_ranges import ONE_REQUEST_BYTES, bytes_in, chunks_of, extent_of, fetching
from streamdata.sources.formats.parquet_types import missed_types, with_types
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import first_line

_BUFFER_BYTES = 1 << 20  # without one, Arrow holds a row group's whole columns
_ROWS_AT_ONCE = 16  # each may be a copy of a large value that the file holds once
_SMALL_DICTIONARY_BYTES = 1 << 14
_PAGE_ROWS = 1024  # pyarrow ends a page only after so many


class Parquet(DataFile):
    may_be_parquet = True

    def __init__(self, opener: Opener, size: int, options: SourceOptions) -> None:
        self._open, self._options = opener, options
        with reporting("Parquet"):
            self._metadata = pq.read_metadata(opener(0, 0))
            self._schema = self._metadata.schema.to_arrow_schema()
            self._names: list[str] = self._schema.names
            self._missed_types = missed_types(self._metadata.schema, self._schema)
            self._groups = [self._metadata.row_group(i) for i in range(self._metadata.num_row_groups)]
            self._extents = [extent_of(chunks_of(group, None)) for group in self._groups]
            self._refuse_joined_files(size)
        self._small_groups = all(stop - start <= ONE_REQUEST_BYTES for start, stop in self._extents)
        self.row_counts = [group.num_rows for group in self._groups]
        self._rows_before = np.cumsum([0, *self.row_counts]).tolist()
        self.weights = [max(1, group.total_byte_size) * bool(group.num_rows) for group in self._groups]
        self._filter: Any = None
        self._matching: set[int] | None = None
        if options.filters:
            self._filter, self._matching = self._plan_filter()

    def _refuse_joined_files(self, size: int) -> None:
        """After `cat`, the last footer would describe the first file's bytes."""
        gap = size - 8 - self._metadata.serialized_size - max((stop for _, stop in self._extents), default=4)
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
            if (tested := _without_views(self._schema, self._tested())).types != [
                self._schema.field(name).type for name in tested.names
            ]:
                tested.empty_table().filter(expression)
                return expression, set(range(len(self._groups)))  # Arrow cannot compare the statistics of views
            return expression, {group.id for group in fragment.subset(expression).row_groups}
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise UnreadableError(
                f"filters do not fit ({first_line(error)}). The columns are: {', '.join(self._names)}. Correct filters."
            ) from None

    def _tested(self) -> set[str]:
        filters: list[Any] = self._options.filters or []
        return {test[0] for group in filters for test in (group if isinstance(group, list) else [group])}

    def schema(self, unit: int) -> Any:
        return self._schema

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        group = self._groups[unit]
        rows, row_bytes, before = (
            group.num_rows,
            max(1, group.total_byte_size // group.num_rows),
            self._rows_before[unit],
        )
        if self._matching is not None and unit not in self._matching:
            for first in range(0, rows, MOST_ROWS):
                yield row_parcel(_all_excluded, first, min(MOST_ROWS, rows - first), rows, row_bytes, before)
            return
        if row_bytes > self._options.max_record_bytes:
            raise too_large(self._options, -before - 1)
        wanted, done = needed_columns(self._names, need.columns, self._options), 0
        # Arrow holds a page twice until its reader is closed, and a small row group is often a single page.
        small = rows <= _PAGE_ROWS or group.total_byte_size <= ONE_REQUEST_BYTES
        with reporting("Parquet"):
            tables = self._tables(unit, {*wanted, *self._tested()}, need, row_bytes)
            for table in _read_ahead(tables, 2 * group.total_byte_size * small, compressed=need.shrink > 1):
                for first, part in small_slices(table, self._options, need, before + done):
                    typed = with_types(part.select(wanted), self._missed_types)
                    decode = partial(decode_rows, typed, self._options, self._kept(part))
                    yield row_parcel(decode, done + first, len(part), rows, row_bytes, before)
                done += len(table)
        if done != rows:
            raise UnreadableError(f"a row group holds {done} rows, not {rows}: it is corrupt. Fetch the file again.")

    def _tables(self, unit: int, names: set[str], need: Need, row_bytes: int) -> Iterator[Any]:
        group, columns = self._groups[unit], [name for name in self._names if name in names]
        together = self._small_groups and self._matching is None
        ranges = fetching(chunks_of(group, columns), self._extents[unit], with_neighbours=together)
        # A column that stays a dictionary comes with a copy of it each time.
        categories = [name for name in columns if "dictionary<" in str(self._schema.field(name).type)]
        most_rows = MOST_ROWS if bytes_in(chunks_of(group, categories)) > _SMALL_DICTIONARY_BYTES else _ROWS_AT_ONCE
        file = pq.ParquetFile(
            self._open(*ranges),
            metadata=self._metadata,
            buffer_size=_BUFFER_BYTES // need.shrink if ranges.runs else 0,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        step = min(most_rows, max(1, need.parcel_bytes // row_bytes))
        return _gathered(file.iter_batches(step, row_groups=[unit], columns=columns, use_threads=False), need)

    def _kept(self, table: Any) -> Any:
        if self._filter is None:
            return None
        schema = _without_views(table.schema, self._tested())
        tested = pa.Table.from_batches([table.select(schema.names)]).cast(schema)
        numbered = tested.append_column("\0row", pa.array(np.arange(len(table))))
        return np.isin(np.arange(len(table)), numbered.filter(self._filter)["\0row"].to_numpy())


def _without_views(schema: Any, names: set[str]) -> Any:
    """These columns, in types that Arrow can filter."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return pa.schema(field.with_type(plain.get(field.type, field.type)) for field in schema if field.name in names)


def _gathered(tables: Iterator[Any], need: Need) -> Iterator[Any]:
    held: list[Any] = []
    size = 0
    for table in tables:
        held.append(table)
        if (size := size + table.get_total_buffer_size()) >= need.parcel_bytes or len(held) * len(table) >= MOST_ROWS:
            joined, held, size = concatenated(held), [], 0
            yield joined
    if held:
        yield concatenated(held)


def _read_ahead(tables: Iterator[Any], most_bytes: int, *, compressed: bool) -> Iterator[Any]:
    held = []
    while most_bytes > 0 and (table := next(tables, None)) is not None:
        held.append(_compressed(table) if compressed else table)
        most_bytes -= table.get_total_buffer_size()
    return chain((pa.ipc.open_stream(one).read_next_batch() if compressed else one for one in releasing(held)), tables)


def _compressed(table: Any) -> bytes:
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_batch(table)
    return sink.getvalue()


def _all_excluded(wanted: Indices) -> Decoded:
    return Decoded([None] * len(wanted), dict.fromkeys(range(len(wanted)), Fault("filters", outcome="excluded")))
