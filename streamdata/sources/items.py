"""Reads a side file whole, such as insertions or a list of terms, in any format and from any place."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Cursor
from streamdata.core.lane import Lane
from streamdata.sources.formats.base import Reading
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source


class _ItemOptions(SourceOptions):
    reads_items: ClassVar[bool] = True


class Item(NamedTuple):
    record: Record
    line: int  # or the record's number, in a format without lines
    locate: Callable[[], str]


def locate_items(path: Any, **options: Any) -> Location:
    return Location(path, Reading(_ItemOptions.checked("file", options)))


def read_items(path: Any) -> Iterator[Item]:
    source = Source(path if isinstance(path, Location) else locate_items(path))
    for chunk in read_whole(source):
        yield from items_in(chunk, source)


def items_in(chunk: Records, source: Source) -> Iterator[Item]:
    for tag, place, record in zip(chunk.tags, chunk.tags["place"].tolist(), chunk.records, strict=True):
        yield Item(record, abs(place), partial(source.locate, tag))


def read_whole(source: Source) -> Iterator[Records]:
    """Every record in file order. A bad one is an error."""
    with closing(Cursor(source, Lane(seed=0, origins=[source], may_skip=False))) as cursor:
        yield from cast(Iterator[Records], iter(cursor.next, None))
