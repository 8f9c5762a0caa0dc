"""`map`, `flat_map` and `filter` with the user's own function."""

import importlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Annotated, Any

import numpy as np
import xxhash
from pydantic import BeforeValidator, Field, WithJsonSchema

from streamdata.core.chaining import transform
from streamdata.core.chunks import Record, Records, pick_tags
from streamdata.core.cursor import Scope
from streamdata.core.errors import DataError, first_line
from streamdata.core.keyed import draw
from streamdata.core.options import Options
from streamdata.core.ragged import offsets_of
from streamdata.core.stage import PerItem, Stage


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


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def _behaviour(value: Any) -> Any:
    """What can be seen of a function that is the same in every process: its code and its plain constants."""
    if isinstance(value, partial):
        return [_behaviour(part) for part in (value.func, value.args, value.keywords)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, _behaviour(value.co_consts)]
    if hasattr(value, "__code__"):
        closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
        fixed = [item for item in closed_over if isinstance(item, Hashable) and not callable(item)]  # not caches
        return [_behaviour(part) for part in (value.__code__, value.__defaults__, value.__kwdefaults__, fixed)]
    if isinstance(value, tuple | list | set | frozenset | dict):
        items = [repr(_behaviour(item)) for item in (value.items() if isinstance(value, dict) else value)]
        return items if isinstance(value, tuple | list) else sorted(items)
    return value if isinstance(value, str | bytes | int | float) else None


@dataclass(frozen=True, eq=False)
class WithFunction(PerItem[Records, Records]):
    fn: Callable[[Record], Any]

    def settings(self) -> dict[str, Any]:
        # Bytecode differs between Python versions, so a key with "@" is compared only where both sides have it.
        code = xxhash.xxh32_hexdigest(ascii(_behaviour(self.fn)).encode())
        return {"fn": _name_of(self.fn), f"code@{sys.version_info.major}.{sys.version_info.minor}": code}

    def results(self, chunk: Records, scope: Scope, settle: Callable[[Any], Any]) -> Iterator[Any]:
        for position, record in enumerate(chunk.records):
            try:
                yield settle(self.fn(record))
            except Exception as error:
                raise DataError(
                    f"{scope.locate(chunk.tags[position])}: {self.name}({_name_of(self.fn)}) failed with "
                    f"{type(error).__name__}: {error}. Mend the function, or filter such records out before it."
                ) from error


def _as_record(value: Any) -> Record:
    if not isinstance(value, Mapping):
        raise TypeError(f"a record must be a dict, and it gave {type(value).__name__}")
    return dict(value)


def _as_records(values: Any) -> list[Record]:
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"it must return or yield several records, and it gave {type(values).__name__}")
    return [_as_record(value) for value in values]


@dataclass(frozen=True, eq=False)
class Map(WithFunction):
    name = "map"

    def apply(self, chunk: Records, scope: Scope) -> Records:
        return Records(chunk.tags, list(self.results(chunk, scope, _as_record)))


@dataclass(frozen=True, eq=False)
class Keep(WithFunction):
    name = "filter"

    def apply(self, chunk: Records, scope: Scope) -> Records:
        kept = np.array(list(self.results(chunk, scope, bool)))
        scope.drop(chunk.tags[~kept], f"filter:{_name_of(self.fn)}")
        return chunk.pick(np.flatnonzero(kept))


@dataclass(frozen=True, eq=False)
class FlatMap(WithFunction):
    name = "flat_map"

    def apply(self, chunk: Records, scope: Scope) -> Records:
        groups = list(self.results(chunk, scope, _as_records))
        counts = np.array([len(group) for group in groups], dtype=np.int64)
        scope.drop(chunk.tags[counts == 0], f"flat_map:{_name_of(self.fn)}")
        parents = np.repeat(np.arange(len(groups)), counts)
        tags, siblings = pick_tags(chunk.tags, parents), counts[parents]
        rank = np.arange(len(parents)) - offsets_of(counts)[parents]
        scope.count_each(tags[rank > 0], "added")
        # The children share out their parent's span, and each gets an identity of its own.
        phase = scope.lane.phase
        return Records(tags, [record for group in groups for record in group]).retag(
            due=tags["due"] + tags["span"] * ((rank + phase) / siblings - phase),
            span=tags["span"] / siblings,
            size=np.maximum(1, tags["size"] // siblings),
            group=draw(tags["group"], tags["index"]),
            index=rank,
        )
