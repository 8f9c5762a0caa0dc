"""Chooses a file's format. Its content decides; its name counts only where the content could be several things."""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial

from streamdata.sources.files import HEAD_BYTES, OpenFile
from streamdata.sources.formats import tokens, zip_archive
from streamdata.sources.formats.base import Batch, Layout, Reading, UnreadableError
from streamdata.sources.formats.content import (
    Content,
    as_utf8,
    compression_of,
    encoding_of,
    ends_lines_with_cr,
    unpack,
    within_limit,
)
from streamdata.sources.formats.delimited import read_delimited
from streamdata.sources.formats.json_stream import read_json
from streamdata.sources.formats.json_values import decode_json
from streamdata.sources.formats.lines import LineDecoder, LineRanges, read_lines
from streamdata.sources.formats.names import COMPRESSED, format_named
from streamdata.sources.formats.text import decode_text, read_text
from streamdata.sources.options import SourceOptions

_MOST_LAYERS = 3
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_ARROW = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_REFUSED = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    b"\x04\x22\x4d\x18": "this is compressed with LZ4. Unpack it, or use gzip, zstd, bzip2 or xz.",
    b"7z\xbc\xaf\x27\x1c": "this is a 7z archive. Unpack it, or use ZIP.",
    b"Rar!\x1a\x07": "this is a RAR archive. Unpack it, or use ZIP.",
    b"\xd0\xcf\x11\xe0": "this is an office document. Save it as CSV (UTF-8), JSONL or plain text.",
    b"%PDF-": "this is a PDF. Extract its text first.",
    b"PK\x03\x04": "this is a ZIP archive inside another archive. Unpack the outer one.",
}


def open_layout(file: OpenFile, reading: Reading) -> Layout:
    layout = _choose(file, reading)
    layout.signature = zlib.crc32(file.head)
    return layout


def _choose(file: OpenFile, reading: Reading) -> Layout:
    options, head, named = reading.options, file.head, format_named(file.shown)
    if head.startswith(zip_archive.MAGIC):
        return zip_archive.ZipArchive(file, options, read_content)
    _refuse_known_strangers(head)
    if _PARQUET.match(head):
        from streamdata.sources.formats.parquet import Parquet

        return Parquet.of(file, options)
    headerless = named in {"tokens", None} or (options.dtype and not COMPRESSED.search(file.shown))
    if options.format == "tokens" and (head.startswith(tokens.MAGIC) or headerless):
        if compression_of(head) and COMPRESSED.search(file.shown):
            raise UnreadableError("token shards are read by ranges, so they cannot be compressed. Unpack it.")
        return tokens.TokenShard(file, reading)
    builder = "webdataset" if head[257:262] == b"ustar" else options.format or named
    if builder == "webdataset" or (builder == "xml" and not head.lstrip().startswith((b"{", b"["))):
        from streamdata.sources.formats.through_datasets import ThroughDatasets

        return ThroughDatasets(file, builder)
    plain = not compression_of(head) and not head.startswith(_ARROW) and encoding_of(head, options) == "utf-8"
    if plain and not ends_lines_with_cr(head) and not options.reads_items:
        kind = _kind_of_text(head, file.shown, options)
        if kind == "jsonl" or (kind == "text" and options.sample_by == "line"):
            return LineRanges(file, options, _json_lines(options) if kind == "jsonl" else decode_text)
    return _Whole(file, options)


class _Whole(Layout):
    """A file that can only be read from its start."""

    def __init__(self, file: OpenFile, options: SourceOptions) -> None:
        self._file, self._options, self.weights = file, options, [1]

    def read(self, unit: int, columns: frozenset[str] | None) -> Iterator[Batch]:
        content = Content(self._file.blocks(0, self._file.size), self._file.size)
        return read_content(content, self._file.shown, self._options)


def read_content(content: Content, name: str, options: SourceOptions) -> Iterator[Batch]:
    packed_bytes = content.total
    for _ in range(_MOST_LAYERS):
        if codec := compression_of(content.head):
            content = unpack(content, codec)
            content.blocks = within_limit(content.blocks, packed_bytes, options)
    _refuse_known_strangers(content.head)
    if _PARQUET.match(content.head):
        from streamdata.sources.formats.parquet import read_packed_parquet

        return read_packed_parquet(content, options)
    if content.head.startswith(_ARROW):
        from streamdata.sources.formats.arrow import read_arrow

        return read_arrow(content, options)
    content = as_utf8(content, options)
    kind = _kind_of_text(content.head, name, options)
    if kind == "jsonl":
        return read_lines(content, options, _json_lines(options))
    if kind in {"csv", "tsv"}:
        return read_delimited(content, options, "," if kind == "csv" else "\t")
    return read_json(content, options) if kind == "json" else read_text(content, options)


def _json_lines(options: SourceOptions) -> LineDecoder:
    return partial(decode_json, bare_values=options.reads_items or options.format == "tokens")


def _refuse_known_strangers(head: bytes) -> None:
    for magic, message in _REFUSED.items():
        if head.removeprefix(codecs.BOM_UTF8).startswith(magic):
            raise UnreadableError(message)


def _kind_of_text(head: bytes, name: str, options: SourceOptions) -> str:
    if options.filters:
        raise UnreadableError("the source's filters work on Parquet, which this is not. Use the filter transform.")
    stated = None if options.format == "tokens" else options.format
    if stated in {"text", "csv", "tsv"}:
        return stated
    named = stated or format_named(name)
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    line, complete, _ = start.partition(b"\n")
    said_json = named in {"json", "jsonl"}
    if start.startswith(b"{"):
        if _is_json(line):
            # One document on one line is walked, not parsed whole.
            return "json" if options.records and named == "json" else "jsonl"
        if not complete and len(head) == HEAD_BYTES and (said_json or re.match(rb'\{\s*"', start)):
            return "json" if options.records and named != "jsonl" else "jsonl"
        if re.match(rb'\{\s*"[^\n]*"\s*:', start) or said_json:
            return "json" if named != "jsonl" or line.strip() == b"{" else "jsonl"
    if re.match(rb"\[\s*[-\d\]]", start) and (options.reads_items or options.format == "tokens"):
        return "jsonl" if named != "json" or _is_json(line) else "json"
    if re.match(rb'\[\s*\{\s*"', start) or (said_json and start.startswith(b"[") and not _json_follows(start)):
        return "json"
    if said_json or not start:
        return "jsonl"
    if head.startswith(tokens.MAGIC) or named == "tokens":
        raise UnreadableError("this looks like a token shard. Set the source's format to tokens.")
    if named in {"parquet", "arrow", "zip"} or (b"\0" in head and named not in {"text", "csv", "tsv"}):
        expected = f"is not {named} data, whatever its name says" if named else "is in no format that is known here"
        raise UnreadableError(f"it {expected}: it starts with {head[:24]!r}. Fetch it again, or set the format.")
    if re.match(rb"<!doctype html|<html", start, re.IGNORECASE) and not re.search(r"\.html?\b", name, re.IGNORECASE):
        raise UnreadableError("this is a web page. Use the link to the raw file, or set the format to text.")
    return named if named in {"csv", "tsv"} else "text"


def _json_follows(start: bytes) -> bool:
    """Whether a first line that opens with a bracket is just one bad record among lines of JSON."""
    first, _, rest = start.partition(b"\n")
    return _is_json(first) and rest.lstrip().startswith(b"{")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
