"""What every store offers: listing, and ranged reads that carry on from the byte where they broke."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import xxhash

from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.retry import Backoff, LapsedError, TransientError
from streamdata.support.processes import PerProcess
from streamdata.support.redaction import redact

MAX_REQUESTS = 48  # at once, in each process
VERSION_MARK = "?versionId="  # after the key in an S3 address
_SMALLEST_REQUEST = 1 << 12


class Entry(NamedTuple):
    path: str
    size: int
    version: str = ""  # changes when the file is replaced


_requests = PerProcess(lambda: threading.Semaphore(MAX_REQUESTS))
_clients: weakref.WeakValueDictionary[str, PerProcess[Any]] = weakref.WeakValueDictionary()


def digest(*parts: object) -> str:
    return xxhash.xxh128_hexdigest(ascii(parts).encode())


def shared_client(connect: Callable[[], Any], options: SourceOptions, prefixes: tuple[str, ...]) -> PerProcess[Any]:
    """One client, and so one pool of connections, for all sources with the same settings and environment."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = digest(prefixes, environment, options.storage_options, options.timeout)
    return _clients.setdefault(key, PerProcess(connect))


class Store(ABC):
    remote = True

    def __init__(self, options: SourceOptions) -> None:
        self.options = options

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """The file at exactly this path, if there is one."""

    @abstractmethod
    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        """At least the files whose path starts with `prefix` and that lie at most `depth` levels below its folder."""

    @abstractmethod
    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        """One attempt at these bytes. It may end early, or raise `TransientError`."""

    def show(self, path: str) -> str:
        return redact(path)

    def name(self, path: str) -> str:
        """The path with its file names as a mirror on disk would spell them."""
        return self.show(path)

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        parts: list[bytes] = []
        position, stop = start, min(stop, file.size)
        backoff, request_bytes = Backoff(self.show(file.path), self.options.patience), stop - start
        while position < stop:
            before = position
            try:
                with _requests.get() if self.remote else nullcontext():
                    for part in self.fetch(file, position, min(stop, position + request_bytes)):
                        parts.append(part)
                        position += len(part)
                if position == before:
                    raise TransientError("the reply was empty")
                backoff.reset()
                request_bytes *= 2
            except LapsedError as lapse:
                backoff.wait(TransientError(str(lapse).removeprefix(f"{self.show(file.path)}: ").rstrip(".")))
            except TransientError as failure:
                if position > before:
                    backoff.reset()
                    continue
                backoff.wait(failure)
                if not failure.unreachable and not failure.answered:
                    # A link that keeps breaking early can take the first bytes with it; shorter replies get through.
                    request_bytes = max(_SMALLEST_REQUEST, request_bytes // 2)
        return b"".join(parts)
