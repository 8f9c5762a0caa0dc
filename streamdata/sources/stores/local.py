"""Files on disk. No descriptor stays open between reads."""

import os
import stat
from collections.abc import Iterator

from streamdata.core.errors import StorageError
from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import DeniedError, MissingError, TransientError, replaced

BROKEN_LINK = -1  # in place of a size


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns))


def _denied(path: str) -> DeniedError:
    return DeniedError(f"{path}: access denied. Give this user permission to read it.")


class LocalStore(Store):
    remote = False

    def show(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except PermissionError:
            raise _denied(path) from None
        except OSError:
            return Entry(path, BROKEN_LINK) if os.path.islink(path) else None
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
        return _entry(path, status)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        yield from self._walk(os.path.dirname(prefix), prefix, depth, ())

    def _walk(self, folder: str, prefix: str, depth: int | None, above: tuple[str, ...]) -> Iterator[Entry]:
        real = os.path.realpath(folder)
        if real in above:
            return
        try:
            with os.scandir(folder) as listing:
                children = [child for child in listing if child.path.startswith(prefix)]
        except PermissionError:
            raise _denied(folder) from None
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            if child.is_file():
                yield _entry(child.path, child.stat())
            elif child.is_dir():
                if depth != 1:
                    yield from self._walk(child.path, prefix, depth and depth - 1, (*above, real))
            elif not os.path.exists(child.path):
                yield Entry(child.path, BROKEN_LINK)

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        try:
            with open(file.path, "rb", buffering=0) as opened:
                opened.seek(start)
                data = opened.read(stop - start)
                now = _entry(file.path, os.fstat(opened.fileno()))
        except FileNotFoundError:
            raise MissingError(f"{file.path}: the file was removed during the run. Put it back and resume.") from None
        except PermissionError:
            raise _denied(file.path) from None
        except OSError as error:  # network file systems fail and recover
            raise TransientError(str(error)) from None
        if now != file:
            raise replaced(file.path)
        yield data
