"""A shard or a file whose records the user's function yields, one after another."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import xxhash

from streamdata.core.ragged import Indices
from streamdata.sources.custom.snapshots import Snapshot, decoded, failure, not_repeatable, snapshot
from streamdata.sources.formats.base import PARCEL_BYTES, DataFile, Decoded, Need, Parcel, UnreadableError, take_out
from streamdata.support.errors import DataError

_PARCEL_RECORDS = 256

Placed = tuple[int, int, int, Snapshot]  # its start, size and the unit's total, as a parcel has them


Memory = list[int]  # a digest of each parcel that a part has given in this process; it outlives the opened part


class YieldedFile(DataFile):
    def __init__(self, shown: str, code: str, memory: Memory) -> None:
        self.weights, self._shown, self._code, self._memory = [1], shown, code, memory

    @abstractmethod
    def _placed(self) -> Generator[Placed, None, None]:
        """The records, from a new call of the function."""

    def schema(self, unit: int) -> Any:
        return None

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        return self._parcels()

    def _parcels(self) -> Generator[Parcel, None, None]:
        """Each parcel is compared with an earlier reading before it is given. So they are cut alike for any need."""
        group: list[Placed] = []
        number = before = held = 0
        with closing(self._placed()) as records:
            try:
                for placed in records:
                    group.append(placed)
                    if (held := held + placed[3].size) >= PARCEL_BYTES or len(group) == _PARCEL_RECORDS:
                        self._compare(number, before, group)
                        number, before, held = number + 1, before + len(group), 0
                        yield _parcel(group, before)
            except (DataError, UnreadableError):
                yield _parcel(group, before + len(group))  # the records before a fault are still delivered
                raise
        self._compare(number, before, group)
        yield _parcel(group, before + len(group))

    def try_out(self) -> None:
        """Reads the first parcel, so that code which is random is noticed before any of its records is used."""
        with closing(self._parcels()) as parcels:
            if not len(next(parcels).starts):
                next(parcels, None)  # raises a fault in the first record; one in a later record waits for its turn

    def _snapshots(self, call: partial[Any]) -> Generator[Snapshot, None, None]:
        number, records = 1, None
        try:
            given = call()
            if given is None or isinstance(given, Mapping | str | bytes):
                raise TypeError(f"it must yield records, and it returned {type(given).__name__}")
            for value in (records := iter(given)):
                yield snapshot(value)
                number += 1
        except Exception as error:
            raise failure(f"{self._shown}, record {number}", self._code, error) from error
        finally:
            if isinstance(records, Generator):
                records.close()

    def _compare(self, number: int, before: int, group: list[Placed]) -> None:
        digest = xxhash.xxh32_intdigest(np.array([placed[3].digest for placed in group], dtype="<u4").tobytes())
        known = self._memory
        if number >= len(known):
            known[number : number + 1] = [digest]  # not appended, as another lane may be doing the same
        elif known[number] != digest:
            group.clear()
            raise not_repeatable(f"{self._shown}, at or after record {before + 1}", self._code)


def _parcel(group: list[Placed], stop: int) -> Parcel:
    """Empties the group, whose last record has the number `stop`."""
    starts, sizes = (np.array([placed[i] for placed in group], dtype=np.int64) for i in range(2))
    total, records = group[0][2] if group else 1, [placed[3].record for placed in group]
    group.clear()
    return Parcel(starts, sizes, total, -np.arange(stop - len(records) + 1, stop + 1), partial(_decode, records))


def _decode(records: list[Any], wanted: Indices) -> Decoded:
    return decoded(take_out(records, wanted))
