"""How large Arrow rows are once decoded. Their size in a file says little: a dictionary holds a value only once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdata.core.ragged import Indices, offsets_of
from streamdata.sources.formats.base import Need, too_large
from streamdata.sources.options import SourceOptions

MOST_ROWS = 1024

_TEXT = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}
_VIEWS = {pa.string_view(), pa.binary_view()}
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray)


def small_slices(table: Any, options: SourceOptions, need: Need, rows_before: int) -> Iterator[tuple[int, Any]]:
    """Slices that are small when decoded, each with its first row's place, up to a row that is over the limit."""
    for start in range(0, len(table), MOST_ROWS):
        part = table.slice(start, MOST_ROWS)
        sizes = sum(map(_sizes, part.columns), np.zeros(len(part), np.int64))
        allowed = int(np.argmax(np.append(sizes > options.max_record_bytes, True)))
        firsts = np.unique(offsets_of(sizes)[:allowed] // (2 * need.parcel_bytes), return_index=True)[1].tolist()
        for first, stop in zip(firsts, [*firsts[1:], allowed], strict=False):
            yield start + first, part.slice(first, stop - first)
        if allowed < len(part):
            raise too_large(options, -(rows_before + start + allowed + 1))


def _sizes(array: Any) -> Indices:
    sizes: Indices = np.zeros(len(array), np.int64)
    if array.null_count == len(array):
        return sizes
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if array.type in _TEXT:
        sizes += _numbers(pc.binary_length(array))
    elif array.type in _VIEWS:  # four numbers each, of which the first is its length
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        sizes += lengths * array.is_valid().to_numpy(zero_copy_only=False)
    elif isinstance(array, pa.DictionaryArray):
        sizes += _sizes(array.dictionary)[_numbers(array.indices)]
    elif isinstance(array, pa.StructArray):
        sizes = sum(map(_sizes, array.flatten()), sizes)
    elif isinstance(array, pa.MapArray):
        sizes += np.diff(offsets_of(_sizes(array.values))[_numbers(array.offsets)])
    elif isinstance(array, _LISTS):
        counts, kind = _numbers(pc.list_value_length(array)), array.type.value_type
        is_flat = pa.types.is_primitive(kind) and not pa.types.is_null(kind)
        sizes += counts * kind.bit_width // 8 if is_flat else _sums(_sizes(array.flatten()), counts)
    elif pa.types.is_primitive(array.type) or pa.types.is_fixed_size_binary(array.type):
        sizes += array.type.bit_width // 8
    return sizes


def _sums(values: Indices, counts: Indices) -> Indices:
    return np.diff(offsets_of(values)[offsets_of(counts)])


def _numbers(array: Any) -> Indices:
    """`to_numpy` would import pandas, which takes a second in each worker."""
    return np.from_dlpack(array.fill_null(0) if array.null_count else array).astype(np.int64)
