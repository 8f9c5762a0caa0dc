"""The stages that give one record at a time to a user's function."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamdata.core.chunks import Record, Records, pick_tags
from streamdata.core.cursor import Scope
from streamdata.core.keyed import draw
from streamdata.core.lane import Lane
from streamdata.core.ragged import offsets_of
from streamdata.core.reach import child_numbers
from streamdata.core.stage import PerItem
from streamdata.support.errors import DataError
from streamdata.support.user_code import name_of
from streamdata.transforms.records.function_identity import code_digests, surroundings


@dataclass(frozen=True, eq=False)
class WithFunction(PerItem[Records, Records]):
    fn: Callable[[Record], Any]

    def settings(self) -> dict[str, Any]:
        return {"fn": name_of(self.fn), **code_digests(self.fn)}

    def stamp(self) -> Any:
        return surroundings(self.fn)

    @abstractmethod
    def checked(self, result: Any) -> Any:
        """What the function gave for one record, in the form that `with_results` takes."""

    @abstractmethod
    def with_results(self, chunk: Records, results: list[Any], scope: Scope) -> Records: ...

    def apply(self, chunk: Records, scope: Scope) -> Records:
        [output] = self.up_to_fault(chunk, scope)
        return output

    def up_to_fault(self, chunk: Records, scope: Scope) -> Iterator[Records]:
        """The function may edit a record in place, so it is never given one twice."""
        results: list[Any] = []
        try:
            results.extend(self.checked(self.fn(record)) for record in chunk.records)
        except Exception as error:
            yield self.with_results(chunk.slice(0, len(results)), results, scope)
            raise self.failure(scope.locate(chunk.tags[len(results)]), error) from error
        yield self.with_results(chunk, results, scope)

    def failure(self, place: str, error: Exception) -> DataError:
        return DataError(
            f"{place}: {self.name}({name_of(self.fn)}) failed with {type(error).__name__}: {error}. "
            "Mend the function, or filter such records out before it."
        )


def _as_record(value: Any) -> Record:
    if not isinstance(value, Mapping):
        raise TypeError(f"a record must be a dict, and it gave {type(value).__name__}")
    return dict(value)


@dataclass(frozen=True, eq=False)
class Map(WithFunction):
    name = "map"
    changes_records = True

    def checked(self, result: Any) -> Record:
        return _as_record(result)

    def with_results(self, chunk: Records, results: list[Record], scope: Scope) -> Records:
        return Records(chunk.tags, results)


@dataclass(frozen=True, eq=False)
class Keep(WithFunction):
    name = "filter"
    filters_records = True

    def checked(self, result: Any) -> bool:
        return bool(result)

    def with_results(self, chunk: Records, results: list[bool], scope: Scope) -> Records:
        kept = np.array(results, dtype=bool)
        scope.drop(chunk.tags[~kept], f"filter:{name_of(self.fn)}")
        return chunk.pick(np.flatnonzero(kept))


@dataclass(frozen=True, eq=False)
class FlatMap(WithFunction):
    name = "flat_map"
    splits_records = True
    changes_records = True

    def lane_for(self, name: str, lane: Lane, state: None) -> Lane:
        return replace(lane, split_later=True)

    def checked(self, result: Any) -> list[Record]:
        if isinstance(result, Mapping) or not isinstance(result, Iterable):
            raise TypeError(f"it must return or yield several records, and it gave {type(result).__name__}")
        return [_as_record(value) for value in result]

    def with_results(self, chunk: Records, results: list[list[Record]], scope: Scope) -> Records:
        lane, counts = scope.lane, np.array([len(group) for group in results], dtype=np.int64)
        scope.drop(chunk.tags[counts == 0], f"flat_map:{name_of(self.fn)}")
        parents = np.repeat(np.arange(len(results)), counts)
        tags, siblings = pick_tags(chunk.tags, parents), counts[parents]
        rank = np.arange(len(parents)) - offsets_of(counts)[parents]
        scope.count_each(tags[rank > 0], "added")
        # The children share out their parent's span, and each gets an identity of its own.
        children = Records(tags, [record for group in results for record in group]).retag(
            due=tags["due"] + tags["span"] * ((rank + lane.phase) / siblings - lane.phase),
            span=tags["span"] / siblings,
            size=np.maximum(1, tags["size"] // siblings),
            group=draw(tags["group"], tags["index"]),
            index=rank,
            child=child_numbers(tags["child"], siblings, rank),
        )
        if lane.split_later or lane.selecting or not (tags["level"] < lane.levels_left_over).any():
            return children
        scope.drop(children.tags[~(left := lane.unused(children.tags))], "used_before")
        return children.pick(np.flatnonzero(left))
