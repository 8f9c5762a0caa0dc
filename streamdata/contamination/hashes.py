"""Hashes of many spans of letters at once, and a set of them that takes a few bits for each."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from streamdata.core.ragged import Indices

Hashes = NDArray[np.uint64]

_BASE = 0x9E3779B97F4A7C15
_BITS_FOR_EACH = 16


@cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    forward, backward = (np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return forward * np.uint64(_BASE), backward


class SpanHashes:
    """Polynomial hashes modulo 2**64, from running sums. Only their high bits are well mixed."""

    def __init__(self, letters: bytes | bytearray, start: int, stop: int) -> None:
        window = np.frombuffer(letters, np.uint8)[start:stop]
        forward, self._backward = _powers(len(window).bit_length())
        self._start, self._sums = start, np.zeros(len(window) + 1, np.uint64)
        np.multiply(forward[: len(window)], window, out=self._sums[1:])
        self._sums.cumsum(out=self._sums)

    def of(self, starts: Indices, stops: Indices) -> Hashes:
        """A span that reaches past the window is cut there."""
        starts = starts - self._start
        hashes: Hashes = self._sums.take(stops - self._start, mode="clip") - self._sums.take(starts)
        hashes *= self._backward.take(starts)
        return hashes


class Sieve:
    """Lets through every hash that was added, and about one in twenty of the others."""

    def __init__(self, count: int) -> None:
        bits = max(16, (count * _BITS_FOR_EACH).bit_length())
        self._shift, self._bytes = np.uint64(64 - bits), np.zeros(1 << (bits - 3), np.uint8)

    def _places(self, hashes: Hashes) -> tuple[Indices, NDArray[np.uint8]]:
        places = (hashes >> self._shift).view(np.int64)
        return places >> 3, np.left_shift(np.uint8(1), places.astype(np.uint8) & 7, dtype=np.uint8)

    def add(self, hashes: Hashes) -> None:
        np.bitwise_or.at(self._bytes, *self._places(hashes))

    def passing(self, hashes: Hashes) -> Indices:
        places, bits = self._places(hashes)
        return np.flatnonzero((self._bytes.take(places) & bits).astype(bool))
