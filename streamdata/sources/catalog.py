"""A source's files as listed at the start of a run, and opening them."""

import threading
import zlib
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import xxhash

from streamdata.core.ragged import Indices
from streamdata.sources.attach.joined import JoinedFile, RecordCounts, require_no_rows
from streamdata.sources.custom.file_reader import ReaderFile
from streamdata.sources.custom.yielded import Memory
from streamdata.sources.files import SMALL_FILE_BYTES, OpenFile
from streamdata.sources.folders.partitioned import PartitionRoot, partitions_of, with_filters
from streamdata.sources.formats.base import DataFile, Reading
from streamdata.sources.formats.detect import open_data_file
from streamdata.sources.formats.names import format_named
from streamdata.sources.formats.sidecars import sidecars_among
from streamdata.sources.listing import names_below_root
from streamdata.sources.read_ahead import Span, announce
from streamdata.sources.schema_nulls import SchemaNulls
from streamdata.sources.stores.base import Entry, Store
from streamdata.support.errors import ConfigError
from streamdata.support.processes import PerProcess

_OPEN_FILES = 64

_Opened = OrderedDict[int, tuple[threading.Lock, list[DataFile]]]


class Catalog(ABC):
    """The parts of a source: files, or the shards of an object or a function."""

    sizes: Indices
    remote = False  # whether reads are slow enough to be worth starting ahead
    sized = True
    partitioned = False  # whether its folders' names add columns
    maker = ""  # the function that generates its parts

    @abstractmethod
    def open(self, part: int) -> DataFile: ...

    def expect(self, part: int, start: float, stop: float) -> Span | None:
        """Says that this fraction of a part is to be read in order, for as long as the result is kept."""
        return None

    @abstractmethod
    def show(self, part: int) -> str: ...

    @abstractmethod
    def name(self, part: int) -> str:
        """The same in every mirror."""

    def home(self, part: int, name: str) -> str:
        """What tells it from a part of this name in another source: the folder in which it has that name."""
        return self.show(part).partition("?")[0].removesuffix(name)

    @abstractmethod
    def identity(self) -> str:
        """What a saved state must match."""

    @property
    def nbytes(self) -> float:
        """The size of all parts; infinite if that is not known."""
        return float(self.sizes.sum()) if self.sized else np.inf

    def versions(self) -> list[str]:
        """Of each part, what changes when it is replaced, and in a mirror."""
        return []

    def attached_identities(self) -> dict[str, str]:
        """What a saved state must match of the files under each attached name."""
        return {}

    @cached_property
    def schema_nulls(self) -> SchemaNulls:
        return SchemaNulls(self.open)


def _nothing_opened() -> tuple[threading.Lock, _Opened]:
    return threading.Lock(), OrderedDict()


class FileCatalog(Catalog):
    def __init__(
        self, files: Sequence[tuple[Store, Entry]], reading: Reading, root: PartitionRoot | None = None
    ) -> None:
        sidecars = sidecars_among((entry.path for _, entry in files), reading.options)
        files = [file for file in files if file[1].path not in sidecars]
        partitions = partitions_of(files, reading, root) if root else None
        if partitions:
            files = list(compress(files, partitions))
        self.files, self._reading = files, reading
        self._attached: dict[str, list[tuple[Store, Entry]]] = {}
        self._memories: dict[int, Memory] = {}  # of what the user's reader has given
        self._record_counts = PerProcess(dict[int, RecordCounts])  # kept when their file is closed
        self._partitions = list(filter(None, partitions or ()))
        self.partitioned = bool(self._partitions)
        self._names = names_below_root([store.name(entry.path) for store, entry in files])
        self.sizes = np.array([entry.size for _, entry in files], dtype=np.int64)
        tiny = len(files) <= _OPEN_FILES and self.sizes.sum() <= SMALL_FILE_BYTES
        self.remote = any(store.remote for store, _ in files) and not tiny
        self._opened = PerProcess(_nothing_opened)
        path, times = Counter(entry.path for _, entry in files).most_common(1)[0]
        if times > 1:
            shown = next(store.show(path) for store, entry in files if entry.path == path)
            raise ConfigError(f"{shown} is listed {times} times. List it once; to repeat data, use multiply.")

    def attach(self, name: str, files: list[tuple[Store, Entry]]) -> None:
        """Gives each file its partner, before any is opened."""
        self._attached[name] = files
        for part in np.flatnonzero(self.sizes == 0).tolist():
            require_no_rows(self.show(part), *files[part], self._reading)
        self.remote |= files[0][0].remote and sum(entry.size for _, entry in files) > SMALL_FILE_BYTES

    def open(self, part: int) -> DataFile:
        """Lanes and threads that meet at one file share its head and footer."""
        guard, opened = self._opened.get()
        with guard:
            lock, slot = opened.setdefault(part, (threading.Lock(), []))
            opened.move_to_end(part)
            if len(opened) > _OPEN_FILES:
                opened.popitem(last=False)
        with lock:
            if not slot:
                slot.append(self._open(part))
            return slot[0]

    def _open(self, part: int) -> DataFile:
        partition = self._partitions[part] if self._partitions else None
        reading = with_filters(self._reading, partition.filters) if partition else self._reading
        file = OpenFile(*self.files[part])
        data_file: DataFile
        if reading.options.reader:
            first, memory = not self._memories, self._memories.setdefault(part, [])
            data_file = ReaderFile(file, reading.options, memory, tried_out=first)
        else:
            data_file = open_data_file(file, reading)
        data_file.partition = partition
        if not self._attached:
            return data_file
        attached = {name: files[part] for name, files in self._attached.items()}
        counts = self._record_counts.get().setdefault(part, RecordCounts())
        return JoinedFile(data_file, self.show(part), self._reading, attached, counts)

    def expect(self, part: int, start: float, stop: float) -> Span | None:
        store, entry = self.files[part]
        # The members of an archive are read in the order of their names.
        if not store.remote or entry.size <= SMALL_FILE_BYTES or format_named(self.show(part)) == "zip":
            return None
        return announce(store, entry, round(start * entry.size), round(stop * entry.size))

    def show(self, part: int) -> str:
        store, entry = self.files[part]
        return store.show(entry.path)

    def name(self, part: int) -> str:
        return self._names[part]

    def versions(self) -> list[str]:
        return [entry.version for files in (self.files, *self._attached.values()) for _, entry in files]

    def attached_identities(self) -> dict[str, str]:
        """Arrays of new scores have the sizes of the old, so the first bytes of one file count too."""
        identities = {}
        for name, files in self._attached.items():
            sizes = np.array([entry.size for _, entry in files], dtype="<i8")
            start = zlib.crc32(OpenFile(*files[int(sizes.argmax())]).head)
            identities[name] = f"{sizes.sum()} bytes, sizes {zlib.crc32(sizes.tobytes()):08x}, first bytes {start:08x}"
        return identities

    def identity(self) -> str:
        listing = "\n".join(f"{name}\t{size}" for name, size in zip(self._names, self.sizes.tolist(), strict=True))
        digest = xxhash.xxh64_hexdigest(listing.encode(errors="surrogatepass"))
        return f"{len(self.sizes)} file(s), {int(self.sizes.sum())} bytes, names and sizes {digest}"
