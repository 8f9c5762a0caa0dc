"""Many sequences held as one flat array with offsets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Indices = NDArray[np.int64]
Ids = NDArray[np.int32]


def offsets_of(lengths: ArrayLike) -> Indices:
    """Where each of these lengths starts when they are laid end to end, and where the last one ends."""
    sizes = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def splice(pieces: Sequence[memoryview], dtype: DTypeLike = np.int32) -> NDArray[Any]:
    """Many short pieces end to end. `np.concatenate` would give up the GIL for each, and wait to get it back."""
    return np.frombuffer(bytearray().join(pieces), dtype)


def view_of(ids: ArrayLike, dtype: DTypeLike = np.int32) -> memoryview:
    return np.ascontiguousarray(ids, dtype).data


def gather(flat: NDArray[Any], starts: Indices, stops: Indices) -> NDArray[Any]:
    """The slices `flat[start:stop]`, end to end."""
    view = view_of(flat, flat.dtype)
    return splice([view[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)], flat.dtype)
