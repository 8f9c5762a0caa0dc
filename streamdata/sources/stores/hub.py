"""A repository on the Hugging Face Hub, at one commit."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from streamdata.core.errors import ConfigError, StorageError, StreamDataError, first_line
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry
from streamdata.sources.stores.http import HttpStore
from streamdata.sources.stores.retry import DeniedError, MissingError, TransientError, failure_for, redact, retrying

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
            raise ConfigError(f"'{url}' is not a Hub address. Write hf://datasets/ORG/NAME, or a pattern below it.")
        inside = found["inside"] or ""
        revision = found["revision"] and unquote(found["revision"])
        return cls(url.removesuffix(inside).rstrip("/"), found["kind"] or "model", found["repo"], revision, inside)


class HubStore(HttpStore):
    access_remedy = "Check the name. For a private or gated data set run `hf auth login`, or set HF_TOKEN."

    def __init__(self, options: SourceOptions, location: HubPath, commit: str | None) -> None:
        super().__init__(options)
        self.location = location
        self.endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self._redirects: dict[str, str] = {}
        revision = location.revision or options.revision
        self.commit: str = commit or self.ask(
            lambda: (
                self._api()
                .repo_info(location.repo, repo_type=location.kind, revision=revision, timeout=options.timeout)
                .sha
                or ""
            )
        )

    def _api(self) -> HfApi:
        return HfApi(endpoint=self.endpoint, token=self.options.token)

    def ask(self, call: Callable[[], T]) -> T:
        """Make a call to the Hub's API, with retries."""

        def attempt() -> T:
            try:
                return call()
            except StreamDataError:
                raise
            except Exception as error:
                raise self._translate(error) from None

        return retrying(attempt, self.location.root, self.options.patience)

    def _translate(self, error: BaseException) -> Exception:
        place = self.location.root
        cause: BaseException | None = error
        while cause is not None:  # the libraries wrap one another's errors
            reply: Any = getattr(cause, "response", None)
            if isinstance(cause, OfflineModeIsEnabled):
                return StorageError(f"{place}: the Hub is switched off by HF_HUB_OFFLINE. Unset it.")
            status = getattr(reply, "status_code", 0)
            if status >= 400 and (cause is error or status >= 429):
                return failure_for(status, reply.headers, place, self.access_remedy)
            kinds = {kind.__name__ for kind in type(cause).__mro__}
            if kinds & {"TransportError", "ConnectionError", "TimeoutError", "JSONDecodeError"}:
                return TransientError(first_line(cause), unreachable=bool(kinds & {"ConnectError", "ConnectTimeout"}))
            cause = cause.__cause__ or cause.__context__
        return ConfigError(f"{place}: {redact(' '.join(str(error).split()))[:600]}")

    @cached_property
    def _files(self) -> dict[str, Entry]:
        where = self.location

        def list_all() -> list[Any]:
            return list(
                self._api().list_repo_tree(where.repo, repo_type=where.kind, revision=self.commit, recursive=True)
            )

        found = (Entry(f"{where.root}/{f.path}", f.size) for f in self.ask(list_all) if isinstance(f, RepoFile))
        return {entry.path: entry for entry in found}

    def stat(self, path: str) -> Entry | None:
        return self._files.get(path)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        return (entry for path, entry in self._files.items() if path.startswith(prefix))

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        # Going straight to where the Hub last pointed spares its rate limit. That link expires in time.
        if direct := self._redirects.get(file.path):
            try:
                with self.get(file.path, direct, start, stop, {}) as reply:
                    yield from self.range_of(reply, file, start, stop)
                return
            except (DeniedError, MissingError):
                self._redirects.pop(file.path, None)
        where = self.location
        inside = file.path.removeprefix(f"{where.root}/")
        url = hf_hub_url(where.repo, inside, repo_type=where.kind, revision=self.commit, endpoint=self.endpoint)
        with self.get(file.path, url, start, stop, build_hf_headers(token=self.options.token)) as reply:
            if reply.history and "authorization" not in reply.request.headers:
                if len(self._redirects) > 1000:
                    self._redirects.clear()
                self._redirects[file.path] = reply.url
            yield from self.range_of(reply, file, start, stop)
