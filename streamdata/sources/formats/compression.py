"""Unpacks compressed content, within limits, and estimates its size."""

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from streamdata.sources.formats.base import PARCEL_BYTES, UnreadableError
from streamdata.sources.formats.content import Content, releasing, take
from streamdata.sources.options import SourceOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


_ALWAYS_ALLOWED_BYTES = 256 << 20
_MOST_COUNTED_BYTES = 32 << 20
_CORRUPT = (zlib.error, OSError, lzma.LZMAError, zstd.ZstdError)


class Inflater:
    """zlib's decompressor with the interface that the others have."""

    def __init__(self, window_bits: int) -> None:
        self._zlib = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input, self.eof, self.unused_data = len(piece) < max_length, self._zlib.eof, self._zlib.unused_data
        return piece


DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: Inflater(31),
    "deflate": lambda: Inflater(-15),
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "lzma": lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE),
}
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}


def compression_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


def decompress(blocks: Iterable[bytes], codec: str, piece_bytes: int = PARCEL_BYTES) -> Iterator[bytes]:
    """Every joined stream in turn. Unlike the standard library's file classes, it refuses a damaged later one."""
    decoder = None
    for block in blocks:
        data = block
        while data or (decoder is not None and not decoder.needs_input):
            if decoder is None and codec in _MAGIC and not (data := data.lstrip(b"\0")):
                break  # padding between streams
            decoder = decoder or DECOMPRESSORS[codec]()
            try:
                piece = decoder.decompress(data, piece_bytes)
            except _CORRUPT as error:
                raise UnreadableError(f"the {codec} data is corrupt ({error}). Fetch the file again.") from None
            data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
            if piece:
                yield piece
    if decoder is not None:
        raise UnreadableError(f"the {codec} data is truncated: it stops before its end. Fetch the file again.")


def unpacks(head: bytes) -> bool:
    """Whether these first bytes are compressed data, and do not just begin like it."""
    if (codec := compression_of(head)) is None:
        return False
    try:
        DECOMPRESSORS[codec]().decompress(head, PARCEL_BYTES)
    except _CORRUPT:
        return False
    return True


def check_expansion(unpacked_bytes: int, packed_bytes: int, options: SourceOptions) -> None:
    if unpacked_bytes > max(_ALWAYS_ALLOWED_BYTES, packed_bytes * options.max_expansion):
        raise UnreadableError(
            f"it unpacks to more than the limit of {options.max_expansion} times its size. "
            "If that is right, raise the source's max_expansion."
        )


def _within_limit(pieces: Iterable[bytes], packed_bytes: int, options: SourceOptions) -> Iterator[bytes]:
    unpacked = 0
    for piece in pieces:
        check_expansion(unpacked := unpacked + len(piece), packed_bytes, options)
        yield piece


def _estimate(
    first: bytes, prefix_bytes: int, codec: str, total: int, packed_bytes: int, options: SourceOptions
) -> int:
    """Scaled up from what a fixed prefix unpacks to, and rounded so that no library's habits show in it."""
    prefix, unpacked = first[:prefix_bytes], 0
    for piece in _until_fault(decompress([prefix], codec)):
        if (unpacked := unpacked + len(piece)) >= _MOST_COUNTED_BYTES:
            # Parsing all the way to the limit could take minutes.
            check_expansion(unpacked * max(total, len(prefix)) // len(prefix), packed_bytes, options)
    unpacked = min(unpacked, _MOST_COUNTED_BYTES)
    if len(first) <= prefix_bytes:
        return unpacked
    coarseness = max(0, unpacked.bit_length() - 6)
    return max(unpacked >> coarseness << coarseness, prefix_bytes) * total // prefix_bytes


def _until_fault(pieces: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(UnreadableError):  # a prefix is truncated by its nature
        yield from pieces


def unpack(content: Content, codec: str, packed_bytes: int, options: SourceOptions, piece_bytes: int) -> Content:
    prefix_bytes = 2 << 20 if codec == "bzip2" else 1 << 18  # bzip2 gives nothing until a whole block is in
    first = take(content.blocks, prefix_bytes + 1)
    total = _estimate(first, prefix_bytes, codec, content.total, packed_bytes, options)
    held = [first[start : start + piece_bytes] for start in range(0, len(first), piece_bytes)]
    pieces = decompress(chain(releasing(held), content.blocks), codec, piece_bytes)
    return Content(_within_limit(pieces, packed_bytes, options), total)
