"""Chooses a file's format. Its content decides; its name counts only where the content could be several things."""

import codecs
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from streamdata.sources.files import OpenFile, Seekable
from streamdata.sources.formats import tokens, zip_archive
from streamdata.sources.formats.base import DataFile, Need, Parcel, Reading, UnreadableError, filters_need_parquet
from streamdata.sources.formats.compression import compression_of, unpack, unpacks
from streamdata.sources.formats.content import Content, Forward, Opener
from streamdata.sources.formats.delimited import read_delimited
from streamdata.sources.formats.encodings import as_utf8, encoding_of, ends_lines_with_cr
from streamdata.sources.formats.json_stream import read_json
from streamdata.sources.formats.json_values import decode_json
from streamdata.sources.formats.lines import LineDecoder, LineRanges, read_lines
from streamdata.sources.formats.litdata import open_litdata
from streamdata.sources.formats.mds import is_mds, mds_layout, unpack_by_name
from streamdata.sources.formats.names import format_named
from streamdata.sources.formats.sample_tables import SampleTable, read_samples
from streamdata.sources.formats.tar_archive import holds_ordinary_files, member_and_place, read_tar
from streamdata.sources.formats.tar_members import tar_members
from streamdata.sources.formats.text import decode_text, read_text, read_xml
from streamdata.sources.formats.text_kinds import JSON_FORMATS, kind_of_text, other_reading
from streamdata.sources.formats.token_headers import has_header
from streamdata.sources.options import SourceOptions

_MOST_LAYERS = 3
_PARQUET = re.compile(rb"PAR1[\x00-\x1f]")
_ARROW = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
# A stream's schema follows a mark or, in old files, its own length. Polars writes neither before it.
_ARROW_BUT_NO_STREAM = re.compile(rb"ARROW1\0\0[\x01-\x1f]\0\0\0")
_JSON_IDS = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*(\{\s*"[ -~]+"\s*:|\[(\s*\d+\s*[,\]]){2})')
_REFUSED = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    b"\x04\x22\x4d\x18": "this is compressed with LZ4. Unpack it, or use gzip, zstd, bzip2 or xz.",
    b"7z\xbc\xaf\x27\x1c": "this is a 7z archive. Unpack it, or use ZIP.",
    b"Rar!\x1a\x07": "this is a RAR archive. Unpack it, or use ZIP.",
    b"\xd0\xcf\x11\xe0": "this is an office document. Save it as CSV (UTF-8), JSONL or plain text.",
    b"%PDF-": "this is a PDF. Extract its text first.",
    b"PK\x03\x04": "this is a ZIP archive inside another archive. Unpack the outer one.",
}

_ByFooter = Callable[[Opener, int, SourceOptions], DataFile]


def open_data_file(file: OpenFile, reading: Reading) -> DataFile:
    data_file = _choose(file, reading)
    data_file.signature = zlib.crc32(file.head, data_file.signature)
    return data_file


def _choose(file: OpenFile, reading: Reading) -> DataFile:
    options, head = reading.options, file.head
    if head.startswith(zip_archive.MAGIC):
        return zip_archive.ZipArchive(file, options, read_content)
    _refuse_known_strangers(head)
    if by_footer := _read_by_footer(head):
        return by_footer(partial(Seekable, file), file.size, options)
    if is_mds(head):
        return SampleTable(file, options, mds_layout(options))
    if _is_named_mds(file.shown, options):
        return _Whole(file, options)
    if chunk := open_litdata(file, options):
        return chunk
    if options.format == "tokens" and _is_token_shard(head, file.shown, options):
        return tokens.TokenShard(file, reading)
    binary = compression_of(head) or head.startswith(_ARROW) or _is_tar(head, options)
    if not (binary or options.reads_items or ends_lines_with_cr(head)) and encoding_of(head, options) == "utf-8":
        kind = kind_of_text(head, file.shown, options)
        if kind == "jsonl" or (kind == "text" and options.by_line):
            return LineRanges(file, options, _json_lines(file.shown, options) if kind == "jsonl" else decode_text)
    return _Whole(file, options)


def _is_token_shard(head: bytes, name: str, options: SourceOptions) -> bool:
    """Ids without a header can be any bytes, so they are what is left when the file is nothing else."""
    if has_header(head):
        return True
    if unpacks(head) or head.startswith(_ARROW) or _is_tar(head, options) or _JSON_IDS.match(head):
        return False
    return format_named(name) in {"tokens", None} or (
        options.dtype is not None and format_named(name) not in JSON_FORMATS
    )


def _is_named_mds(name: str, options: SourceOptions) -> bool:
    return options.format == "mds" or (options.format in {None, "tokens"} and format_named(name) == "mds")


def _is_tar(head: bytes, options: SourceOptions) -> bool:
    return head[257:265] in {b"ustar\x0000", b"ustar  \0"} or (options.format == "webdataset" and b"\0" in head)


class _Whole(DataFile):
    """A file that can only be read from its start."""

    may_be_parquet = True

    def __init__(self, file: OpenFile, options: SourceOptions) -> None:
        self._file, self._options, self.weights = file, options, [1]
        self._members: list[str] = []  # the first of a tar archive, as far as one had to be named

    def _content(self, need: Need) -> Content:
        content = Content(self._file.blocks(0, self._file.size, need.shrink), self._file.size)
        return _unpacked(content, self._file.shown, self._file.size, self._options, need)

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        content, shown, size, options = self._content(need), self._file.shown, self._file.size, self._options
        if _is_tar(content.head, options) and holds_ordinary_files(content, options):
            return read_tar(content, shown, size, options, need, read_content)
        return _read_unpacked(content, shown, options, need)

    def _member_at(self, place: int | None) -> tuple[str, int | None]:
        number, within = member_and_place(place or 0)
        if number > len(self._members):
            members = tar_members(self._content(Need()).blocks, self._options)
            found: list[str] = []
            with suppress(UnreadableError):  # twice as far as needed, so that naming each in turn stays cheap
                found.extend(member.name for member in islice(members, 2 * number - 1))
            self._members = found
        return self._members[number - 1] if number else "", within

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        member, within = self._member_at(place)
        return member, within and abs(within)

    def locate(self, unit: int, place: int | None) -> str:
        member, within = self._member_at(place)
        return ", ".join(filter(None, (member and f"member {member}", super().locate(unit, within))))


def read_content(
    content: Content, name: str, packed_bytes: int, options: SourceOptions, need: Need
) -> Iterator[Parcel]:
    return _read_unpacked(_unpacked(content, name, packed_bytes, options, need), name, options, need)


def _unpacked(content: Content, name: str, packed_bytes: int, options: SourceOptions, need: Need) -> Content:
    content = unpack_by_name(content, name, options, need)
    for _ in range(_MOST_LAYERS):
        if (codec := compression_of(content.head)) and not is_mds(content.head):
            content = unpack(content, codec, packed_bytes, options, need.parcel_bytes)
    if compression_of(content.head) and not is_mds(content.head):
        raise UnreadableError(f"it is compressed more than the limit of {_MOST_LAYERS} times over. Unpack it.")
    return content


def _read_unpacked(content: Content, name: str, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    _refuse_known_strangers(content.head)
    if by_footer := _read_by_footer(content.head):
        return _read_in_memory(by_footer, content, options, need)
    if options.filters:
        raise filters_need_parquet()
    if content.head.startswith(_ARROW):
        from streamdata.sources.formats.arrow import read_arrow

        return read_arrow(content, options, need)
    if _is_tar(content.head, options):
        if holds_ordinary_files(content, options):
            raise UnreadableError("this is a tar archive inside another archive. Unpack the outer one.")
        from streamdata.sources.formats.webdataset import read_webdataset

        return read_webdataset(content, options, need)
    if is_mds(content.head) or _is_named_mds(name, options):
        return read_samples(content, options, need, mds_layout(options))
    if options.format == "tokens" and _is_token_shard(content.head, name, options):
        raise UnreadableError("token shards are read by ranges, so they cannot be compressed or archived. Unpack it.")
    content = as_utf8(content, options)
    kind = kind_of_text(content.head, name, options)
    if kind == "jsonl":
        return read_lines(content, options, _json_lines(name, options))
    if kind == "json":
        return read_json(content, options, need, other_reading(name, options))
    if kind in {"csv", "tsv"}:
        return read_delimited(content, options, need, "," if kind == "csv" else "\t")
    return (read_xml if kind == "xml" else read_text)(content, options, need)


def _read_by_footer(head: bytes) -> _ByFooter | None:
    if _PARQUET.match(head):
        from streamdata.sources.formats.parquet import Parquet

        return Parquet
    if _ARROW_BUT_NO_STREAM.match(head):
        from streamdata.sources.formats.arrow import ArrowByFooter

        return ArrowByFooter
    return None


def _read_in_memory(by_footer: _ByFooter, content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    """Inside an archive nothing can be read by ranges."""
    data = Forward(content.blocks).read(options.max_record_bytes + 1)
    if len(data) > options.max_record_bytes:
        raise UnreadableError("this file is too large to be read compressed or inside an archive. Unpack it.")
    data_file = by_footer(lambda *_: io.BytesIO(data), len(data), options)
    if options.filters and not data_file.may_be_parquet:
        raise filters_need_parquet()
    before, rows, total, schema = 0, 0, sum(data_file.weights), data_file.schema(0)
    for unit, weight in enumerate(data_file.weights):
        if weight:
            for parcel in data_file.read(unit, need):
                places = -np.arange(rows + 1, (rows := rows + len(parcel.starts)) + 1)
                yield parcel._replace(starts=parcel.starts + before, total=total, places=places, schema=schema)
        before += weight


def _json_lines(name: str, options: SourceOptions) -> LineDecoder:
    return partial(decode_json, bare_values=options.takes_bare_values, other_reading=other_reading(name, options))


def _refuse_known_strangers(head: bytes) -> None:
    for magic, message in _REFUSED.items():
        if head.removeprefix(codecs.BOM_UTF8).startswith(magic):
            raise UnreadableError(message)
