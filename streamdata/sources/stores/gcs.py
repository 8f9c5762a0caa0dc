"""Google Cloud Storage, through gcsfs. A read asks for the generation of the file that was listed."""

import inspect
from collections.abc import Iterator
from typing import Any

import aiohttp

from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import Entry, shared_client
from streamdata.sources.stores.generic import FsspecStore
from streamdata.sources.stores.retry import DeniedError, LapsedError, MissingError, replaced
from streamdata.support.errors import StorageError

_ACCESS_REMEDY = "Check the Google credentials and their roles; for a public bucket set storage_options: {token: anon}."


class GcsStore(FsspecStore):
    def __init__(self, options: SourceOptions, url: str) -> None:
        super().__init__(options, url)
        self._filesystem = shared_client(self._connect, options, ("GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_"))

    def _settings(self) -> dict[str, Any]:
        silence = aiohttp.ClientTimeout(sock_connect=self.options.timeout, sock_read=self.options.timeout)
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}  # or old credentials and listings return
        return {"requests_timeout": silence, **self.options.storage_options, **uncached}

    def _failure(self, error: Exception, place: str) -> Exception:
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):
            return DeniedError(f"{place}: access denied (HTTP 403). {_ACCESS_REMEDY}")
        if getattr(error, "code", None) == 401 or "refreshing credentials" in str(error):
            return LapsedError(f"{place}: access denied, as credentials are missing or expired. {_ACCESS_REMEDY}")
        if isinstance(error, ValueError) and "requester pays" in str(error):
            return DeniedError(f"{place}: its reader pays. Set storage_options: {{requester_pays: YOUR_PROJECT}}.")
        return super()._failure(error, place)

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        data = self._of_listed_generation(file, start, stop)
        if len(data) != stop - start:
            raise StorageError(
                f"{file.path}: the server did not send the range asked for. "
                "If the file has a Content-Encoding, remove that from its metadata."
            )
        yield data

    def _of_listed_generation(self, file: Entry, start: int, stop: int) -> bytes:
        generation = file.version.partition("generation=")[2]
        if not generation or "generation" not in inspect.signature(self._filesystem.get().url).parameters:
            return b"".join(super().fetch(file, start, stop))  # an older gcsfs would pass over it in silence
        try:
            return bytes(
                self._attempt(file.path, lambda gcs: gcs.cat_file(file.path, start, stop, generation=generation))
            )
        except MissingError:
            if self.stat(file.path) is None:
                raise
            raise replaced(file.path) from None
