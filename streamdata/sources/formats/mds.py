"""Mosaic's MDS shards. Each describes its own columns, so `index.json` is not needed to read one."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
import numpy as np

from streamdata.sources.formats.base import Decoded, Fault, Need, UnreadableError
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.formats.json_values import decode_json_value
from streamdata.sources.formats.sample_tables import Decoder, Layout, damaged, offsets_in, table_bytes
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import first_line

_ARRAY_TYPES = {
    bits + kind: np.dtype(f"<{letter}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for kind, letter in enumerate("uif")
    if (bits, letter) != (8, "f")
}
_NUMBER_TYPES = {dtype.name: dtype for dtype in _ARRAY_TYPES.values()} | {"int": np.dtype("<i8")}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"str": str, "str_int": int, "str_float": float, "str_decimal": Decimal}
_KEPT_AS_BYTES = re.compile(r"bytes|pil|png|jpeg(_?array)?|list\[(pil|png|jpeg)]")
_ARRAY = re.compile(r"ndarray(?::(\w+)(?::(\d+(?:, ?\d+)*))?)?")
_SNAPPY_LENGTH = re.compile(rb"[\x80-\xff]{0,4}[\0-\x7f]")


class _Columns(msgspec.Struct):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[int | None]


def is_mds(head: bytes) -> bool:
    if (table := offsets_in(head)) is None or table[1][0] == (start := table_bytes(table[0])):
        return False
    return b'{"column_'.startswith(head[start : start + 9]) and (start < len(head) or len(table[1]) > 1000)


def mds_layout(options: SourceOptions) -> Layout:
    return partial(_decoder, options)


def _decoder(options: SourceOptions, preamble: bytes, need: Need) -> Decoder:
    from streamdata.sources.formats.arrow_rows import needed_columns

    try:
        columns = msgspec.json.decode(preamble, type=_Columns)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        raise damaged("its description of the columns is not that of an MDS shard") from None
    names, sizes = columns.column_names, [size or 0 for size in columns.column_sizes]
    if not len(names) == len(sizes) == len(columns.column_encodings) or min(sizes, default=0) < 0:
        raise damaged("its columns' names, encodings and sizes do not agree")
    needed = needed_columns(names, need.columns, options)
    readers = [
        _reader_of(name, encoding) if name in needed else None
        for name, encoding in zip(names, columns.column_encodings, strict=True)
    ]
    return partial(_decode, list(zip(names, sizes, readers, strict=True)), struct.Struct(f"<{sizes.count(0)}I"))


def _reader_of(name: str, encoding: str) -> Callable[[bytes], Any]:
    if encoding in _FROM_TEXT:
        return lambda data: _FROM_TEXT[encoding](data.decode())
    if encoding in _NUMBER_TYPES:
        return lambda data: np.frombuffer(data, _NUMBER_TYPES[encoding]).item()
    if encoding == "json":
        return decode_json_value
    if _KEPT_AS_BYTES.fullmatch(encoding):
        return bytes
    if (array := _ARRAY.fullmatch(encoding)) and array[1] in {None, *_NUMBER_TYPES}:
        return partial(_array, _NUMBER_TYPES.get(array[1]), array[2])
    cause = "is pickled, and unpickling can run any code" if encoding == "pkl" else f"has an unknown form, {encoding!r}"
    raise UnreadableError(f"column '{name}' {cause}. Leave it out with the source's columns.")


def _array(dtype: np.dtype[Any] | None, fixed_shape: str | None, data: bytes) -> np.ndarray:
    """What the encoding leaves open stands before the values: a byte for the type, then the shape."""
    start = 0
    if dtype is None:
        dtype, start = _ARRAY_TYPES[data[0]], 1
    if fixed_shape is None:
        axes, width = data[start] >> 2, 1 << (data[start] & 3)
        shape = np.frombuffer(data, f"<u{width}", axes, start + 1).tolist()
        start += 1 + axes * width
    else:
        shape = list(map(int, fixed_shape.split(",")))
    if math.prod(shape) * dtype.itemsize != len(data) - start:
        raise ValueError("the array does not fill its shape")
    return np.frombuffer(data, dtype, offset=start).reshape(shape).copy()


_Column = tuple[str, int, Callable[[bytes], Any] | None]  # its name, its size if that is fixed, and its reader


def _decode(columns: list[_Column], lengths: struct.Struct, samples: list[bytes]) -> Decoded:
    records: list[Any] = []
    faults: dict[int, Fault] = {}
    for position, sample in enumerate(samples):
        record, fault = _record(columns, lengths, sample)
        records.append(record)
        if fault:
            faults[position] = fault
    return Decoded(records, faults)


def _record(columns: list[_Column], lengths: struct.Struct, sample: bytes) -> tuple[Any, Fault | None]:
    stated = iter(lengths.unpack_from(sample.ljust(lengths.size)))
    sizes = [size or next(stated) for _, size, _ in columns]
    if lengths.size + sum(sizes) != len(sample):
        return None, Fault("invalid_sample", "its columns do not fill the sample. Fetch or write the shard again.")
    record, start, repair = {}, lengths.size, None
    for (name, _, read), size in zip(columns, sizes, strict=True):
        if read is not None:
            try:
                value = read(sample[start : start + size])
            except (ValueError, LookupError, ArithmeticError) as error:
                message = f"column '{name}' cannot be decoded ({first_line(error)}). Fetch or write the shard again."
                return None, Fault("invalid_sample", message)
            if read is decode_json_value:
                value, fault = value
                if fault and fault.outcome == "bad":
                    return None, fault._replace(message=f"column '{name}': {fault.message}")
                repair = repair or fault
            record[name] = value
        start += size
    return record, repair


def unpack_by_name(content: Content, name: str, options: SourceOptions, need: Need) -> Content:
    """MDS offers two codecs that no first bytes give away."""
    if not name.endswith((".mds.br", ".mds.snappy")):
        return content
    file = Forward(content.blocks)
    pieces = _brotli(file, need) if name.endswith(".br") else _snappy(file, options)
    return Content(_reporting(pieces), content.total)


def _reporting(pieces: Iterator[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    try:
        yield from pieces
    except (pa.ArrowException, OSError) as error:
        raise damaged(f"it cannot be unpacked ({first_line(error)})") from None


def _brotli(file: Forward, need: Need) -> Iterator[bytes]:
    import pyarrow as pa

    with pa.CompressedInputStream(pa.PythonFile(file, "r"), "brotli") as stream:
        yield from iter(partial(stream.read, need.parcel_bytes), b"")


def _snappy(file: Forward, options: SourceOptions) -> Iterator[bytes]:
    """The shard is one block, which begins with its unpacked size and can only be unpacked whole."""
    import pyarrow as pa

    data = file.read(options.max_record_bytes + 1)
    length = _SNAPPY_LENGTH.match(data)
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(length[0] if length else b""))
    if max(size, len(data)) > options.max_record_bytes:
        raise UnreadableError(
            "a shard in Snappy is held whole, and this one is too large or damaged. "
            "Raise the source's max_record_bytes, or fetch it again."
        )
    yield pa.decompress(data, size, "snappy", asbytes=True)
