"""`source(files, reader=)`: the user's function parses each file, which is fetched, retried and unpacked for it."""

import io
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from streamdata.sources.custom.snapshots import Snapshot
from streamdata.sources.custom.yielded import Memory, Placed, YieldedFile
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import PARCEL_BYTES, UnreadableError
from streamdata.sources.formats.compression import compression_of, unpack, unpacks
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import StorageError
from streamdata.support.user_code import name_of

_BUFFER_BYTES = 1 << 16
_MOST_HELD_BYTES = 4 << 20


class _Unpacked(io.RawIOBase):
    """A file's content. Each read is filled whole, so what has been taken never depends on the storage."""

    def __init__(self, file: OpenFile, options: SourceOptions) -> None:
        self.name, self._file, self._options = file.shown, file, options
        self._codec = compression_of(file.head) if unpacks(file.head) else None
        self.taken, self._position = 0, 0
        self.fault: Exception | None = None  # kept, as a parser may take any error for the file's end
        self._restart(0)

    def _restart(self, position: int) -> None:
        """A compressed file can only begin at its start."""
        self._offset = 0 if self._codec else position
        blocks, self.total = self._file.blocks(self._offset, self._file.size), self._file.size
        if self._codec:
            content = unpack(Content(blocks, self.total), self._codec, self.total, self._options, PARCEL_BYTES)
            blocks, self.total = content.blocks, content.total
        self._forward = Forward(blocks)

    def _go_to(self, position: int) -> int:
        """Gives where that ends, which is earlier if the file is shorter."""
        ahead = position - self._offset - self._forward.tell()
        if ahead < 0 or (ahead > self._file.block_bytes and not self._codec):
            self._restart(position)
        while (ahead := position - self._offset - self._forward.tell()) and self._forward.read(
            min(ahead, PARCEL_BYTES)
        ):
            pass
        return self._offset + self._forward.tell()

    def _keeping_faults(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (UnreadableError, StorageError) as fault:
            self.fault = fault
            raise

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._keeping_faults(partial(self._go_to, sys.maxsize)) if self._codec else self._file.size
        if (position := offset + self._position * (whence == io.SEEK_CUR)) < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._keeping_faults(partial(self._go_to, self._position))
        data = self._keeping_faults(partial(self._forward.read, len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        self.taken += len(data)
        return len(data)


class ReaderFile(YieldedFile):
    def __init__(self, file: OpenFile, options: SourceOptions, memory: Memory, *, tried_out: bool) -> None:
        super().__init__(file.shown, name_of(options.reader), memory)
        self._file, self._options, self.signature = file, options, zlib.crc32(file.head)
        if tried_out:
            self.try_out()

    def _placed(self) -> Generator[Placed, None, None]:
        """Records are spread over the bytes that were taken for them, which paces the file within a pass."""
        content, held = _Unpacked(self._file, self._options), list[Snapshot]()
        total, start, stop, held_bytes = content.total, 0, 0, 0

        def spread() -> Iterator[Placed]:
            size = max(1, (stop - start) // max(1, len(held)))
            return ((start + (stop - start) * i // len(held), size, total, taken) for i, taken in enumerate(held))

        assert self._options.reader is not None
        call = partial(self._options.reader, io.BufferedReader(content, _BUFFER_BYTES))
        try:
            with closing(self._snapshots(call)) as snapshots:
                for taken in snapshots:
                    if content.fault:
                        break
                    if content.taken > stop or held_bytes > _MOST_HELD_BYTES:
                        # A reader that loads the whole file has taken far more than these records stand for.
                        stop = stop if content.taken > stop else min(stop, start + held_bytes)
                        yield from spread()
                        held, start, stop, held_bytes = [], stop, content.taken, 0
                    held.append(taken)
                    held_bytes += taken.size
        except Exception:
            if not content.fault:
                yield from spread()
                raise
        if content.fault:
            raise content.fault
        yield from spread()
