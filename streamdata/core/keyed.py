"""Randomness as a pure function of a key and a counter.

Row order is a stored format, so it cannot rest on NumPy's generators, `random` or `hash()`, which change between
versions or processes. Nothing in this file may ever change its results.
"""

import hashlib
import json
import unicodedata

import numpy as np
from numpy.typing import ArrayLike, NDArray

POINTS = 1 << 32
_GOLDEN_STEP = 2654435769  # 0.618... of POINTS
_STRATUM = 10


def make_key(*parts: object) -> int:
    """A 64-bit key from JSON values. Names that look the same give the same key, however their accents are stored."""
    text = json.dumps(parts, separators=(",", ":"))
    if "\\u" in text:
        composed = json.loads(unicodedata.normalize("NFC", json.dumps(parts, ensure_ascii=False)))
        text = json.dumps(composed, separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def draw(key: int | NDArray[np.uint64], counters: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each counter: SplitMix64 started at `key`. A result may serve as a further key."""
    bits = np.array(counters, dtype=np.uint64, ndmin=1)
    bits += np.uint64(1)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits = bits + np.asarray(key, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def permutation(key: int, size: int) -> NDArray[np.int64]:
    return np.argsort(draw(key, np.arange(size)), kind="stable")


def golden_points(counters: ArrayLike) -> NDArray[np.int64]:
    """`frac(i * 0.618... + 0.5)` out of POINTS: any run of counters covers the circle evenly."""
    points = np.array(counters, dtype=np.uint64, ndmin=1) * np.uint64(_GOLDEN_STEP) + np.uint64(POINTS // 2)
    return (points % np.uint64(POINTS)).astype(np.int64)


def stratified(keys: NDArray[np.uint64], counters: NDArray[np.int64]) -> NDArray[np.float64]:
    """Random numbers in [0, 1) of which every ten in a row fall one in each tenth, so a seeded half is a half."""
    stratum, place = np.divmod(counters, _STRATUM)
    lots = draw(keys[:, None], stratum[:, None] * _STRATUM + np.arange(_STRATUM))
    drawn = lots[np.arange(len(place)), place]
    rank = (lots < drawn[:, None]).sum(axis=1)
    jitter = (golden_points(stratum) + (keys >> np.uint64(32)).astype(np.int64)) % POINTS / POINTS
    return np.asarray((rank + jitter) / _STRATUM, dtype=np.float64)
