"""A repository on the Hugging Face Hub, at one commit."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import requests
from huggingface_hub import constants, hf_hub_url, is_offline_mode
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streamdata.core.errors import ConfigError, StorageError
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry
from streamdata.sources.stores.http import HttpStore, bad_header, byte_range
from streamdata.sources.stores.retry import MissingError, TransientError, retrying

T = TypeVar("T")

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space)s/)?(?P<repo>[^/@]+/[^/@]+|[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<inside>.*))?"
)


class HubPath(NamedTuple):
    root: str  # the URL up to the repository and its revision
    kind: str
    repo: str
    revision: str | None
    inside: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        found = _URL.fullmatch(url)
        if found is None:
            raise ConfigError(f"{url} is not a Hub address. Write hf://datasets/ORG/NAME, or a pattern below it.")
        inside = found["inside"] or ""
        revision = found["revision"] and unquote(found["revision"])
        return cls(url.removesuffix(inside).rstrip("/"), found["kind"] or "model", found["repo"], revision, inside)


class _NoEntryError(MissingError):
    """The repository is there, and has nothing at this path."""


class HubStore(HttpStore):
    """Makes its own requests, as those of `huggingface_hub` wait for ever on a listing that stalls."""

    access_remedy = (
        "Check the name. For a private or gated data set, get access on its page, "
        "and run `hf auth login` or set HF_TOKEN."
    )

    def __init__(self, options: SourceOptions, location: HubPath, commit: str | None) -> None:
        super().__init__(options)
        self.location = location
        self.endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        self.token = options.storage_options.get("token") if options.token is None else options.token
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]*", self.token):
            raise bad_header(location.root)
        if location.revision and options.revision not in {None, location.revision}:
            raise ConfigError(f"{location.root}: revision is '{options.revision}' too. Give only one of them.")
        self._revision = commit or location.revision or options.revision or "main"
        self._listings: dict[tuple[str, bool], dict[str, Entry]] = {}
        self._redirects: dict[str, str] = {}
        self.commit: str = commit or self._head()

    def show(self, path: str) -> str:
        return path

    def name(self, path: str) -> str:
        return path

    def _headers(self) -> dict[str, str]:
        if is_offline_mode():
            cause = "the Hub is switched off by HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE"
            raise StorageError(f"{self.location.root}: {cause}. Unset both.")
        return build_hf_headers(token=self.token)

    def refusal(self, reply: requests.Response, path: str) -> Exception:
        code = reply.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            return MissingError(f"{path}: revision '{self._revision}' not found. Name a branch, tag or commit.")
        if reply.status_code == 404:  # also what a token without access is told
            kind = _NoEntryError if code == "EntryNotFound" else MissingError
            return kind(f"{path}: not found (HTTP 404). {self.access_remedy}")
        return super().refusal(reply, path)

    def _ask(self, url: str, read: Callable[[requests.Response], T]) -> T:
        def attempt() -> T:
            with self.get(self.location.root, url, self._headers()) as reply:
                return read(reply)

        return retrying(attempt, self.location.root, self.options)

    def _api(self, action: str, revision: str) -> str:
        return f"{self.endpoint}/api/{self.location.kind}s/{self.location.repo}/{action}/{quote(revision, safe='')}"

    def _resolver(self, inside: str) -> str:
        where = self.location
        return hf_hub_url(where.repo, inside, repo_type=where.kind, revision=self.commit, endpoint=self.endpoint)

    def _head(self) -> str:
        return self._ask(self._api("revision", self._revision), requests.Response.json).get("sha") or self._revision

    def small_file(self, inside: str) -> bytes | None:
        """None only where the Hub says that there is no such file."""
        with suppress(_NoEntryError):
            return self._ask(self._resolver(inside), lambda reply: reply.content)
        return None

    def _tree(self, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        url = f"{self._api('tree', self.commit)}/{quote(folder, safe='')}".rstrip("/") + f"?recursive={recursive}"
        with suppress(_NoEntryError):
            while url:
                page, url = self._ask(url, lambda reply: (reply.json(), reply.links.get("next", {}).get("url", "")))
                yield from page

    def _files(self, path: str, recursive: bool) -> dict[str, Entry]:
        """The files in the folder that holds `path`. A repository may have millions elsewhere."""
        where = self.location
        folder = posixpath.dirname(path.removeprefix(where.root).lstrip("/"))
        if (folder, recursive) not in self._listings:
            tree = self._tree(folder, recursive)
            found = [Entry(f"{where.root}/{f['path']}", f["size"]) for f in tree if f["type"] == "file"]
            self._listings[folder, recursive] = {entry.path: entry for entry in found}
        return self._listings[folder, recursive]

    def stat(self, path: str) -> Entry | None:
        return None if path.endswith("/") else self._files(path, recursive=False).get(path)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        return (entry for path, entry in self._files(prefix, recursive=depth != 1).items() if path.startswith(prefix))

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        # Going straight to where the Hub last pointed spares its rate limit. That link expires in time.
        if direct := self._redirects.get(file.path):
            try:
                with self.get(file.path, direct, byte_range(start, stop)) as reply:
                    yield from self.range_of(reply, file, start, stop)
                return
            except StorageError:  # raised before any byte
                self._redirects.pop(file.path, None)
            except TransientError as failure:
                if failure.unreachable:  # the Hub may know another host
                    self._redirects.pop(file.path, None)
                raise
        url = self._resolver(file.path.removeprefix(f"{self.location.root}/"))
        with self.get(file.path, url, self._headers() | byte_range(start, stop)) as reply:
            if reply.history and "authorization" not in reply.request.headers:
                if len(self._redirects) > 1000:
                    self._redirects.clear()
                self._redirects[file.path] = reply.url
            yield from self.range_of(reply, file, start, stop)
