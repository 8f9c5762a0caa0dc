"""One listed file, as the formats read it: by ranges, in blocks, or as a file object."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from streamdata.sources.formats.names import format_named
from streamdata.sources.read_ahead import SHORTEST_SPAN_BYTES, Span, announced
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import DeniedError, MissingError

LOCAL_BLOCK_BYTES = 1 << 19
REMOTE_BLOCK_BYTES = 1 << 20
LEAST_REQUEST_BYTES = 1 << 18  # however small the blocks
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
        by_footer = format_named(self.shown) in {"parquet", "arrow"}  # which says what parts are wanted
        span = announced(entry, 0, self.size) if store.remote and not by_footer else None
        self._start = b""
        self._start = self.read_from(span, 0, self.size if whole else HEAD_BYTES)
        self.head = self._start[:HEAD_BYTES]

    def beside(self, ending: str, other_ending: str) -> "OpenFile | None":
        """The file whose name has `other_ending` where this one's has `ending`, if there is one."""
        path = self._entry.path
        try:
            entry = self._store.stat(path.removesuffix(ending) + other_ending) if path.endswith(ending) else None
        except (MissingError, DeniedError):  # a bucket that may not be listed denies what it does not have
            return None
        return OpenFile(self._store, entry) if entry else None

    def read(self, start: int, stop: int) -> bytes:
        return self.read_from(announced(self._entry, start, min(stop, self.size)) if self.remote else None, start, stop)

    def read_from(self, span: Span | None, start: int, stop: int) -> bytes:
        stop, held = min(stop, self.size), len(self._start)
        if stop <= held:
            return self._start[start:stop]
        fetch = span.read if span else partial(self._store.read, self._entry)
        return self._start[start:] + fetch(max(start, held), stop)

    def span(self, start: int, stop: int) -> Span | None:
        """For reading these bytes in order, where that saves requests."""
        worth_it = self.remote and stop - start > SHORTEST_SPAN_BYTES
        return Span(self._store, self._entry, max(start, len(self._start)), stop) if worth_it else None

    def blocks(self, start: int, stop: int, shrink: int = 1) -> Iterator[bytes]:
        stop = min(stop, self.size)
        span = (announced(self._entry, start, stop) or self.span(start, stop)) if self.remote else None
        block_bytes = self.block_bytes // shrink
        for low, high in _even_parts(start, stop, max(block_bytes, LEAST_REQUEST_BYTES * self.remote)):
            data = self.read_from(span, low, high)
            blocks = [data[a:b] for a, b in _even_parts(0, len(data), block_bytes)][::-1]
            del data  # thousands of files may wait here, so each keeps only what is still to come
            while blocks:
                yield blocks.pop()


def _even_parts(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    count = max(1, round((stop - start) / size))
    return pairwise(start + (stop - start) * i // count for i in range(count + 1 if stop > start else 0))


class Seekable(io.RawIOBase):
    """A file object over an `OpenFile`.

    Reads within `start:stop` are served by a single request, which with `onward` may take in what follows.
    Each of `runs` is a stretch that will be read from its start to its end.
    """

    def __init__(
        self, file: OpenFile, start: int = 0, stop: int = 0, runs: Iterable[tuple[int, int]] = (), onward: bool = False
    ) -> None:
        self._file, self._position = file, 0
        read = file.read if onward else partial(file.read_from, None)
        self._held_from, self._held = start, read(start, stop) if stop > start else b""
        self._spans = [span for run in runs if (span := file.span(*run))]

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
            span = next((span for span in self._spans if span.start < stop <= span.stop), None)
            data = self._file.read_from(span, start, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
