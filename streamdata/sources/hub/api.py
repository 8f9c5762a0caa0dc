"""Questions to the Hub about one repository or bucket.

The requests are our own, as those of `huggingface_hub` wait for ever on a listing that stalls.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

import requests
from huggingface_hub import constants, hf_hub_url, is_offline_mode
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streamdata.sources.hub.tree import FOLDER, Node, cached
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import digest
from streamdata.sources.stores.http import HttpStore, bad_header
from streamdata.sources.stores.retry import MissingError, retrying
from streamdata.support.errors import ConfigError, StorageError

T = TypeVar("T")

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|bucket)s/)?(?P<repo>[^/@]+/[^/@]+|[^/@]+)"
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


class HubApi(HttpStore):
    access_remedy = (
        "Check the name. For a private or gated data set, get access on its page, "
        "and run `hf auth login` or set HF_TOKEN."
    )

    def __init__(self, options: SourceOptions, location: HubPath, commit: str | None, answers: Answers) -> None:
        super().__init__(options)
        self.location, self._answers = location, answers
        self.endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        self.token = options.storage_options.get("token") if options.token is None else options.token
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]*", self.token):
            raise bad_header(location.root)
        if location.kind == "bucket" and (location.revision or options.revision):
            raise ConfigError(f"{location.root}: a bucket has no revisions. Remove the revision.")
        if location.revision and options.revision not in {None, location.revision}:
            raise ConfigError(f"{location.root}: revision is '{options.revision}' too. Give only one of them.")
        self._api = f"{self.endpoint}/api/{location.kind}s/{location.repo}"
        self._revision = commit or location.revision or options.revision or "main"
        self.commit = "" if location.kind == "bucket" else commit or answers.to((location.root,), self._head, str)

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
            hint = " A data set is written hf://datasets/ORG/NAME." * (self.location.kind == "model")
            return kind(f"{path}: not found (HTTP 404). {self.access_remedy}{hint}")
        return super().refusal(reply, path)

    def _ask(self, url: str, read: Callable[[requests.Response], T]) -> T:
        def attempt() -> T:
            with self.get(self.location.root, url, self._headers()) as reply:
                return read(reply)

        return retrying(attempt, self.location.root, self.options)

    def _head(self) -> str:
        url = f"{self._api}/revision/{quote(self._revision, safe='')}"
        return self._ask(url, requests.Response.json).get("sha") or self._revision

    def resolver(self, inside: str) -> str:
        """Where the Hub gives out a file, or a link to it."""
        where = self.location
        if where.kind == "bucket":
            return f"{self.endpoint}/buckets/{where.repo}/resolve/{quote(inside, safe='')}"
        return hf_hub_url(where.repo, inside, repo_type=where.kind, revision=self.commit, endpoint=self.endpoint)

    def small_file(self, inside: str) -> bytes | None:
        """None only where the Hub says that there is no such file."""

        def fetch() -> bytes | None:
            with suppress(_NoEntryError):
                return self._ask(self.resolver(inside), lambda reply: reply.content)
            return None

        return self._answers.to((self.resolver(inside),), fetch, bytes | None)

    def list_folder(self, folder: str, recursive: bool) -> list[Node]:
        def listed() -> list[Node]:
            if not re.fullmatch(r"[0-9a-f]{40}", self.commit):
                return list(self._pages(folder, recursive))
            repo, name = f"{self.location.kind}s/{self.location.repo}", digest(folder, recursive)
            return cached(repo, self.commit, name, lambda: list(self._pages(folder, recursive)))

        return self._answers.to((self._api, self.commit, folder, recursive), listed, list[Node])

    def _pages(self, folder: str, recursive: bool) -> Iterator[Node]:
        steps = [quote(step, safe="") for step in (self.commit, folder) if step]
        url = first = "/".join([self._api, "tree", *steps]) + f"?recursive={str(recursive).lower()}"
        while url:
            try:
                page, url = self._ask(url, lambda reply: (reply.json(), reply.links.get("next", {}).get("url", "")))
            except _NoEntryError:
                if url == first:
                    return
                raise
            for entry in page:
                version = "" if self.commit else entry.get("xetHash", "")  # only a bucket's files can change
                yield Node(entry["path"], entry["size"] if entry["type"] == "file" else FOLDER, version)
