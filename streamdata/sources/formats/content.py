"""A file's bytes from start to end, unpacked and turned into UTF-8 with plain line ends."""

import bz2
import codecs
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from streamdata.sources.files import HEAD_BYTES
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.options import SourceOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 1 << 18
_ALWAYS_ALLOWED_BYTES = 256 << 20
_MOST_HELD_BYTES = 32 << 20
_CORRUPT = (zlib.error, OSError, lzma.LZMAError, zstd.ZstdError)


class Content:
    """Blocks of bytes with their first few at hand, and their total size: exact, or estimated from a prefix."""

    def __init__(self, blocks: Iterable[bytes], total: int) -> None:
        rest = iter(blocks)
        first = _take(rest, HEAD_BYTES)
        self.head = first[:HEAD_BYTES]
        self.blocks: Iterator[bytes] = chain(releasing([first]) if first else [], rest)
        self.total = max(1, total if len(first) >= HEAD_BYTES else len(first))


def _take(blocks: Iterator[bytes], size: int) -> bytes:
    taken: list[bytes] = []
    while size > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        size -= len(block)
    return b"".join(taken)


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


def decompress(blocks: Iterable[bytes], codec: str) -> Iterator[bytes]:
    """Every joined stream in turn. Unlike the standard library's file classes, it refuses a damaged later one."""
    decoder = None
    for block in blocks:
        data = block
        while data or (decoder is not None and not decoder.needs_input):
            if decoder is None and codec in _MAGIC and not (data := data.lstrip(b"\0")):
                break  # padding between streams
            decoder = decoder or DECOMPRESSORS[codec]()
            try:
                piece = decoder.decompress(data, _PIECE_BYTES)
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
        DECOMPRESSORS[codec]().decompress(head, _PIECE_BYTES)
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


def _refuse_early(prefix: bytes, codec: str, total: int, packed_bytes: int, options: SourceOptions) -> None:
    """Scales up what a prefix unpacks to: parsing all the way to the limit could take minutes."""
    unpacked = 0
    for piece in _until_fault(decompress([prefix], codec)):
        unpacked += len(piece)
        check_expansion(unpacked * max(total, len(prefix)) // len(prefix), packed_bytes, options)


def _until_fault(pieces: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(UnreadableError):  # a prefix is truncated by its nature
        yield from pieces


def unpack(content: Content, codec: str, packed_bytes: int, options: SourceOptions) -> Content:
    """The total is scaled up from what a fixed prefix unpacks to, rounded so that no library's habits show in it."""
    prefix_bytes = 2 << 20 if codec == "bzip2" else 1 << 18  # bzip2 gives nothing until a whole block is in
    first = _take(content.blocks, prefix_bytes + 1)
    prefix_done = False

    def packed() -> Iterator[bytes]:
        nonlocal prefix_done
        yield first[:prefix_bytes]
        prefix_done = len(first) > prefix_bytes
        yield first[prefix_bytes:]
        yield from content.blocks

    pieces, held, unpacked = decompress(packed(), codec), [], 0
    for piece in pieces:
        held.append(piece)
        if prefix_done or (unpacked := unpacked + len(piece)) >= _MOST_HELD_BYTES:
            break
    total = min(unpacked, _MOST_HELD_BYTES)
    if total == _MOST_HELD_BYTES:
        _refuse_early(first[:prefix_bytes], codec, content.total, packed_bytes, options)
    if len(first) > prefix_bytes:
        coarseness = max(0, total.bit_length() - 6)
        total = max(total >> coarseness << coarseness, prefix_bytes) * content.total // prefix_bytes
    return Content(_within_limit(chain(releasing(held), pieces), packed_bytes, options), total)


def releasing(held: list[bytes]) -> Iterator[bytes]:
    """Keeps no block that it has given."""
    while held:
        yield held.pop(0)


def encoding_of(head: bytes, options: SourceOptions) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if options.encoding:
        return options.encoding.removesuffix("-sig")
    unmarked = {
        "utf-32-le": rb"([\t-~]\0\0\0){2}",
        "utf-32-be": rb"(\0\0\0[\t-~]){2}",
        "utf-16-le": rb"([\t-~]\0){2}",
        "utf-16-be": rb"(\0[\t-~]){2}",
    }
    return next((name for name, start in unmarked.items() if re.match(start, head)), "utf-8")


def ends_lines_with_cr(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[: HEAD_BYTES - 1]


def as_utf8(content: Content, options: SourceOptions) -> Content:
    encoding = encoding_of(content.head, options)
    if encoding != "utf-8":
        sample = content.head.decode(encoding, errors="ignore").encode()
        content = Content(
            _transcode(content.blocks, encoding), content.total * len(sample) // len(content.head or b" ")
        )
    if ends_lines_with_cr(content.head):
        content = Content((block.replace(b"\r", b"\n") for block in content.blocks), content.total)
    return content


def _transcode(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in blocks:
            text = decoder.decode(block)
            line += text.count("\n")
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, errors="ignore").count("\n")
        raise UnreadableError(
            f"this is not valid {encoding}. Set the source's encoding to the real one.", line
        ) from None
    except UnicodeError as error:
        raise UnreadableError(f"this is not valid {encoding} ({error}). Set the source's encoding.") from None


class Forward(io.RawIOBase):
    """Blocks as a file object that can only be read onwards."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._position = blocks, io.BytesIO(), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def at_end(self) -> bool:
        if self._block.read(1):
            self._block.seek(-1, io.SEEK_CUR)
            return False
        self._block = io.BytesIO(following := _take(self._blocks, 1))
        return not following

    def skip_zeros(self) -> None:
        while not self.at_end():
            rest = self._block.read()
            self._block = io.BytesIO(filled := rest.lstrip(b"\0"))
            self._position += len(rest) - len(filled)
            if filled:
                return

    def read(self, size: int | None = -1) -> bytes:
        parts, left = [], sys.maxsize if size is None or size < 0 else size
        while left and not self.at_end():
            parts.append(self._block.read(left))
            left -= len(parts[-1])
            self._position += len(parts[-1])
        return b"".join(parts)
