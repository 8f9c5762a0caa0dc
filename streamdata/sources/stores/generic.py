"""Any other file system that fsspec knows."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import fsspec

from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import (
    DeniedError,
    LapsedError,
    MissingError,
    TransientError,
    replaced,
    retrying,
)
from streamdata.support.errors import ConfigError, first_line
from streamdata.support.processes import PerProcess, importing
from streamdata.support.redaction import MASK, secrets_in

T = TypeVar("T")

_VERSION_KEYS = ("generation", "etag", "ETag", "mtime", "updated", "last_modified", "created")


class FsspecStore(Store):
    def __init__(self, options: SourceOptions, url: str) -> None:
        super().__init__(options)
        self._url = url
        self._filesystem = PerProcess(self._connect)

    def _settings(self) -> dict[str, Any]:
        return self.options.storage_options

    def _connect(self) -> Any:
        try:
            with importing.get():
                fsspec.get_filesystem_class(self._url.partition("://")[0])
            return fsspec.core.url_to_fs(self._url, **self._settings())[0]
        except ImportError as error:
            raise ConfigError(f"{self.show(self._url)}: a package is missing. {first_line(error)}.") from None
        except (ValueError, TypeError, OSError) as error:
            cause = self._quote(error)
            raise ConfigError(f"{self.show(self._url)}: {cause}. Check the address and storage_options.") from None

    def _attempt(self, path: str, call: Callable[[Any], T]) -> T:
        filesystem = self._filesystem.get()
        try:
            return call(filesystem)
        except Exception as error:
            failure = self._failure(error, self.show(path))
            if isinstance(failure, LapsedError):  # the next attempt looks for credentials afresh
                self._filesystem.discard(filesystem)
            raise failure from None

    def _failure(self, error: Exception, place: str) -> Exception:
        if isinstance(error, FileNotFoundError):
            return MissingError(f"{place}: not found. The file is missing or was removed.")
        if isinstance(error, PermissionError):
            return DeniedError(f"{place}: access denied. Check the credentials in storage_options.")
        return TransientError(self._quote(error), unreachable=True)  # each backend has its own errors for a bad network

    def _quote(self, error: Exception) -> str:
        """A backend's message, which may repeat the options that it was given."""
        text = str(error)
        for secret in secrets_in(self.options.storage_options):
            text = text.replace(secret, MASK)
        return first_line(Exception(text or type(error).__name__))

    def _list(self, path: str, call: Callable[[Any], T]) -> T:
        return retrying(lambda: self._attempt(path, call), self.show(path), self.options)

    def stat(self, path: str) -> Entry | None:
        try:
            info = self._list(path, lambda filesystem: filesystem.info(path))
        except MissingError:
            return None
        return _entry(path, info) if info["type"] == "file" else None

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        folder = prefix.rpartition("/")[0] + "/"
        inner = self._filesystem.get()._strip_protocol(folder)
        found = self._list(folder, lambda filesystem: filesystem.find(folder, maxdepth=depth, detail=True))
        for path, info in found.items():
            yield _entry(folder + path.removeprefix(inner).lstrip("/"), info)

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        def read(filesystem: Any) -> tuple[bytes, Entry]:
            data = filesystem.cat_file(file.path, start=start, end=stop)
            filesystem.invalidate_cache()
            return data, _entry(file.path, filesystem.info(file.path))

        data, now = self._attempt(file.path, read)
        then, since = (dict(part.split("=", 1) for part in e.version.split("\n") if part) for e in (file, now))
        # A listing and a lookup may report different facts; only those in both can be compared.
        if now.size != file.size or any(since.get(key, value) != value for key, value in then.items()):
            raise replaced(self.show(file.path))
        yield data


def _entry(path: str, info: dict[str, Any]) -> Entry:
    facts = {key: getattr(info[key], "timestamp", lambda k=key: info[k])() for key in _VERSION_KEYS if key in info}
    if "generation" in facts:  # on Google's storage, all else also changes with a file's metadata
        facts = {"generation": facts["generation"]}
    return Entry(path, info["size"], "\n".join(f"{key}={value}" for key, value in facts.items()))
