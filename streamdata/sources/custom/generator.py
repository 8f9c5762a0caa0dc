"""`source(generate, shards=)`: a part for each shard, of unknown length."""

import inspect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import xxhash

from streamdata.sources.catalog import Catalog
from streamdata.sources.custom.snapshots import not_repeatable
from streamdata.sources.custom.yielded import Memory, Placed, YieldedFile
from streamdata.sources.formats.base import DataFile, Need, Parcel
from streamdata.support.errors import ConfigError, DataError
from streamdata.support.redaction import redact
from streamdata.support.threads import Prefetch
from streamdata.support.user_code import name_of

_ASSUMED_SHARD_BYTES = 1 << 44
_RECORDS_SIDE_BY_SIDE = 256


class _Shard(YieldedFile):
    def __init__(self, call: partial[Any], shown: str, memory: Memory, *, first: bool) -> None:
        super().__init__(shown, name_of(call.func), memory)
        self._call = call
        if not memory:
            self.try_out()
        if first:
            self._try_side_by_side()
        self.signature = memory[0] if memory else 0

    def _try_side_by_side(self) -> None:
        """Calls that share something, as after `random.seed(shard)`, would give records that depend on timing."""
        with closing(self._snapshots(self._call)) as left, closing(self._snapshots(self._call)) as right:
            alike = []
            with suppress(DataError):  # a fault in a later record waits for its turn
                for taken, again in islice(zip(left, right, strict=False), _RECORDS_SIDE_BY_SIDE):
                    alike.append(taken.digest == again.digest)
        if not all(alike):
            raise not_repeatable(f"{self._shown}, record {alike.index(False) + 1}", self._code)

    def read(self, unit: int, need: Need) -> Iterator[Parcel]:
        """On a thread of its own: lanes move between threads, which a connection such as SQLite's does not allow."""
        with closing(Prefetch(self._parcels(), 1)) as parcels:
            yield from parcels

    def _placed(self) -> Generator[Placed, None, None]:
        start = 0
        for taken in self._snapshots(self._call):
            yield start, taken.size, _ASSUMED_SHARD_BYTES, taken
            start += taken.size


class GeneratorCatalog(Catalog):
    sized = False

    def __init__(self, generate: Callable[..., Any], shards: list[Any] | None) -> None:
        self._generate, self._arguments = generate, [()] if shards is None else [(shard,) for shard in shards]
        self._names = ["the records"] if shards is None else [_name(*numbered) for numbered in enumerate(shards)]
        self._memories: defaultdict[int, Memory] = defaultdict(list)
        self._tried_out = False
        self.sizes, self.maker = np.ones(len(self._names), dtype=np.int64), name_of(generate)
        name, times = Counter(self._names).most_common(1)[0]
        if times > 1:
            shown = self.show(self._names.index(name))
            raise ConfigError(f"{shown} is listed {times} times. List it once; to repeat data, use multiply.")
        try:
            inspect.signature(generate).bind(*self._arguments[0])
        except TypeError as error:
            raise ConfigError(
                f"source: {self.maker} is called with each of shards=[...] or, without those, with nothing ({error}). "
                "Give it one argument and list the shards; bind others with functools.partial."
            ) from None
        except ValueError:  # a built-in function may not say what it takes
            pass

    def open(self, part: int) -> DataFile:
        call = partial(self._generate, *self._arguments[part])
        shard = _Shard(call, self.show(part), self._memories[part], first=not self._tried_out)
        self._tried_out = True
        return shard

    def show(self, part: int) -> str:
        arguments = self._arguments[part]
        return f"shard {redact(repr(arguments[0])):.200}" if arguments else f"{self.maker}()"

    def name(self, part: int) -> str:
        return self._names[part]

    def home(self, part: int, name: str) -> str:
        """Many sources may have one function and the shards 0, 1 and 2."""
        return str(self.open(0).signature)

    def identity(self) -> str:
        names = xxhash.xxh64_hexdigest("\n".join(self._names).encode())
        return f"{len(self._names)} shard(s) of {self.maker}, names {names}, first records {self.open(0).signature:08x}"


def _name(number: int, shard: Any) -> str:
    """By its value, so that use follows a shard when others come or go. A state keeps it, so a long one is hashed."""
    try:
        written = msgspec.json.encode(shard, enc_hook=_plain_form, order="deterministic").decode()
    except (TypeError, ValueError):
        return f"shard number {number}"
    return f"shard {written if re.fullmatch(r'[^/:@=]{,40}', written) else xxhash.xxh64_hexdigest(written.encode())}"


def _plain_form(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | slice):
        return value.start, value.stop, value.step
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError
