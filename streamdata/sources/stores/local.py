"""Files on disk. No descriptor stays open between reads."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import TypeVar

from streamdata.sources.stores.base import Entry, Store
from streamdata.sources.stores.retry import DeniedError, MissingError, TransientError, replaced, retrying
from streamdata.support.errors import StorageError

T = TypeVar("T")

BROKEN_LINK = -1  # in place of a size
_NOTHING_THERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns))


def _denied(path: str) -> DeniedError:
    return DeniedError(f"{path}: access denied. Give this user permission to read it.")


class LocalStore(Store):
    remote = False

    def show(self, path: str) -> str:
        return path

    def _look_up(self, call: Callable[[str], T], path: str) -> T | None:
        """None where the path leads to nothing."""

        def attempt() -> T | None:
            try:
                return call(path)
            except PermissionError:
                raise _denied(path) from None
            except OSError as error:
                if error.errno in _NOTHING_THERE:
                    return None
                raise TransientError(str(error), unreachable=True) from None

        return retrying(attempt, path, self.options)

    def stat(self, path: str) -> Entry | None:
        if (status := self._look_up(os.stat, path)) is None:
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
        for path in (os.path.join(folder, name) for name in self._look_up(os.listdir, folder) or ()):
            if not path.startswith(prefix):
                continue
            if (status := self._look_up(os.stat, path)) is None:
                yield Entry(path, BROKEN_LINK)
            elif stat.S_ISREG(status.st_mode):
                yield _entry(path, status)
            elif stat.S_ISDIR(status.st_mode) and depth != 1:
                yield from self._walk(path, prefix, depth and depth - 1, (*above, real))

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
