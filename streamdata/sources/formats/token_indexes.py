"""Where the documents of a shard lie, by its index. One can be gigabytes, so it is read by pages where it can be."""

import re
import struct
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from functools import cache, lru_cache
from itertools import chain

import numpy as np

from streamdata.core.ragged import Indices
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.formats.compression import decompress
from streamdata.sources.formats.lines import LineTooLongError, split_lines

MEGATRON_MAGIC = (b"MMIDIDX\0\0", b"TNTIDX\0\0")  # the second is that of its retired format
PAGE_DOCUMENTS = 1 << 13
_LONGEST_LINE = 1 << 16
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, and documents plus one
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # litgpt has the same codes


class DocumentIndex(ABC):
    """Edge `i` is where document `i` starts, in ids; one more edge is the shard's end."""

    dtype: np.dtype[np.integer]
    _documents: int
    _other_way = "set the source's dtype to read the shard without its index"

    def __init__(self, file: OpenFile) -> None:
        self._file, self.signature = file, zlib.crc32(file.head)
        self._first_edge = cache(lambda first: int(self._edges(first, first)[0]))
        self._page = lru_cache(2)(lambda first: self._edges(first, min(first + PAGE_DOCUMENTS, self._documents)))

    @abstractmethod
    def _edges(self, first: int, last: int) -> Indices:
        """These two edges, and those between them."""

    def edges_from(self, start: int, stop: int) -> Indices:
        """The edges of the documents that start in `start:stop`, without those that are empty."""
        pages = range(0, self._documents, PAGE_DOCUMENTS)
        found = []
        for first in pages[max(0, bisect_left(pages, start, key=self._first_edge) - 1) :]:
            found.append(self._page(first))
            if found[-1][-1] >= stop:
                break
        edges = np.concatenate(found)
        if (np.diff(edges) < 0).any() or not edges[0] <= start < stop <= edges[-1]:
            raise self._unusable("is damaged: its documents are out of order")
        return np.unique(edges[np.searchsorted(edges, start) : np.searchsorted(edges, stop) + 1])

    def _numbers(self, offset: int, first: int, stop: int, dtype: str = "<i8") -> Indices:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._file.read(offset + first * width, offset + stop * width), dtype).astype(np.int64)

    def _unusable(self, cause: str) -> UnreadableError:
        return UnreadableError(f"its index {self._file.shown} {cause}. Fetch both files again, or {self._other_way}.")


class _Megatron(DocumentIndex):
    """After the header: each sequence's length, each sequence's byte offset, and each document's first sequence."""

    def __init__(self, file: OpenFile, shard_bytes: int) -> None:
        super().__init__(file)
        header = _MEGATRON_HEADER
        magic, version, code, self._sequences, marks = header.unpack_from(file.head.ljust(header.size))
        if (magic, version) != (MEGATRON_MAGIC[0], 1) or code not in MEGATRON_DTYPES:
            raise self._unusable("is not Megatron's index of whole numbers, in version 1 of its mmap format")
        self.dtype, self._shard_bytes = np.dtype(MEGATRON_DTYPES[code]), shard_bytes
        self._offsets_at, self._marks_at = header.size + 4 * self._sequences, header.size + 12 * self._sequences
        if file.size - self._marks_at - 8 * marks not in {0, self._sequences}:  # a mode for each sequence may follow
            raise self._unusable("is truncated, or is not laid out as Megatron's")
        last = self._sequences - 1
        length = self._numbers(header.size, max(0, last), last + 1, "<i4").sum() * self.dtype.itemsize
        if (described := self._numbers(self._offsets_at, max(0, last), last + 1).sum() + length) != shard_bytes:
            raise self._unusable(f"describes {described:,} bytes, and the shard has {shard_bytes:,}")
        # Some tools that merge shards leave the documents out. Megatron's GPT data set reads only the sequences.
        self._grouped = marks > 1 and self._numbers(self._marks_at, marks - 1, marks)[0] == self._sequences
        self._documents = marks - 1 if self._grouped else self._sequences

    def _edges(self, first: int, last: int) -> Indices:
        marks = self._numbers(self._marks_at, first, last + 1) if self._grouped else np.arange(first, last + 1)
        if (np.diff(marks, prepend=0, append=self._sequences) < 0).any():
            raise self._unusable("is damaged: its documents are out of order")
        offsets = self._numbers(self._offsets_at, int(marks[0]), min(int(marks[-1]) + 1, self._sequences))
        edges: Indices = np.append(offsets, self._shard_bytes)[marks - marks[0]] // self.dtype.itemsize
        return edges


class _Datatrove(DocumentIndex):
    """Nothing but each document's end. The last one also tells the width of an id."""

    def __init__(self, file: OpenFile, shard_bytes: int) -> None:
        super().__init__(file)
        self._documents = file.size // 8
        ids = int(self._edges(self._documents, self._documents)[0])
        if file.size % 8 or shard_bytes not in {2 * ids, 4 * ids}:
            raise self._unusable(f"describes {ids:,} ids, and the shard has {shard_bytes:,} bytes")
        self.dtype = np.dtype(f"<u{shard_bytes // ids}")

    def _edges(self, first: int, last: int) -> Indices:
        ends = self._numbers(0, max(0, first - 1), last)
        return ends if first else np.append(0, ends)


class OlmoIndex(DocumentIndex):
    """A line for each document, which begins with its start and its end. It is compressed, and so is held whole."""

    _other_way = "set the source's separator to read the shard without its index"

    def __init__(self, file: OpenFile, ids: int) -> None:
        super().__init__(file)
        edges = array("q", [0])
        try:
            for line in chain.from_iterable(split_lines(decompress(file.blocks(0, file.size), "gzip"), _LONGEST_LINE)):
                start, stop = map(int, line.split(b",")[:2])
                if start != edges[-1] or not start <= stop <= ids:
                    raise ValueError(line)
                if stop > start:
                    edges.append(stop)
        except (ValueError, LineTooLongError, UnreadableError):
            raise self._unusable(f"is damaged, or does not fit the shard, after id {edges[-1]:,}") from None
        if edges[-1] != ids:
            raise self._unusable(f"describes {edges[-1]:,} ids, and the shard has {ids:,}")
        self._all_edges, self._documents = np.array(edges, dtype=np.int64), len(edges) - 1

    def _edges(self, first: int, last: int) -> Indices:
        return self._all_edges[first : last + 1]


def index_of(shard: OpenFile) -> DocumentIndex | None:
    if file := shard.beside(".bin", ".idx"):
        return _Megatron(file, shard.size)
    return _Datatrove(file, shard.size) if (file := shard.beside(".ds", ".ds.index")) else None


def width_in_metadata(shard: OpenFile) -> int | None:
    """datatrove's first line is the tokenizer's name, a bar, and the bytes of an id."""
    file = shard.beside(".ds", ".ds.metadata")
    found = file and re.match(rb".*\|([24])\r?\n", file.head)
    return int(found[1]) if found and shard.size % int(found[1]) == 0 else None
