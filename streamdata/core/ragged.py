"""Many sequences held as one flat array with offsets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Indices = NDArray[np.int64]
Ids = NDArray[np.int32]

SHORT = 96  # below this mean length, index arrays cost less than a slice for each sequence


def offsets_of(lengths: ArrayLike) -> Indices:
    """Where each of these lengths starts when they are laid end to end, and where the last one ends."""
    sizes = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def packed_numbers(numbers: ArrayLike) -> bytes:
    """Whole numbers in the narrowest type that holds them, after a byte that gives its width."""
    array = np.asarray(numbers, dtype=np.int64)
    if not array.size:
        return b""
    width = next(width for width in (1, 2, 4, 8) if (array.astype(f"i{width}") == array).all())
    return bytes([width]) + array.astype(f"<i{width}").tobytes()


def unpacked_numbers(data: bytes) -> Indices:
    return np.frombuffer(data[1:], f"<i{data[0] if data else 1}").astype(np.int64)


def splice(pieces: Sequence[memoryview], dtype: DTypeLike = np.int32) -> NDArray[Any]:
    """Many short pieces end to end. `np.concatenate` would give up the GIL for each, and wait to get it back."""
    return np.frombuffer(bytearray().join(pieces), dtype)


def view_of(ids: ArrayLike, dtype: DTypeLike = np.int32) -> memoryview:
    return np.ascontiguousarray(ids, dtype).data


def gather(flat: NDArray[Any], starts: Indices, stops: Indices) -> NDArray[Any]:
    """The slices `flat[start:stop]`, end to end."""
    if (edges := offsets_of(stops - starts))[-1] < SHORT * len(starts):
        return np.asarray(flat.take(np.repeat(starts - edges[:-1], stops - starts) + np.arange(edges[-1])))
    view = view_of(flat, flat.dtype)
    return splice([view[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)], flat.dtype)


def inserted(ids: Ids, places: Indices, tokens: Sequence[int]) -> Ids:
    """`ids` with `tokens` before each of these places, which are in order."""
    if len(ids) < SHORT * len(places):
        added = (places + len(tokens) * np.arange(len(places)))[:, None] + np.arange(len(tokens))
        result, kept = np.empty(len(ids) + added.size, np.int32), np.ones(len(ids) + added.size, dtype=bool)
        result[added], kept[added] = tokens, False
        result[kept] = ids
        return result
    view, cuts = view_of(ids), [0, *places.tolist(), len(ids)]
    parts = [view_of(tokens)] * (2 * len(cuts) - 3)
    parts[::2] = [view[start:stop] for start, stop in pairwise(cuts)]
    return splice(parts)
