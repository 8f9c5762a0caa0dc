"""Files behind HTTP, read by ranges."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import requests
import urllib3

from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import MAX_REQUESTS, Entry, Store
from streamdata.sources.stores.retry import TransientError, failure_for, replaced, retrying
from streamdata.support.errors import StorageError
from streamdata.support.processes import PerProcess

_LARGEST_WITHOUT_RANGES = 64 << 20  # each read of such a file starts at its first byte
_PIECE_BYTES = 1 << 20


def _pool() -> requests.adapters.HTTPAdapter:
    return requests.adapters.HTTPAdapter(pool_maxsize=MAX_REQUESTS)


_connections = PerProcess(_pool)  # of all sources, though each has its own cookies


def _session() -> requests.Session:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, _connections.get())
    return session


def _body(reply: requests.Response) -> Iterator[bytes]:
    while piece := reply.raw.read1(_PIECE_BYTES, decode_content=False):
        yield piece


def _served_range(reply: requests.Response) -> tuple[int, int | None]:
    """Where the body starts within the file, and the file's size if the reply tells."""
    if served := re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", reply.headers.get("Content-Range", "")):
        return int(served[1] or 0), int(served[2]) if served[2] != "*" else None
    length = reply.headers.get("Content-Length")
    return 0, int(length) if length else None


def _count(reply: requests.Response, counts: set[int]) -> int:
    """The size of a body that states none. One that just ends may have been cut, so two counts must agree."""
    size = 0
    for piece in _body(reply):
        if (size := size + len(piece)) > _LARGEST_WITHOUT_RANGES:
            return size
    if not reply.raw.chunked and (size not in counts or size < max(counts)):
        counts.add(size)
        raise TransientError("the server states no length, and the replies differ in size")
    return size


def _version(reply: requests.Response) -> str:
    return (reply.headers.get("ETag") or reply.headers.get("Last-Modified") or "").removeprefix("W/")


def byte_range(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def bad_header(place: str) -> StorageError:
    return StorageError(f"{place}: a header or token holds a line break or another odd character. Remove it.")


class HttpStore(Store):
    access_remedy = "Check the link, or send credentials with storage_options: {headers: {Authorization: ...}}."

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        self._session = PerProcess(_session)

    def name(self, path: str) -> str:
        return unquote(self.show(path))

    def stat(self, path: str) -> Entry | None:
        counts: set[int] = set()
        return retrying(lambda: self._measure(path, counts), self.show(path), self.options)

    def _measure(self, path: str, counts: set[int]) -> Entry:
        # Signed links refuse HEAD, so ask for one byte.
        with self.get(path, path, self._headers() | byte_range(0, 1)) as reply:
            size = 0 if reply.status_code == 416 else _served_range(reply)[1]
            if reply.headers.get("Content-Length") == "1":
                reply.raw.drain_conn()  # so that the connection is kept
            elif size is None and reply.status_code == 200:
                size = _count(reply, counts)
            if size is None or (reply.status_code == 200 and size > _LARGEST_WITHOUT_RANGES):
                raise StorageError(
                    f"{self.show(path)}: the server does not serve byte ranges of a known total, which a file over "
                    "64 MiB needs. Copy it to disk or to a bucket."
                )
            return Entry(path, size, _version(reply))

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        raise StorageError(f"{self.show(prefix)}: HTTP has no listings. Give a list of the files' URLs.")

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        with self.get(file.path, file.path, self._headers() | byte_range(start, stop)) as reply:
            yield from self.range_of(reply, file, start, stop)

    def _headers(self) -> dict[str, str]:
        return dict(self.options.storage_options.get("headers", {}))

    def refusal(self, reply: requests.Response, path: str) -> Exception:
        return failure_for(reply.status_code, reply.headers, self.show(path), self.access_remedy)

    @contextmanager
    def get(self, path: str, url: str, headers: dict[str, str], *, follow: bool = True) -> Iterator[requests.Response]:
        if any(re.search("[\r\n]", str(value)) for value in headers.values()):  # not every `requests` refuses it
            raise bad_header(self.show(path))
        try:
            session, timeout = self._session.get(), self.options.timeout
            with session.get(url, headers=headers, stream=True, timeout=timeout, allow_redirects=follow) as reply:
                empty = reply.status_code == 416 and headers.get("Range", "").startswith("bytes=0-")  # no first byte
                if not reply.ok and not empty:
                    raise self.refusal(reply, path)
                yield reply
        except (requests.exceptions.InvalidHeader, UnicodeError):  # these messages would quote the secret
            raise bad_header(self.show(path)) from None
        except (requests.exceptions.InvalidURL, requests.exceptions.InvalidSchema, requests.TooManyRedirects) as error:
            cause = "redirects in a circle" if isinstance(error, requests.TooManyRedirects) else "is not a valid URL"
            raise StorageError(f"{self.show(path)}: this {cause}. Check the link.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
            unreachable = bool(error.args) and isinstance(error.args[0], urllib3.exceptions.MaxRetryError)
            raise TransientError(str(error), unreachable=unreachable) from None

    def range_of(self, reply: requests.Response, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        position, size = _served_range(reply)
        if size not in {None, file.size} or (file.version and _version(reply) not in {"", file.version}):
            raise replaced(self.show(file.path))
        if position > start:
            raise TransientError("the reply starts at another byte")
        for piece in _body(reply):
            if wanted := piece[max(0, start - position) : max(0, stop - position)]:
                yield wanted
            position += len(piece)
            if position > stop:  # a reply of just the range is read to its end, which keeps the connection
                return
