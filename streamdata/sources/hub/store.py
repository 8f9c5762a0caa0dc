"""The files of a repository on the Hugging Face Hub, at one commit, or of a bucket there."""

import posixpath
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import urljoin, urlsplit

import requests

from streamdata.sources.hub.api import HubApi, HubPath
from streamdata.sources.hub.tree import FOLDER, Node, Tree
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import Entry
from streamdata.sources.stores.http import byte_range
from streamdata.sources.stores.retry import LapsedError, TransientError, replaced
from streamdata.support.errors import StorageError
from streamdata.support.processes import PerProcess

_MOST_LINKS = 4096
_MOST_REDIRECTS = 5


@dataclass
class _Link:
    url: str = ""
    signed: bool = False  # by a host that must not see the token
    changing: threading.Lock = field(default_factory=threading.Lock)


class HubStore(HubApi):
    _let_in = False  # whether a file was ever given out

    def __init__(self, options: SourceOptions, location: HubPath, commit: str | None, answers: Answers) -> None:
        super().__init__(options, location, commit, answers)
        self._tree = Tree(self.list_folder)
        self._links: PerProcess[dict[str, _Link]] = PerProcess(dict)

    def show(self, path: str) -> str:
        return path

    def name(self, path: str) -> str:
        return path

    def refusal(self, reply: requests.Response, path: str) -> Exception:
        if reply.status_code == 401 and self._let_in:
            return LapsedError(f"{path}: access denied, as the token has expired or is gone. Run `hf auth login`.")
        return super().refusal(reply, path)

    def _inside(self, path: str) -> str:
        return path.removeprefix(self.location.root).lstrip("/")

    def _entry(self, node: Node) -> Entry:
        return Entry(f"{self.location.root}/{node.path}", node.size, node.version)

    def stat(self, path: str) -> Entry | None:
        inside = self._inside(path)
        node = self._tree.children(posixpath.dirname(inside)).get(inside) if posixpath.basename(inside) else None
        return node and self._entry(node)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        inside = self._inside(prefix)
        folder = posixpath.dirname(inside)
        nodes = self._tree.children(folder).values() if depth == 1 else self._tree.below(folder)
        return (self._entry(node) for node in nodes if node.size != FOLDER and node.path.startswith(inside))

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        """The Hub limits its requests, so it is asked once for a link, which then serves until it expires."""
        links = self._links.get()
        if len(links) > _MOST_LINKS:
            links.clear()
        link = links.setdefault(file.path, _Link())
        while True:
            with link.changing:
                if fresh := not link.url:
                    link.url, link.signed = self._resolve(file)
                url, headers = link.url, byte_range(start, stop) | ({} if link.signed else self._headers())
            try:
                with self.get(file.path, url, headers) as reply:
                    yield from self.range_of(reply, file._replace(version=""), start, stop)
                return
            except (StorageError, TransientError) as failure:
                refused = isinstance(failure, StorageError)  # and so before any byte
                with link.changing:
                    if link.url == url and (refused or getattr(failure, "unreachable", False)):
                        link.url = ""
                if fresh or not refused:
                    raise

    def _resolve(self, file: Entry) -> tuple[str, bool]:
        url = self.resolver(self._inside(file.path))
        for _ in range(_MOST_REDIRECTS):
            # With a range in this request, the link would serve that range alone.
            with self.get(file.path, url, self._headers(), follow=False) as reply:
                self._let_in = True
                if file.version and reply.headers.get("X-Xet-Hash", file.version) != file.version:
                    raise replaced(file.path)
                if not reply.is_redirect:
                    return url, False
                url = urljoin(url, reply.headers["Location"])
                if urlsplit(url)[:2] != urlsplit(self.endpoint)[:2]:
                    return url, True
        raise StorageError(f"{file.path}: the Hub redirects in a circle. Check HF_ENDPOINT.")
