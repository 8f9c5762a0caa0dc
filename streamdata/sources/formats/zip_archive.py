"""ZIP archives, read in place. A unit is a member."""

import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from streamdata.sources.files import OpenFile, Seekable
from streamdata.sources.formats.base import DataFile, Need, Parcel, UnreadableError
from streamdata.sources.formats.compression import check_expansion, decompress
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.formats.members import FormatCheck, ReadContent, matching, no_member_matches
from streamdata.sources.formats.names import format_named, is_clutter, mixed_formats
from streamdata.sources.formats.sidecars import sidecars_among
from streamdata.sources.options import SourceOptions
from streamdata.support.log import warn

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_CODECS = {0: None, 8: "deflate", 12: "bzip2", 14: "lzma", 93: "zstd", 95: "xz"}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEADER_ALLOWANCE = 1024
_ENCRYPTED, _LZMA_END_MARK, _UTF8_NAME = 0x1, 0x2, 0x800

_Member = tuple[str, zipfile.ZipInfo]


class ZipArchive(DataFile):
    may_be_parquet = True

    def __init__(self, file: OpenFile, options: SourceOptions, read_content: ReadContent) -> None:
        self._file, self._options, self._read_content = file, options, read_content
        try:
            with zipfile.ZipFile(Seekable(file, max(0, file.size - (1 << 16)), file.size)) as archive:
                listed = archive.infolist()
        except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError) as error:
            raise UnreadableError(f"this ZIP archive is corrupt or truncated ({error}). Fetch it again.") from None
        if listed and min(info.header_offset for info in listed) > 0:
            raise UnreadableError("this is several ZIP archives joined end to end. Give them as separate files.")
        members = sorted(((_name_of(info), info) for info in listed), key=lambda member: member[0])
        files = [m for m in members if not m[0].endswith("/") and not is_clutter(m[0])]
        sidecars = sidecars_among((name for name, _ in files), options)
        self._members = self._choose([m for m in files if m[0] not in sidecars])
        self.weights = [info.file_size for _, info in self._members]
        check_expansion(sum(self.weights), file.size, options)  # no member gets past the size that it declares

    def _choose(self, members: list[_Member]) -> list[_Member]:
        names = [name for name, _ in members]
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UnreadableError("this is an office document. Save it as CSV (UTF-8), JSONL or plain text.")
        pattern = self._options.members
        chosen = set() if pattern is None else matching(names, pattern)
        if pattern is None or (pattern.startswith("!") and not chosen):
            unwanted = matching(names, pattern[1:]) if pattern else set()
            wanted = [name for name in names if name not in unwanted]
            chosen = set(filter(format_named, wanted)) or set(wanted)
            formats = FormatCheck()
            for name in wanted if pattern is None else ():
                formats.add(name)
            if others := [name for name in wanted if name not in chosen]:
                warn(f"{self._file.shown}: passing over {len(others)} member(s) not named as data, as {others[0]}.")
            if mixed := mixed_formats(wanted):
                warn(f"{self._file.shown}: {mixed} To choose among them, set the source's members.")
        if not chosen:
            raise no_member_matches(names)
        return [member for member in members if member[0] in chosen]

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        name, info = self._members[unit]
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _CODECS:
            cause = "encrypted" if info.flag_bits & _ENCRYPTED else f"packed by method {info.compress_type}"
            raise UnreadableError(f"this member is {cause}. Unpack the archive, or pack it again with plain deflate.")
        codec, packed = _CODECS[info.compress_type], self._packed(info, need.shrink)
        content = Content(
            _verified(decompress(packed, codec, need.parcel_bytes) if codec else packed, info), info.file_size
        )
        return self._read_content(content, name, info.compress_size, self._options, need)

    def _packed(self, info: zipfile.ZipInfo, shrink: int) -> Iterator[bytes]:
        # One request for header and data, unless the header proves longer than allowed for.
        guess = info.header_offset + _HEADER_ALLOWANCE + info.compress_size
        rest = (block for _ in range(1) for block in self._file.blocks(guess, guess + (1 << 17)))
        file = Forward(chain(self._file.blocks(info.header_offset, guess, shrink), rest))
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
        if magic != MAGIC[0]:
            raise UnreadableError("the ZIP archive is corrupt here. Fetch it again.")
        file.read(name_bytes + extra_bytes)
        size = info.compress_size
        if _CODECS[info.compress_type] == "lzma":  # turn ZIP's nine-byte header into that of an .lzma file
            unpacked = -1 if info.flag_bits & _LZMA_END_MARK else info.file_size
            yield file.read(9)[4:] + unpacked.to_bytes(8, "little", signed=True)
            size -= 9
        for start in range(0, size, step := max(1, self._file.block_bytes // shrink)):
            yield file.read(min(step, size - start))

    def member_and_line(self, unit: int, place: int) -> tuple[str, int | None]:
        return self._members[unit][0], abs(place)

    def locate(self, unit: int, place: int | None) -> str:
        return ", ".join(filter(None, (f"member {self._members[unit][0]}", super().locate(unit, place))))


def _verified(blocks: Iterator[bytes], info: zipfile.ZipInfo) -> Iterator[bytes]:
    checksum = size = 0
    for block in blocks:
        checksum, size = zlib.crc32(block, checksum), size + len(block)
        if size > info.file_size or (size == info.file_size and checksum != info.CRC):
            break
        yield block
    if (checksum, size) != (info.CRC, info.file_size):
        raise UnreadableError("this member is corrupt: it fails its checksum. Fetch the archive again.")


def _name_of(info: zipfile.ZipInfo) -> str:
    """Without the UTF-8 flag the bytes are in the writer's code page, which zipfile takes for CP437."""
    name = info.orig_filename
    if not info.flag_bits & _UTF8_NAME:
        for encoding in ("cp949", "utf-8"):
            with suppress(UnicodeError):
                name = info.orig_filename.encode("cp437").decode(encoding)
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")
