"""The layout that MDS shards and LitData chunks share: a count, a table of offsets, a preamble, and the samples."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from streamdata.core.ragged import Indices
from streamdata.sources.files import OpenFile
from streamdata.sources.formats.base import DataFile, Decoded, Need, Parcel, UnreadableError, take_out, too_large
from streamdata.sources.formats.content import Content, Forward
from streamdata.sources.options import SourceOptions

UNIT_BYTES = 1 << 20
LARGEST_PREAMBLE_BYTES = 1 << 20
_OFFSETS_AT_ONCE = 1 << 18
_PARCEL_SAMPLES = 2048

Decoder = Callable[[list[bytes]], Decoded]
Layout = Callable[[bytes, Need], Decoder]  # from the preamble, which lies between the table and the first sample


def damaged(cause: str, place: int | None = None) -> UnreadableError:
    return UnreadableError(f"this shard is damaged or truncated: {cause}. Fetch or write it again.", place)


def table_bytes(count: int) -> int:
    return 4 * (count + 2)


def offsets_in(head: bytes) -> tuple[int, Indices] | None:
    """The count and the first offsets, if these first bytes can be such a table."""
    numbers = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    if len(numbers) < 2:
        return None
    count = int(numbers[0])
    offsets = numbers[1 : count + 2]
    fits = 0 <= offsets[0] - table_bytes(count) <= LARGEST_PREAMBLE_BYTES and (np.diff(offsets) >= 0).all()
    return (count, offsets) if fits else None


def _pages(file: Forward, count: int) -> Iterator[Indices]:
    """The offsets, checked as they come, so that a wrong count is never believed."""
    previous = table_bytes(count)
    for first in range(0, count + 1, _OFFSETS_AT_ONCE):
        size = 4 * min(_OFFSETS_AT_ONCE, count + 1 - first)
        if len(data := file.read(size)) < size:
            raise damaged("it ends within its table of offsets")
        page = np.frombuffer(data, "<u4").astype(np.int64)
        if (np.diff(page, prepend=previous) < 0).any() or (not first and page[0] > previous + LARGEST_PREAMBLE_BYTES):
            raise damaged("its offsets are out of order")
        previous = int(page[-1])
        yield page


def _count_in(head: bytes) -> int:
    return int.from_bytes(head[:4], "little")


def _parcels(
    file: Forward, offsets: np.ndarray, before: int, decode: Decoder, options: SourceOptions, need: Need
) -> Iterator[Parcel]:
    """`file` stands at the first of these samples, and `before` others precede them in the shard."""
    first, origin, total = 0, int(offsets[0]), max(1, int(offsets[-1] - offsets[0]))
    while first < len(offsets) - 1:
        edges = offsets[first : first + _PARCEL_SAMPLES + 1].astype(np.int64)
        edges = edges[: np.searchsorted(edges, edges[0] + need.parcel_bytes) + 1]
        if len(large := np.flatnonzero(np.diff(edges) > options.max_record_bytes)):
            if large[0] == 0:
                raise too_large(options, -(before + first + 1))
            edges = edges[: large[0] + 1]
        data = file.read(int(edges[-1] - edges[0]))
        if len(data) < edges[-1] - edges[0]:
            raise damaged("it ends before its last sample")
        samples = [data[start:stop] for start, stop in pairwise((edges - edges[0]).tolist())]
        del data
        places = -(before + first + 1 + np.arange(len(samples)))
        first += len(samples)
        yield Parcel(edges[:-1] - origin, np.diff(edges), total, places, partial(_decode, decode, samples))


def _decode(decode: Decoder, samples: list[bytes], wanted: Indices) -> Decoded:
    return decode(take_out(samples, wanted))


class SampleTable(DataFile):
    """A shard that is not compressed. A sample belongs to the range of bytes where it starts, which is a unit."""

    def __init__(self, file: OpenFile, options: SourceOptions, layout: Layout) -> None:
        self._file, self._options, self._layout = file, options, layout
        count = _count_in(file.head)
        if table_bytes(count) > file.size:
            raise damaged("it ends within its table of offsets")
        table = Forward(file.blocks(4, table_bytes(count)))
        starts: dict[int, tuple[int, int]] = {}  # of each range: its first sample's number and offset
        seen = end = 0
        for page in _pages(table, count):
            ranges, firsts = np.unique(page[: count - seen] // UNIT_BYTES, return_index=True)
            for number, first in zip(ranges.tolist(), firsts.tolist(), strict=True):
                starts.setdefault(number, (seen + first, int(page[first])))
            seen, end = seen + len(page), int(page[-1])
        if end != file.size:
            raise damaged(f"its table describes {end:,} bytes, and it has {file.size:,}")
        self._edges = [*starts.values(), (count, end)]
        self._preamble = file.read(table_bytes(count), self._edges[0][1])
        self.weights = [max(1, stop - start) for (_, start), (_, stop) in pairwise(self._edges)]

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        (first, start), (following, stop) = self._edges[unit : unit + 2]
        decode = self._layout(self._preamble, need)
        offsets = np.frombuffer(self._file.read_from(None, 4 * (first + 1), table_bytes(following)), "<u4")
        samples = Forward(self._file.blocks(start, stop, need.shrink))
        return _parcels(samples, offsets, first, decode, self._options, need)


def read_samples(content: Content, options: SourceOptions, need: Need, layout: Layout) -> Iterator[Parcel]:
    """A shard that can only be read from its start. Its table is held meanwhile."""
    file, pages, held = Forward(content.blocks), [], 0
    count = _count_in(file.read(4))
    for page in _pages(file, count):
        pages.append(page.astype(np.uint32))
        if (held := held + 4 * len(page)) > max(options.max_record_bytes, LARGEST_PREAMBLE_BYTES):
            raise UnreadableError(f"its table of {count:,} samples is too large to hold. Unpack the shard.")
    offsets = np.concatenate(pages)
    del pages, page
    decode = layout(file.read(int(offsets[0]) - table_bytes(count)), need)
    yield from _parcels(file, offsets, 0, decode, options, need)
    if not file.at_end():
        raise damaged("more bytes follow its last sample")
