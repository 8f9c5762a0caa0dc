"""`map`, `flat_map` and `filter` with the user's own function."""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from streamdata.core.chunks import Record, Records, pick_tags
from streamdata.core.cursor import Scope
from streamdata.core.keyed import draw
from streamdata.core.lane import Lane
from streamdata.core.ragged import offsets_of
from streamdata.core.reach import child_numbers
from streamdata.core.stage import PerItem, Stage
from streamdata.support.errors import DataError, first_line
from streamdata.support.options import Options
from streamdata.transforms.records.function_identity import code_digests, name_of, surroundings
from streamdata.transforms.registry import transform


def _imported(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    module, colon, name = given.partition(":")
    if not colon:
        raise ValueError(f"name a function as module:name, not '{given}'")
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise ValueError(
            f"'{given}' cannot be imported ({first_line(error)}). Put the module beside the config, or on PYTHONPATH"
        ) from None
    return found


Function = Annotated[Callable[[Record], Any], BeforeValidator(_imported), WithJsonSchema({"type": "string"})]


class FunctionOptions(Options):
    fn: Function = Field(description="A pure function of one record; in YAML, module:name.")


@transform(FunctionOptions, "records")
def map(source: Stage, fn: Callable[[Record], Any] | str) -> Stage:
    """Replace each record by what the pure function returns."""
    return Map(source, FunctionOptions.checked("map", {"fn": fn}).fn)


@transform(FunctionOptions, "records")
def flat_map(source: Stage, fn: Callable[[Record], Any] | str) -> Stage:
    """Replace each record by the records that the pure function returns or yields."""
    return FlatMap(source, FunctionOptions.checked("flat_map", {"fn": fn}).fn)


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
            raise DataError(
                f"{scope.locate(chunk.tags[len(results)])}: {self.name}({name_of(self.fn)}) failed with "
                f"{type(error).__name__}: {error}. Mend the function, or filter such records out before it."
            ) from error
        yield self.with_results(chunk, results, scope)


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
    changes_records = True

    def lane_for(self, name: str, lane: Lane, own: None) -> Lane:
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
