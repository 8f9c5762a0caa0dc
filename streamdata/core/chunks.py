"""What flows between stages: records, tokenized documents, or rows, hundreds at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdata.core.ragged import SHORT, Ids, Indices, gather, offsets_of, splice, view_of
from streamdata.core.table import Record as Record
from streamdata.core.table import Table

Values = dict[str, NDArray[Any]]  # by name, an entry for each item

IGNORED_LABEL = -100
KEPT = "column:"  # begins the name of a value of documents that `keep` has taken from their records

# Every record and document carries one of these tags.
TAG = np.dtype(
    [
        ("due", "f8"),  # when to deliver it, as a fraction of one pass over its stream
        ("span", "f8"),  # the fraction of that pass which it stands for
        ("size", "i8"),  # bytes in its file, which cap the shuffle window
        ("group", "u8"),  # with `index`, an identity that is the same in every lane and pass
        ("index", "i8"),
        ("copy", "i8"),  # tells apart the copies that `multiply` makes
        ("part", "i4"),  # for a piece of a document, how many of its tokens come before
        ("level", "i8"),  # how many passes over its source come before
        ("visit", "i8"),  # which reading of a unit in that pass
        ("portion", "i8"),  # how much of its file it is
        ("source", "i4"),  # the rest say where it was read
        ("file", "i4"),
        ("signature", "u4"),  # of that file's first bytes
        ("unit", "i4"),
        ("record", "i8"),  # in the unit
        ("child", "i8"),  # which of the records that `flat_map` made of that one; 0 for the record itself
        ("place", "i8"),
    ]
)
Tags = NDArray[np.void]
_OPAQUE_TAG = np.dtype((np.void, TAG.itemsize))  # NumPy copies these many times faster than field by field


def pick_tags(tags: Tags, indices: Indices) -> Tags:
    return tags.view(_OPAQUE_TAG).take(indices).view(TAG)


def join_tags(parts: Sequence[Tags]) -> Tags:
    return np.concatenate([part.view(_OPAQUE_TAG) for part in parts]).view(TAG)


class Chunk(Protocol):
    """A run of items. No stage changes a chunk in place, so slices may share memory."""

    def __len__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def slice(self, start: int, stop: int) -> Self: ...

    def pick(self, indices: Indices) -> Self: ...

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self: ...


C = TypeVar("C", bound=Chunk)


def join(parts: Sequence[C]) -> C:
    return parts[0] if len(parts) == 1 else type(parts[0]).join(parts)


def pool(parts: Sequence[Any]) -> Any:
    """Something to `pick` from as from `join(parts)`. Where the items are tokens, only those picked are copied."""
    return parts[0].pool(parts) if hasattr(parts[0], "pool") else join(parts)


@dataclass(frozen=True)
class Items(ABC):
    """Records or documents."""

    tags: Tags

    def __len__(self) -> int:
        return len(self.tags)

    @property
    def nbytes(self) -> int:
        return int(self.tags["size"].sum())

    @abstractmethod
    def slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def pick(self, indices: Indices) -> Self: ...

    @classmethod
    @abstractmethod
    def join(cls, parts: Sequence[Any]) -> Self: ...

    def retag(self, **values: ArrayLike) -> Self:
        tags = join_tags([self.tags])
        for name, value in values.items():
            tags[name] = value
        return replace(self, tags=tags)


@dataclass(frozen=True)
class Records(Items):
    records: Sequence[Record]

    def column(self, name: str) -> list[Any]:
        """Raises KeyError if a record lacks it."""
        if isinstance(self.records, Table):
            return list(self.records.columns[name].tolist())
        return [record[name] for record in self.records]

    def slice(self, start: int, stop: int) -> "Records":
        return Records(self.tags[start:stop], self.records[start:stop])

    def pick(self, indices: Indices) -> "Records":
        records = self.records
        picked = records[indices] if isinstance(records, Table) else list(map(records.__getitem__, indices.tolist()))
        return Records(pick_tags(self.tags, indices), picked)

    @classmethod
    def join(cls, parts: Sequence["Records"]) -> "Records":
        contents = [part.records for part in parts]
        return Records(join_tags([p.tags for p in parts]), Table.joined(contents) or list(chain(*contents)))


@dataclass(frozen=True)
class Documents(Items):
    """Tokenized documents, end to end: document `i` is `offsets[i]:offsets[i + 1]` of each array in `tokens`.

    Those are int32, except that ids from a uint16 shard stay as narrow until they are in rows.
    """

    offsets: Indices
    tokens: dict[str, Ids]  # always `input_ids`; `labels` only where they differ from it
    values: Values = field(default_factory=dict)  # one entry a document

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def columns(self) -> Values:
        """The columns that were kept of the records, as arrays of objects."""
        return {name.removeprefix(KEPT): array for name, array in self.values.items() if name.startswith(KEPT)}

    @property
    def targets(self) -> Values:
        """The other values, which the stage that made the documents has given them for its collator."""
        return {name: array for name, array in self.values.items() if not name.startswith(KEPT)}

    def slice(self, start: int, stop: int) -> "Documents":
        offsets = self.offsets[start : stop + 1]
        return Documents(
            self.tags[start:stop],
            offsets - offsets[0],
            {name: array[offsets[0] : offsets[-1]] for name, array in self.tokens.items()},
            {name: array[start:stop] for name, array in self.values.items()},
        )

    def pick(self, indices: Indices) -> "Documents":
        return self.excerpts(indices, self.offsets[indices], self.offsets[indices + 1])

    def excerpts(self, indices: Indices, starts: Indices, stops: Indices) -> "Documents":
        """The token ranges `starts:stops` as documents, each standing for the one at the same place of `indices`."""
        return Documents(
            pick_tags(self.tags, indices),
            offsets_of(stops - starts),
            {name: gather(array, starts, stops) for name, array in self.tokens.items()},
            {name: array[indices] for name, array in self.values.items()},
        )

    def split(self, cuts: Indices) -> "Documents":
        """The same tokens with further boundaries."""
        offsets = np.sort(np.concatenate([self.offsets, cuts]))
        offsets = offsets[np.append(True, offsets[1:] != offsets[:-1])]  # `np.union1d` takes ten times as long
        owners = np.searchsorted(self.offsets, offsets[:-1], side="right") - 1
        values = {name: array[owners] for name, array in self.values.items()}
        tags = pick_tags(self.tags, owners)
        tags["part"] += offsets[:-1] - self.offsets[owners]
        return Documents(tags, offsets, self.tokens, values)

    @classmethod
    def join(cls, parts: Sequence["Documents"]) -> "Documents":
        tokens = {name: np.concatenate(arrays) for name, arrays in by_field([p.tokens for p in parts]).items()}
        offsets = offsets_of(np.concatenate([p.lengths for p in parts]))
        return Documents(join_tags([p.tags for p in parts]), offsets, tokens, joined_values(parts))

    @classmethod
    def pool(cls, parts: Sequence["Documents"]) -> "Documents | _DocumentPool":
        short = sum(int(part.offsets[-1]) for part in parts) < SHORT * sum(map(len, parts))
        return join(parts) if short else _DocumentPool(parts)


class _DocumentPool:
    def __init__(self, parts: Sequence[Documents]) -> None:
        self._tags, self._values = join_tags([p.tags for p in parts]), joined_values(parts)
        fields = by_field([p.tokens for p in parts])
        self._dtype = np.result_type(*{array.dtype for arrays in fields.values() for array in arrays})
        self._tokens = {name: [view_of(array, self._dtype) for array in arrays] for name, arrays in fields.items()}
        self._owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        self._starts = np.concatenate([p.offsets[:-1] for p in parts])
        self._stops = np.concatenate([p.offsets[1:] for p in parts])

    def pick(self, indices: Indices) -> Documents:
        starts, stops = self._starts[indices], self._stops[indices]
        spans = list(zip(self._owners[indices].tolist(), starts.tolist(), stops.tolist(), strict=True))
        return Documents(
            pick_tags(self._tags, indices),
            offsets_of(stops - starts),
            {name: splice([parts[i][a:b] for i, a, b in spans], self._dtype) for name, parts in self._tokens.items()},
            {name: array[indices] for name, array in self._values.items()},
        )


def by_field(parts: Sequence[dict[str, Ids]]) -> dict[str, list[Ids]]:
    """Text beside conversations has no `labels` of its own: there they are its ids."""
    names = dict.fromkeys(chain.from_iterable(parts))
    return {name: [part.get(name, part["input_ids"]) for part in parts] for name in names}


def joined_values(parts: Sequence[Any]) -> Values:
    """The inputs of a mix may keep different columns. One that a part lacks is None there."""
    return {
        name: np.concatenate([part.values[name] if name in part.values else np.full(len(part), None) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.values)
    }


def objects(values: Sequence[Any]) -> NDArray[np.object_]:
    """An entry for each value, also where the values are lists."""
    return np.fromiter(values, object, len(values))


@dataclass(frozen=True)
class Rows:
    """Rows before padding: row `i` holds the pieces of documents `bounds[i]:bounds[i + 1]`."""

    pieces: Documents
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def nbytes(self) -> int:
        return self.pieces.tokens["input_ids"].nbytes

    @property
    def lengths(self) -> Indices:
        return np.diff(self.pieces.offsets[self.bounds])

    def slice(self, start: int, stop: int) -> "Rows":
        bounds = self.bounds[start : stop + 1]
        return Rows(self.pieces.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])

    def pick(self, indices: Indices) -> "Rows":
        starts, stops = self.bounds[indices], self.bounds[indices + 1]
        return Rows(self.pieces.pick(gather(np.arange(len(self.pieces)), starts, stops)), offsets_of(stops - starts))

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        counts = np.concatenate([np.diff(p.bounds) for p in parts])
        return Rows(Documents.join([p.pieces for p in parts]), offsets_of(counts))
