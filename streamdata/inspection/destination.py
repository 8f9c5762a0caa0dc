"""Where an export goes. Files keep hidden names until the last is written, so a broken export never looks whole."""

import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from streamdata.runtime.run import Run
from streamdata.sources.listing import absolute
from streamdata.sources.stores.retry import redact
from streamdata.support.errors import ConfigError, StorageError, StreamDataError
from streamdata.support.whole_files import missing_folders, remove_if_empty, why_unwritable

_EXTENSIONS = {"jsonl": ".jsonl", "parquet": ".parquet", "tokens": ".npy"}
_INCOMPLETE, _SUCCESS = "_INCOMPLETE", "_SUCCESS"
_LEFT_BY_A_CRASH = re.compile(rf"\..*\.partial|{_INCOMPLETE}")
_OURS = re.compile(rf"part-\d+\.(jsonl|parquet|npy)|{_SUCCESS}|{_LEFT_BY_A_CRASH.pattern}")


class Destination:
    """A single file if its name has a format's extension, and otherwise a folder of shards."""

    def __init__(self, url: str, storage_options: dict[str, Any], *, overwrite: bool) -> None:
        self._url, self._overwrite = absolute(url).rstrip("/"), overwrite
        extension = posixpath.splitext(self._url)[1].lower()
        self._named = next((name for name, known in _EXTENSIONS.items() if known == extension), None)
        self.single_file = self._named is not None
        if extension in {".json", ".csv", ".txt", ".gz", ".zst", ".bin", ".arrow"}:
            raise ConfigError(f"export cannot write {extension}. Name a .jsonl, .parquet or .npy file, or a folder.")
        with self._reporting():
            self._fs, self._path = fsspec.core.url_to_fs(self._url, use_listings_cache=False, **storage_options)
        self._folder = posixpath.dirname(self._path) if self.single_file else self._path
        self.written: list[str] = []

    def choose_format(self, asked: str | None, usual: str) -> str:
        if asked and self._named and asked != self._named:
            raise ConfigError(f"export: --format {asked} does not fit the name {redact(self._url)}. Change one.")
        return asked or self._named or usual

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (StreamDataError, BrokenPipeError):
            raise
        except Exception as error:  # each file system has errors of its own
            raise StorageError(f"{redact(self._url)} cannot be written: {redact(why_unwritable(error))}") from None

    def _to_replace(self, run: Run) -> list[str]:
        if self._fs.isdir(self._path) if self.single_file else self._fs.isfile(self._path):
            found, wanted = ("folder", "file") if self.single_file else ("file", "folder")
            raise ConfigError(f"{redact(self._url)} is a {found}, and this export is a {wanted}. Choose another name.")
        if self.single_file:
            existing = [self._path] if self._fs.exists(self._path) else []
        else:
            existing = self._fs.ls(self._path, detail=False) if self._fs.exists(self._path) else []
        names = [posixpath.basename(path.rstrip("/")) for path in existing]
        ours = [path for path, name in zip(existing, names, strict=True) if self.single_file or _OURS.fullmatch(name)]
        catalogs = [source.location.catalog for source in run.program.sources] if ours else []
        inputs = {self._fs._strip_protocol(c.show(part)) for c in catalogs for part in range(len(c.sizes))}
        if inputs & set(ours):
            raise ConfigError(f"{redact(self._url)} holds files that this stream reads. Export to another place.")
        if not self._overwrite and any(not _LEFT_BY_A_CRASH.fullmatch(name) for name in names):
            raise ConfigError(f"{redact(self._url)} already exists. Choose another place, or pass --overwrite.")
        return ours

    @contextmanager
    def staging(self, run: Run, file_format: str) -> Iterator[Callable[[], BinaryIO]]:
        """Gives a function that opens the next file. All get their names when the block ends without an error."""
        staged: list[tuple[str, BinaryIO]] = []
        tag = uuid.uuid4().hex[:8]

        def new_file() -> BinaryIO:
            if staged and self.single_file:
                raise ConfigError("export: this is more than one token shard. Name a folder, or raise --shard-size.")
            path = f"{self._folder}/.{tag}-{len(staged)}.partial"
            staged.append((path, self._fs.open(path, "wb")))
            return staged[-1][1]

        with self._reporting():
            replaced, local = self._to_replace(run), "file" in self._fs.protocol
            created = missing_folders(Path(self._folder)) if local else []
            try:
                if local:
                    self._fs.makedirs(self._folder, exist_ok=True)
                yield new_file
                self._publish([path for path, _ in staged], replaced, _EXTENSIONS[file_format])
            except BaseException:
                for path, file in staged:
                    with suppress(Exception):  # on a full disk, closing fails too
                        file.close()
                    with suppress(Exception):
                        self._fs.rm_file(path)
                remove_if_empty(created)
                raise

    def _publish(self, staged: list[str], replaced: list[str], extension: str) -> None:
        if self.single_file:
            self._fs.mv(staged[0], self._path)
            self.written = [redact(self._url)]
            return
        marker = f"{self._folder}/{_INCOMPLETE}"
        self._fs.pipe_file(marker, b"")
        for path in replaced:
            if path != marker:
                self._fs.rm_file(path)
        for number, path in enumerate(staged):
            name = f"part-{number:05}{extension}"
            self._fs.mv(path, f"{self._folder}/{name}")
            self.written.append(f"{redact(self._url)}/{name}")
        self._fs.pipe_file(f"{self._folder}/{_SUCCESS}", b"")
        self._fs.rm_file(marker)
