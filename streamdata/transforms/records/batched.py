"""The stages that give many records at a time to a user's function, as a dict of lists.

A batch is always the lane's next `batch_size` records, however its input is cut into chunks, and a resume starts at a
batch's beginning. So even a result that is rounded differently in other company is the same on every layout.
"""

import copy
import math
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from streamdata.core.chunks import Record, Records, join
from streamdata.core.cursor import Scope
from streamdata.core.stage import Anchor, Output
from streamdata.support.errors import DataError
from streamdata.support.processes import PerProcess
from streamdata.support.user_code import name_of
from streamdata.transforms.records.functions import Keep, Map, WithFunction

BATCH_SIZE = 256
_ROUNDING = {"rel_tol": 1e-3, "abs_tol": 1e-4}

Batch = dict[str, list[Any]]

# Lanes run on threads, and a model's tokenizer fails when two of them use it at once.
_one_call_at_a_time = PerProcess(threading.RLock)


class _OtherCountError(ValueError):
    def __init__(self, given: int, count: int) -> None:
        super().__init__(f"it gave {given} value(s) for {count} record(s)")


@dataclass(frozen=True, eq=False)
class Batched(WithFunction):
    batch_size: int
    _passed_check: list[bool] = field(default_factory=list, init=False)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"batched": True, "batch_size": self.batch_size}

    @abstractmethod
    def results_for(self, batch: Batch, records: list[Record]) -> list[Any]:
        """Calls the function, and gives its result for each of the records that the batch was made of."""

    def run(self, scope: Scope, state: None) -> Output[None, Records]:
        with scope.open("input", self.input, replace(scope.lane, columns=None)) as source:
            yield Anchor(None)
            while source.peek() is not None:
                yield Anchor(None)
                parts: list[Records] = []
                while (room := self.batch_size - sum(map(len, parts))) and (part := source.next(room)) is not None:
                    parts.append(part)
                yield from self.up_to_fault(join(parts), scope)

    def up_to_fault(self, chunk: Records, scope: Scope) -> Iterator[Records]:
        names = list(dict.fromkeys(name for record in chunk.records for name in record))
        with _one_call_at_a_time.get():
            singly = None if self._passed_check or len(chunk) < 2 else self._one_by_one(chunk, names, scope)
            try:
                results = self.results_for(_as_batch(records := list(chunk.records), names), records)
            except Exception as error:
                if singly is None:
                    self._one_by_one(chunk, names, scope)  # to name the record
                raise self.failure(f"{scope.locate(chunk.tags[0])}, and its batch", error) from error
            if singly is not None:
                self._require_alike(results, singly, chunk, scope)
        yield self.with_results(chunk, results, scope)

    def _one_by_one(self, chunk: Records, names: list[str], scope: Scope) -> list[Any]:
        """On copies, as the function may edit what it is given."""
        results = []
        for tag, record in zip(chunk.tags, chunk.records, strict=True):
            try:
                records = [copy.deepcopy(record)]
                results += self.results_for(_as_batch(records, names), records)
            except Exception as error:
                raise self.failure(scope.locate(tag), error) from error
        return results

    def _require_alike(self, together: list[Any], singly: list[Any], chunk: Records, scope: Scope) -> None:
        for tag, in_batch, alone in zip(chunk.tags, together, singly, strict=True):
            if difference := _difference(in_batch, alone):
                raise DataError(
                    f"{scope.locate(tag)}: {self.name}({name_of(self.fn)}) gives {difference}, so the rows would "
                    "depend on how records fall into batches. Make each result depend on its record alone. For a "
                    "model, pass the attention mask, call eval(), and compute in float32."
                )
        self._passed_check.append(True)

    def failure(self, place: str, error: Exception) -> DataError:
        if not isinstance(error, _OtherCountError):
            return super().failure(place, error)
        return DataError(
            f"{place}: {self.name}({name_of(self.fn)}) must give one value for each record of a batch, and {error}. "
            "To change the number of records, use flat_map."
        )


@dataclass(frozen=True, eq=False)
class BatchedMap(Batched, Map):
    def results_for(self, batch: Batch, records: list[Record]) -> list[Record]:
        given = set(batch)
        if not isinstance(result := self.fn(batch), Mapping):
            raise TypeError(f"it must return a dict of lists, and it gave {type(result).__name__}")
        columns = {name: _listed(values, len(records)) for name, values in {**batch, **result}.items()}
        return [
            # A column that the record lacked was filled in only for the batch.
            {name: v[i] for name, v in columns.items() if v[i] is not None or name in record or name not in given}
            for i, record in enumerate(records)
        ]


@dataclass(frozen=True, eq=False)
class BatchedKeep(Batched, Keep):
    def results_for(self, batch: Batch, records: list[Record]) -> list[bool]:
        verdicts = _listed(self.fn(batch), len(records))
        if wrong := [verdict for verdict in verdicts if isinstance(verdict, list)]:
            raise TypeError(f"it must give true or false for each record, and it gave {wrong[0]!r:.60}")
        return list(map(bool, verdicts))


def _as_batch(records: list[Record], names: list[str]) -> Batch:
    return {name: [record.get(name) for record in records] for name in names}


def _listed(values: Any, count: int) -> list[Any]:
    """Arrays and tensors become plain values."""
    values = _plain(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
        raise TypeError(f"it must give a list with a value for each of {count} record(s), and it gave {values!r:.60}")
    if len(values) != count:
        raise _OtherCountError(len(values), count)
    return list(map(_plain, values))  # type: ignore[call-overload]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _difference(in_batch: Any, alone: Any, path: str = "") -> str | None:
    """In words, if there is one beyond rounding."""
    in_batch, alone = _plain(in_batch), _plain(alone)
    if isinstance(in_batch, dict) and isinstance(alone, dict):
        pairs = [(in_batch.get(key), alone.get(key), f"{path}.{key}") for key in in_batch | alone]
    elif isinstance(in_batch, list | tuple) and isinstance(alone, list | tuple) and len(in_batch) == len(alone):
        pairs = [(*pair, f"{path}.{index}") for index, pair in enumerate(zip(in_batch, alone, strict=True))]
    else:
        if isinstance(in_batch, float) and isinstance(alone, float):
            alike = math.isclose(in_batch, alone, **_ROUNDING) or (math.isnan(in_batch) and math.isnan(alone))
        else:  # a copy of an object that cannot be compared differs from it
            alike = in_batch == alone or (type(in_batch) is type(alone) and in_batch.__eq__(alone) is NotImplemented)
        name = f"'{path[1:]}' as " if path else ""
        return None if alike else f"{name}{in_batch!r:.60} in a batch and {alone!r:.60} for the record alone"
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)
