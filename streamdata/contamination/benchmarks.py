"""The items of some benchmarks, read once and indexed. Each column of an item is a passage of its own."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, count, islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamdata.contamination.index import PhraseIndex
from streamdata.contamination.options import BenchmarkOptions, DecontaminateOptions, name_of
from streamdata.contamination.texts import text_in
from streamdata.contamination.words import Words
from streamdata.core.chunks import Record
from streamdata.core.ragged import Indices, offsets_of
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.items import Item, locate_items, read_items
from streamdata.support.errors import DataError
from streamdata.support.log import warn

_ITEMS_AT_ONCE = 1024
_ABSENT = object()
_NAME_A_COLUMN = "Name the benchmark's own with columns."


class Benchmark(NamedTuple):
    name: str
    items: int
    too_short: int  # items that are not looked for


class Hit(NamedTuple):
    text: int
    item: int  # counted through all benchmarks
    coverage: float  # the share of the item's words that lie in a match
    start: int  # of the first match, among the letters of the text
    stop: int


class Benchmarks:
    def __init__(self, options: DecontaminateOptions, owner: str) -> None:
        self.listed: list[Benchmark] = []
        self._least = min(options.min_words, options.n)
        owners: list[Indices] = []
        self._index = PhraseIndex(self._passages(options.benchmarks(owner), owners), options.n)
        self._item_of = np.concatenate(owners)  # each passage
        self._lengths = np.bincount(self._item_of, np.diff(self._index.bounds))  # of the items, in words
        self.first_items = offsets_of([benchmark.items for benchmark in self.listed])
        self.digest = f"{len(self._item_of)} passage(s), {self._index.digest()}"

    @property
    def numbered_digest(self) -> str:
        """Also of which item each passage belongs to."""
        return f"{self.digest}, {xxhash.xxh3_64_hexdigest(self._item_of.tobytes())}"

    def benchmark_of(self, items: int | Indices) -> Indices:
        return np.asarray(self.first_items.searchsorted(items, side="right") - 1)

    def holding(self, texts: list[str]) -> NDArray[np.bool_]:
        """For each text, whether it matches an item."""
        return self._index.holding(Words.of(texts))

    def hits(self, texts: list[str]) -> list[Hit]:
        """One for each text and item that match, in that order."""
        covered: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        spans: defaultdict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for match in self._index.matches(Words.of(texts)):
            pair = match.text, int(self._item_of[match.passage])
            covered[pair].update(match.words)
            spans[pair].append((match.start, match.stop))
        return [
            Hit(*pair, len(covered[pair]) / float(self._lengths[pair[1]]), *_first_stretch(spans[pair]))
            for pair in sorted(covered)
        ]

    def _passages(self, benchmarks: list[BenchmarkOptions], owners: list[Indices]) -> Iterator[Words]:
        seen: set[str] = set()
        for benchmark in benchmarks:
            location = locate_items(benchmark.file, **benchmark.reading())
            items, before = read_items(location), sum(one.items for one in self.listed)
            total = usable = 0
            while group := list(islice(items, _ITEMS_AT_ONCE)):
                columns = [_columns_of(item, benchmark.columns, seen) for item in group]
                texts = [text for own in columns for text in own]
                words = Words.of(texts)
                long_enough = np.diff(words.bounds) >= self._least
                owners.append(np.repeat(np.arange(len(group)), list(map(len, columns)))[long_enough] + before + total)
                total, usable = total + len(group), usable + len(np.unique(owners[-1]))
                yield words if long_enough.all() else Words.of(list(compress(texts, long_enough)))
            self._register(name_of(benchmark), str(location), total, usable)
        for column in (column for one in benchmarks for column in one.columns or () if column not in seen):
            raise DataError(f"No item of {', '.join(b.name for b in self.listed)} has '{column}'. {_NAME_A_COLUMN}")

    def _register(self, name: str, shown: str, total: int, usable: int) -> None:
        if not total:
            raise DataError(f"{shown}: the benchmark has no items. Add some, or leave it out.")
        remedy = "Name a longer column with columns, or lower min_words."
        if not usable:
            raise DataError(f"{shown}: no item has {self._least} words of text, so nothing could match. {remedy}")
        if usable < total:
            short = f"{total - usable:,} of {total:,} items have fewer than {self._least} words"
            warn(f"{shown}: {short}, and are not looked for. {remedy}")
        taken = {one.name for one in self.listed}
        name = next(one for one in (f"{name}-{n}" if n > 1 else name for n in count(1)) if one not in taken)
        self.listed.append(Benchmark(name, total, total - usable))


def _columns_of(item: Item, columns: list[str] | None, seen: set[str]) -> list[str]:
    if columns is None:
        return [text_in(item.record[name]) for name in sorted(item.record, key=str)]
    values = {name: value for name in columns if (value := _reach(item.record, name)) is not _ABSENT}
    if not values:
        raise DataError(f"{item.locate()}: {missing_column(columns[0], item.record, _NAME_A_COLUMN)}")
    seen.update(values)
    return list(map(text_in, values.values()))


def _reach(record: Record, column: str) -> Any:
    """Dots reach into objects."""
    value: Any = record
    for key in [column] if column in record else column.split("."):
        value = value.get(key, _ABSENT) if isinstance(value, dict) else None if value is None else _ABSENT
    return value


def _first_stretch(spans: list[tuple[int, int]]) -> tuple[int, int]:
    start, stop = min(spans)
    for begins, ends in sorted(spans):
        if begins <= stop:
            stop = max(stop, ends)
    return start, stop
