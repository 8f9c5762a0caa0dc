"""Takes a record from the user's code: a copy that later stages may edit, and a digest to know it again by."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from streamdata.sources.formats.base import Decoded, Fault
from streamdata.support.errors import DataError

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_UNKNOWN_BYTES = 4096


class Snapshot(NamedTuple):
    record: Any  # a fault, if the code gave something else
    size: int
    digest: int


def snapshot(value: Any) -> Snapshot:
    if type(value) is not dict and not isinstance(value, Mapping):
        message = f'a record must be a dict, and this is {type(value).__name__}. Give it as {{"text": ...}}.'
        return Snapshot(Fault("not_an_object", message), 1, 0)
    record = _copied(value if type(value) is dict else dict(value))
    try:
        content = _encoder.encode(record)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as keys that cannot be sorted
        return Snapshot(record, _UNKNOWN_BYTES, xxhash.xxh32_intdigest(_plain_columns(record)))
    return Snapshot(record, len(content), xxhash.xxh32_intdigest(content))


def decoded(records: list[Any]) -> Decoded:
    return Decoded(records, {position: value for position, value in enumerate(records) if type(value) is Fault})


def failure(place: str, code: str, error: Exception) -> DataError:
    return DataError(
        f"{place}: {code} failed with {type(error).__name__}: {error}. Mend it, or the data that it reads."
    )


def not_repeatable(place: str, code: str) -> DataError:
    return DataError(
        f"{place}: {code} gave other records when it was read again. Lanes, epochs and resumes all read again, so it "
        "must give the same records in the same order each time, also while other calls run beside it. Draw from a "
        "random.Random(seed) of its own and not the global one, sort what has no order, and leave its data unchanged."
    )


def _copied(value: Any) -> Any:
    """As `deepcopy`, which is ten times slower for plain data."""
    if type(value) is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: item if type(item) in _IMMUTABLE else _copied(item) for key, item in value.items()}
    if type(value) is list:
        return value.copy() if _IMMUTABLE.issuperset(map(type, value)) else list(map(_copied, value))
    if hasattr(value, "detach"):  # `deepcopy` of a tensor's row would copy the whole tensor
        return value.detach().clone()
    return copy.deepcopy(value)


def _content_of(value: Any) -> Any:
    """Arrays, tensors and images count by their numbers. Other objects may show an address, so only their type does."""
    if not hasattr(value, "__array__") and not hasattr(value, "__array_interface__"):
        return type(value).__name__
    array = np.asarray(value)
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _plain_columns(record: dict[Any, Any]) -> bytes:
    return ascii([value for value in record.values() if type(value) in _IMMUTABLE]).encode()


_encoder = msgspec.msgpack.Encoder(enc_hook=_content_of, order="deterministic")
