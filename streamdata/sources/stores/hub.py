"""A repository on the Hugging Face Hub, at one commit."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled, RemoteEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streamdata.core.errors import ConfigError, StorageError, StreamDataError
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry
from streamdata.sources.stores.http import HttpStore, bad_header
from streamdata.sources.stores.hub_client import ACCESS_REMEDY, broken_link, patient_client
from streamdata.sources.stores.retry import MissingError, TransientError, failure_for, redact, retrying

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


class HubStore(HttpStore):
    access_remedy = ACCESS_REMEDY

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
        self.commit: str = commit or self.ask(self._head)

    def show(self, path: str) -> str:
        return path

    def name(self, path: str) -> str:
        return path

    def _api(self) -> HfApi:
        return HfApi(endpoint=self.endpoint, token=self.token)

    def _head(self) -> str:
        where = self.location
        return self._api().repo_info(where.repo, repo_type=where.kind, revision=self._revision).sha or self._revision

    def _is_ours(self, url: str) -> bool:
        # The next page of a renamed repository's tree is under its new name.
        return url.startswith(self.endpoint) and (f"/{self.location.repo}/" in url or "/tree/" in url)

    def ask(self, call: Callable[[], T]) -> T:
        """Make a call to the Hub's API, with retries."""

        def attempt() -> T:
            try:
                with patient_client(self._is_ours, self.location.root, self.options):
                    return call()
            except StreamDataError:
                raise
            except Exception as error:
                raise self._translate(error) from None

        return retrying(attempt, self.location.root, self.options)

    def _translate(self, error: BaseException) -> Exception:
        place = self.location.root
        cause: BaseException | None = error
        while cause is not None:  # the libraries wrap one another's errors
            if isinstance(cause, OfflineModeIsEnabled):
                return StorageError(f"{place}: the Hub is switched off by HF_HUB_OFFLINE. Unset it.")
            if isinstance(cause, RevisionNotFoundError):
                return MissingError(f"{place}: revision '{self._revision}' not found. Name a branch, tag or commit.")
            if failure := broken_link(cause):
                return failure
            cause = cause.__cause__ or cause.__context__
        reply: Any = getattr(error, "response", None)
        status = getattr(reply, "status_code", 0)
        if status == 404:  # also what a token without access is told
            return MissingError(f"{place}: not found (HTTP 404). {ACCESS_REMEDY}")
        if status >= 400:
            return failure_for(status, reply.headers, place, ACCESS_REMEDY)
        return ConfigError(f"{place}: {redact(' '.join(str(error).split()))[:600]}")

    def _files(self, path: str, recursive: bool) -> dict[str, Entry]:
        """The files in the folder that holds `path`. A repository may have millions elsewhere."""
        where = self.location
        folder = posixpath.dirname(path.removeprefix(where.root).lstrip("/"))

        def list_folder() -> dict[str, Entry]:
            tree = self._api().list_repo_tree(
                where.repo, folder or None, repo_type=where.kind, revision=self.commit, recursive=recursive
            )
            try:
                found = [Entry(f"{where.root}/{f.path}", f.size) for f in tree if isinstance(f, RepoFile)]
            except RemoteEntryNotFoundError:
                return {}
            return {entry.path: entry for entry in found}

        if (folder, recursive) not in self._listings:
            self._listings[folder, recursive] = self.ask(list_folder)
        return self._listings[folder, recursive]

    def stat(self, path: str) -> Entry | None:
        return None if path.endswith("/") else self._files(path, recursive=False).get(path)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        return (entry for path, entry in self._files(prefix, recursive=depth != 1).items() if path.startswith(prefix))

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        # Going straight to where the Hub last pointed spares its rate limit. That link expires in time.
        if direct := self._redirects.get(file.path):
            try:
                with self.get(file.path, direct, start, stop, {}) as reply:
                    yield from self.range_of(reply, file, start, stop)
                return
            except StorageError:  # raised before any byte
                self._redirects.pop(file.path, None)
            except TransientError as failure:
                if failure.unreachable:  # the Hub may know another host
                    self._redirects.pop(file.path, None)
                raise
        where = self.location
        inside = file.path.removeprefix(f"{where.root}/")
        url = hf_hub_url(where.repo, inside, repo_type=where.kind, revision=self.commit, endpoint=self.endpoint)
        with self.get(file.path, url, start, stop, build_hf_headers(token=self.token)) as reply:
            if reply.history and "authorization" not in reply.request.headers:
                if len(self._redirects) > 1000:
                    self._redirects.clear()
                self._redirects[file.path] = reply.url
            yield from self.range_of(reply, file, start, stop)
