"""LitData's chunks of token ids. Only the `index.json` beside them says what they hold."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import DataFile, Decoded, Fault, Need, Parcel, UnreadableError
from streamdata.sources.formats.compression import compression_of, unpack
from streamdata.sources.formats.content import Content
from streamdata.sources.formats.names import LITDATA_CHUNK, SHARD_INDEX
from streamdata.sources.formats.sample_tables import Layout, SampleTable, offsets_in, read_samples, table_bytes
from streamdata.sources.options import SourceOptions

_ID_TYPES = {
    **{f"no_header_tensor:{code}": name for code, name in enumerate(["u1", "i1", "i2", "i2", "i4", "i4"], 11)},
    "no_header_tensor:17": "i8",
    "no_header_tensor:18": "i8",
    "no_header_tensor:20": "u2",
    **{f"no_header_numpy:{code}": name for code, name in enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])},
}
_CONFIG_WITHIN_BYTES = 1 << 16
_TOO_MANY_FOR_CHANCE = 8


def has_litdata_table(head: bytes, size: int | None = None) -> bool:
    """Whether these first bytes are a chunk's count and offsets, and not ids that look like them."""
    if (table := offsets_in(head)) is None or table[1][0] != table_bytes(table[0]):
        return False
    return table[0] > 0 and (len(table[1]) > _TOO_MANY_FOR_CHANCE or table[1][-1] == size)


def open_litdata(file: OpenFile, options: SourceOptions) -> DataFile | None:
    """None if the file is no chunk of LitData's."""
    name, by_content = file.shown.rpartition("/")[2], has_litdata_table(file.head, file.size)
    if not (by_content or LITDATA_CHUNK.fullmatch(name)):
        return None
    config = _config_in(index) if (index := file.beside(name, SHARD_INDEX)) else None
    if config is None:
        if not (by_content or index):
            return None
        raise UnreadableError(
            f"this is a chunk of LitData's, and the {SHARD_INDEX} that describes it is missing or damaged. "
            "Put that file beside it."
        )
    layout = _layout(config, options)
    return _Compressed(file, options, layout) if config.get("compression") else SampleTable(file, options, layout)


def _config_in(index: OpenFile) -> dict[str, Any] | None:
    """It stands before or after the list of chunks, which can be many megabytes."""
    for start in (max(0, index.size - _CONFIG_WITHIN_BYTES), 0):
        text = index.read(start, start + _CONFIG_WITHIN_BYTES).decode(errors="replace")
        with suppress(ValueError, RecursionError):
            config = json.JSONDecoder().raw_decode(text.partition('"config":')[2].lstrip())[0]
            return config if isinstance(config, dict) and isinstance(config.get("data_format"), list) else None
    return None


def _layout(config: dict[str, Any], options: SourceOptions) -> Layout:
    fields = ", ".join(map(str, config["data_format"]))
    if fields not in _ID_TYPES:
        raise UnreadableError(
            f"of LitData's chunks, only those with one array of ids an item are read, and this holds {fields:.80}. "
            "Write the data as Parquet, JSONL or MDS."
        )
    if config.get("encryption") or config.get("compression_level") not in (None, "chunk"):
        raise UnreadableError(
            "this chunk of LitData's is encrypted, or compressed in parts. "
            "Write it again without encryption, and with compression_level='chunk' or no compression."
        )
    if options.format != "tokens":
        raise UnreadableError("this is a chunk of LitData's, which holds ids. Set the source's format to tokens.")
    dtype = np.dtype(f"<{_ID_TYPES[fields]}")
    if options.dtype not in {None, dtype.name}:
        raise UnreadableError(f"its {SHARD_INDEX} says {dtype.name}, not {options.dtype}. Remove the source's dtype.")
    # All loaders but the one for tokens put an item's size before it.
    size_bytes = 0 if config.get("item_loader") in (None, "TokensLoader") else 4
    return lambda preamble, need: partial(_decode, dtype, size_bytes)


def _decode(dtype: np.dtype[Any], size_bytes: int, items: list[bytes]) -> Decoded:
    records: list[Any] = []
    faults = {}
    for position, item in enumerate(items):
        size = len(item) - size_bytes
        if size % dtype.itemsize or (size_bytes and int.from_bytes(item[:size_bytes], "little") != size):
            message = f"its {len(item):,} bytes are no array of {dtype.name}. Fetch or write the chunk again."
            faults[position] = Fault("invalid_sample", message)
        records.append(None if position in faults else {"input_ids": np.frombuffer(item[size_bytes:], dtype)})
    return Decoded(records, faults)


class _Compressed(DataFile):
    def __init__(self, file: OpenFile, options: SourceOptions, layout: Layout) -> None:
        self._file, self._options, self._layout, self.weights = file, options, layout, [1]

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        size = self._file.size
        content = Content(self._file.blocks(0, size, need.shrink), size)
        if codec := compression_of(content.head):
            content = unpack(content, codec, size, self._options, need.parcel_bytes)
        return read_samples(content, self._options, need, self._layout)
