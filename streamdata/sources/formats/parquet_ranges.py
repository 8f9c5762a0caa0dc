"""Which bytes of a Parquet row group are fetched, and in how many requests."""

from typing import Any, NamedTuple

from streamdata.sources.read_ahead import LARGEST_WINDOW_BYTES

ONE_REQUEST_BYTES = 4 << 20

Range = tuple[int, int]


class Fetching(NamedTuple):
    """The arguments of `Seekable`."""

    start: int = 0
    stop: int = 0
    runs: tuple[Range, ...] = ()
    onward: bool = False


def chunks_of(group: Any, columns: list[str] | None) -> list[Range]:
    """Where each of these columns of a row group starts and stops."""
    chunks = []
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        if columns is None or any(path == name or path.startswith(f"{name}.") for name in columns):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            chunks.append((start, start + chunk.total_compressed_size))
    return chunks or [(0, 0)]


def extent_of(chunks: list[Range]) -> Range:
    return min(start for start, _ in chunks), max(stop for _, stop in chunks)


def bytes_in(chunks: list[Range]) -> int:
    return sum(stop - start for start, stop in chunks)


def fetching(chunks: list[Range], group: Range, *, with_neighbours: bool) -> Fetching:
    """Bytes between the chunks are fetched too if they add at most a quarter, as that saves requests."""
    allowed, (start, stop) = bytes_in(chunks) * 5 // 4, extent_of(chunks)
    if with_neighbours and bytes_in([group]) <= allowed:
        return Fetching(*group, onward=True)
    if stop - start > min(allowed + (1 << 16), LARGEST_WINDOW_BYTES):
        return Fetching(runs=tuple(chunks))
    return Fetching(start, stop) if stop - start <= ONE_REQUEST_BYTES else Fetching(runs=((start, stop),))
