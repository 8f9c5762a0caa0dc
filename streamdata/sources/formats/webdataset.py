"""WebDataset: a tar archive in which neighbouring members with one stem are a record.

`datasets` decodes the members. Its own walk of the archive is not used, as it takes a damaged header for the end and
forces every record into the keys of the first five.
"""

import io
import posixpath
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from datasets.packaged_modules.webdataset.webdataset import WebDataset

from streamdata.core.errors import first_line
from streamdata.sources.formats.base import (
    BARE_VALUE,
    Decoded,
    Fault,
    Found,
    Need,
    Parcel,
    UnreadableError,
    in_parcels,
    too_large,
)
from streamdata.sources.formats.compression import compression_of, decompress
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.formats.json_values import decode_json
from streamdata.sources.formats.names import COMPRESSED, is_clutter
from streamdata.sources.options import SourceOptions

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(_BLOCK)
_UNNAMED = Fault("invalid_member", "each member of a record needs an extension of its own. Rename it.")


class _Member(NamedTuple):
    key: str
    field: str
    data: bytes
    start: int


class _Tape(Forward):
    """What `tarfile` needs of a file. It keeps the last read, as `tarfile` does not say why it stopped."""

    def __init__(self, blocks: Iterator[bytes], options: SourceOptions) -> None:
        super().__init__(blocks)
        self._options, self.last = options, b""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > max(_BLOCK, self._options.max_record_bytes):
            raise too_large(self._options, None)
        self.last = super().read(size)
        return self.last

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self.tell() < offset and super().read(min(offset - self.tell(), 1 << 20)):
            pass
        return self.tell()


def read_webdataset(content: Content, options: SourceOptions, need: Need) -> Iterator[Parcel]:
    return in_parcels(_samples(content, options), content.total, partial(_decode, options), need)


def _samples(content: Content, options: SourceOptions) -> Iterator[Found]:
    members = _members(_Tape(content.blocks, options))
    for number, (_, group) in enumerate(groupby(members, key=lambda member: member.key), 1):
        sample, size = [], 0
        for member in group:
            sample.append(member)
            if (size := size + _BLOCK + len(member.data)) > options.max_record_bytes:
                raise too_large(options, -number)
        yield Found(sample[0].start, size, -number, sample)


def _members(tape: _Tape) -> Iterator[_Member]:
    while not tape.at_end():  # archives may be joined end to end
        try:
            archive: Any = tarfile.TarFile(fileobj=tape)
            while (info := archive.next()) is not None:
                archive.members.clear()  # or it would keep every header
                name = posixpath.normpath(info.name)
                if info.isdir() or is_clutter(name):
                    continue
                if not info.isfile() or info.issparse():
                    remedy = "Pack it with tar --dereference --hard-dereference, and without --sparse."
                    raise UnreadableError(f"member {name} is a link or a special file. {remedy}")
                if len(data := tape.read(info.size)) < info.size:
                    raise tarfile.ReadError(f"member {name} stops before its end")
                field = posixpath.basename(name).partition(".")[2]
                yield _Member(name.removesuffix(f".{field}"), field, data, info.offset)
            if tape.last != _END:
                raise tarfile.ReadError(f"no header and no end mark at byte {archive.offset}")
        except tarfile.TarError as error:
            raise UnreadableError(f"this tar archive is corrupt or truncated ({error}). Fetch it again.") from None
        tape.skip_zeros()


def _decode(options: SourceOptions, samples: list[list[_Member]]) -> Decoded:
    records: list[Any] = []
    faults: dict[int, Fault] = {}
    for position, sample in enumerate(samples):
        record: dict[str, Any] = {"__key__": sample[0].key}
        for member in sample:
            named = member.field and member.field not in record
            record[member.field], fault = _value(member, options) if named else (None, _UNNAMED)
            if fault and (position not in faults or fault.outcome == "bad"):
                name = f"{member.key}.{member.field}".rstrip(".")
                faults[position] = fault._replace(message=f"member {name}: {fault.message}")
        records.append(record)
    return Decoded(records, faults)


def _value(member: _Member, options: SourceOptions) -> tuple[Any, Fault | None]:
    data = member.data
    if COMPRESSED.search(f".{member.field}") and (codec := compression_of(data)):
        data = Forward(decompress([data], codec)).read(options.max_record_bytes + 1)
        if len(data) > options.max_record_bytes:
            raise too_large(options, None)
    extension = COMPRESSED.sub("", f".{member.field}").rpartition(".")[2].lower()
    if extension == "json":
        content, faults = decode_json([data], bare_values=True)
        if faults and faults[0].reason == "invalid_utf8":  # the source's encoding does not reach members
            return None, faults[0]._replace(message="it is not valid UTF-8. Save it as UTF-8.")
        value: Any = content[0]
        return value[BARE_VALUE] if value and list(value) == [BARE_VALUE] else value, faults.get(0)
    try:
        return WebDataset.DECODERS.get(extension, bytes)(data), None
    except Exception as error:  # each decoder is another library
        return None, Fault("invalid_member", f"it cannot be read as {extension} ({first_line(error)}). Mend it.")
