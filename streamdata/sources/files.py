"""One listed file, as the formats read it: by ranges, in blocks, or as a file object."""

import io
from collections.abc import Iterator
from typing import Any

from streamdata.core.background import flat_ahead
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import DeniedError

LOCAL_BLOCK_BYTES = 1 << 18
REMOTE_BLOCK_BYTES = 1 << 20
HEAD_BYTES = 1 << 14
SMALL_FILE_BYTES = 1 << 17  # fetched with its head, in one request


class OpenFile:
    """Holds the file's first bytes and nothing else, so it may be shared by threads and never needs closing."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self.size = entry.size
        self.shown = store.show(entry.path)
        self.remote = store.remote
        self.block_bytes = REMOTE_BLOCK_BYTES if store.remote else LOCAL_BLOCK_BYTES
        whole = store.remote and self.size <= SMALL_FILE_BYTES
        self._start = store.read(entry, 0, self.size if whole else HEAD_BYTES)
        self.head = self._start[:HEAD_BYTES]

    def beside(self, ending: str, other_ending: str) -> "OpenFile | None":
        """The file whose name has `other_ending` where this one's has `ending`, if there is one."""
        path = self._entry.path
        try:
            entry = self._store.stat(path.removesuffix(ending) + other_ending) if path.endswith(ending) else None
        except DeniedError:  # how a bucket that may not be listed says that there is no such file
            return None
        return OpenFile(self._store, entry) if entry else None

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if stop <= len(self._start):
            return self._start[start:stop]
        if start < len(self._start):
            return self._start[start:] + self._store.read(self._entry, len(self._start), stop)
        return self._store.read(self._entry, start, stop)

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, self.size)
        count = max(1, round((stop - start) / self.block_bytes))
        edges = [start + (stop - start) * i // count for i in range(count + 1)]

        def block(i: int) -> Iterator[bytes]:
            yield self.read(edges[i], edges[i + 1])

        return flat_ahead(block, range(count * (stop > start)), width=1 if self.remote and count > 1 else 0)


class Seekable(io.RawIOBase):
    """A file object over an `OpenFile`. Reads within `start:stop` are served by a single request."""

    def __init__(self, file: OpenFile, start: int = 0, stop: int = 0) -> None:
        self._file, self._position = file, 0
        self._held_from, self._held = start, file.read(start, stop) if stop > start else b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._file.size if size is None or size < 0 else min(self._file.size, start + size)
        if self._held_from <= start and stop <= self._held_from + len(self._held):
            data = self._held[start - self._held_from : stop - self._held_from]
        else:
            data = self._file.read(start, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
