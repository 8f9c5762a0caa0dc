"""Walks a tar archive from its start. `tarfile` alone would take a damaged header for the end."""

import io
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamdata.sources.formats.base import PARCEL_BYTES, UnreadableError, too_large
from streamdata.sources.formats.content import Forward
from streamdata.sources.formats.names import is_clutter
from streamdata.sources.options import SourceOptions

HEADER_BYTES = tarfile.BLOCKSIZE
_END = bytes(HEADER_BYTES)


class TarMember(NamedTuple):
    name: str
    start: int
    size: int
    blocks: Iterator[bytes]  # to be read before the next member is asked for, or not at all

    @property
    def key(self) -> str:
        """The name without its extensions, which the members of a WebDataset record share."""
        return self.name.removesuffix(f".{posixpath.basename(self.name).partition('.')[2]}")


class _Tape(Forward):
    """What `tarfile` needs of a file. It keeps the last read, as `tarfile` does not say why it stopped."""

    def __init__(self, blocks: Iterator[bytes], options: SourceOptions) -> None:
        super().__init__(blocks)
        self._options, self.last = options, b""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > max(HEADER_BYTES, self._options.max_record_bytes):
            raise too_large(self._options, None)
        self.last = super().read(size)
        return self.last

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self.tell() < offset and super().read(min(offset - self.tell(), 1 << 20)):
            pass
        return self.tell()

    def blocks_of(self, name: str, size: int, block_bytes: int) -> Iterator[bytes]:
        for start in range(0, size, block_bytes):
            if len(block := super().read(wanted := min(block_bytes, size - start))) < wanted:
                raise _corrupt(f"member {name} stops before its end")
            yield block


def _corrupt(cause: object) -> UnreadableError:
    return UnreadableError(f"this tar archive is corrupt or truncated ({cause}). Fetch it again.")


def tar_members(
    blocks: Iterator[bytes], options: SourceOptions, block_bytes: int = PARCEL_BYTES
) -> Iterator[TarMember]:
    """The files, without the clutter."""
    tape = _Tape(blocks, options)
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
                yield TarMember(name, info.offset, info.size, tape.blocks_of(name, info.size, block_bytes))
            if tape.last != _END:
                raise tarfile.ReadError(f"no header and no end mark at byte {archive.offset}")
        except tarfile.TarError as error:
            raise _corrupt(error) from None
        tape.skip_zeros()
