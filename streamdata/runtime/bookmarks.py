"""What is known of each lane of a stream, kept in memory and in a folder: a file for each epoch and lane."""

import gzip
import zlib
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from streamdata.core.counts import FrozenCounts
from streamdata.core.lane import BadData
from streamdata.runtime.runner import LaneState
from streamdata.sources.listing import scheme_of
from streamdata.sources.stores.retry import redact
from streamdata.support.errors import ConfigError, StateError
from streamdata.support.log import Notices
from streamdata.support.whole_files import whole_file, why_unwritable

FORMAT_VERSION = 2
_MOST_PLACES, _LEAST_PLACES = 1000, 32  # in a lane
_MOST_PLACES_IN_ALL = 16_000
_MOST_BYTES = 4 << 20  # of a lane's places, unpacked


class _Version(msgspec.Struct):
    format_version: int


class Notes(_Version):
    """Of one lane in one epoch."""

    stream: str
    epoch: int
    lane: int
    places: dict[int, msgspec.Raw] = {}
    reached: LaneState | None = None  # by a rehearsal, which has seen every row before it
    ended: bool = False
    counts: FrozenCounts = ()  # of what that rehearsal read
    faults: list[BadData] = []
    next_epoch: LaneState | None = None  # where that begins, if it goes on from the end of this one

    @property
    def rows(self) -> int:
        return self.reached.row if self.reached else 0

    def before(self, row: int) -> LaneState | None:
        """The last place at or before this row."""
        rows = sorted(self.places)
        passed = bisect_right(rows, row)
        return msgspec.msgpack.decode(self.places[rows[passed - 1]], type=LaneState) if passed else None

    def add(self, state: LaneState) -> None:
        self.places[state.row] = msgspec.Raw(msgspec.msgpack.encode(state))

    def thin_out(self, lanes: int) -> int:
        """Keeps evenly spread places within the limits, and returns how many rows apart they are."""
        most = min(max(_MOST_PLACES_IN_ALL // lanes, _LEAST_PLACES), _MOST_PLACES)
        size = sum(map(len, self.places.values())) / max(1, len(self.places))
        most = min(most, max(_LEAST_PLACES, int(_MOST_BYTES / max(1, size))))
        spacing = 1 << (max(self.places, default=0) // most).bit_length()
        first_in_stretch = {row // spacing: row for row in sorted(self.places, reverse=True)}
        self.places = {row: self.places[row] for row in sorted(first_in_stretch.values())}
        return spacing

    def packed(self) -> bytes:
        return gzip.compress(msgspec.msgpack.encode(self), compresslevel=3, mtime=0)


def unpacked(data: bytes) -> Notes:
    return msgspec.msgpack.decode(gzip.decompress(data), type=Notes)


class Bookmarks:
    """Files appear whole or not at all, and two writers can only lose one another's latest places."""

    def __init__(self, folder: str | None, storage_options: dict[str, Any], streams: list[str], lanes: int) -> None:
        """`streams` are the stream's name, and any name that an earlier release has given it."""
        self.folder, self._storage_options, self._streams, self._lanes = folder, storage_options, streams, lanes
        self._held: dict[tuple[int, int], bytes] = {}
        self._notices = Notices()

    def blank(self, epoch: int, lane: int) -> Notes:
        return Notes(FORMAT_VERSION, self._streams[0], epoch, lane)

    def read(self, epoch: int, lane: int) -> Notes:
        """Empty notes if there are none that can be used."""
        if held := self._held.get((epoch, lane)):
            return unpacked(held)
        return self._stored(epoch, lane)

    def hold(self, data: bytes) -> Notes:
        notes = unpacked(data)
        self._held[notes.epoch, notes.lane] = data
        return notes

    def write(self, notes: Notes) -> None:
        if self.folder is None:
            return
        stored = self._stored(notes.epoch, notes.lane)
        further = max(notes, stored, key=lambda version: (version.ended, version.rows))
        merged = msgspec.structs.replace(further, places=stored.places | notes.places)
        merged.format_version, merged.stream = FORMAT_VERSION, self._streams[0]
        merged.thin_out(self._lanes)
        self._put(self._path(merged.stream, notes.epoch, notes.lane), merged.packed())

    def _path(self, stream: str, epoch: int, lane: int) -> str:
        return f"{(self.folder or '').rstrip('/')}/{stream}/epoch-{epoch}-lane-{lane}.bookmarks"

    def _file_system(self, path: str) -> tuple[Any, str]:
        import fsspec

        located: tuple[Any, str] = fsspec.core.url_to_fs(path, use_listings_cache=False, **self._storage_options)
        return located

    def _put(self, path: str, data: bytes) -> None:
        if scheme_of(path) == "file":
            with whole_file(Path(path.removeprefix("file://"))) as file:
                file.write(data)
            return
        try:
            file_system, inside = self._file_system(path)
            file_system.pipe_file(inside, data)
        except Exception as error:
            raise ConfigError(f"bookmarks: {redact(path)} cannot be written: {why_unwritable(error)}") from None

    def _stored(self, epoch: int, lane: int) -> Notes:
        stored = (self._stored_as(stream, epoch, lane) for stream in self._streams if self.folder is not None)
        return next((notes for notes in stored if notes is not None), self.blank(epoch, lane))

    def _stored_as(self, stream: str, epoch: int, lane: int) -> Notes | None:
        path = self._path(stream, epoch, lane)
        try:
            file_system, inside = self._file_system(path)
            data = file_system.cat_file(inside)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            raise ConfigError(
                f"bookmarks: {redact(path)} cannot be read ({error}). Mend the access, or choose another folder."
            ) from None
        with suppress(OSError, EOFError, zlib.error, msgspec.DecodeError):
            version = msgspec.msgpack.decode(gzip.decompress(data), type=_Version).format_version
            if version > FORMAT_VERSION:
                raise StateError(
                    f"{redact(path)} has format version {version}, newer than this streamdata's {FORMAT_VERSION}. "
                    "Upgrade it, or choose another folder."
                )
            if ((notes := unpacked(data)).stream, notes.epoch, notes.lane) == (stream, epoch, lane):
                return notes
        self._notices.warn(f"{redact(path)} is damaged or of another stream, so it is not used, and is made again.")
        return None
