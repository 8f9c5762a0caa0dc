"""Finds text in which a short period repeats many times in a row."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from streamdata.core.ragged import offsets_of

LONGEST_PERIOD = 100  # characters; a dozen words or so

# Indents and ruled lines are runs of one of these. Tokenizers take many at a time, so eight count as one period.
_RULING = frozenset(" \t\xa0-=_*#~./^%+─━═")
_RULING_WIDTH = 8
_SEPARATING = frozenset(" \t\n")
_SAMPLES = 8


def repeating(texts: list[str], times: int) -> NDArray[np.bool_]:
    """For each text, whether some period stands in it `times` times in a row."""
    found = np.zeros(len(texts), dtype=bool)
    points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
    edges = offsets_of(list(map(len, texts))).tolist()
    for period in range(1, min(LONGEST_PERIOD, (max(map(len, texts), default=0) + 1) // times) + 1):
        # Over this stretch each character equals the one a period later, so a few samples rule out nearly all text.
        stretch = max(1, (times - 1) * period - 1)
        samples = min(_SAMPLES, stretch)
        stride, place = stretch // samples, 0
        equal = (points[:-period:stride] == points[period::stride]).tobytes()
        while (place := equal.find(b"\1" * samples, place)) >= 0:
            text = bisect_right(edges, place * stride) - 1
            found[text] = found[text] or _repeats(texts[text], points[edges[text] : edges[text + 1]], period, times)
            place = -(-edges[text + 1] // stride)
    return found


def _repeats(text: str, points: NDArray[np.uint32], period: int, times: int) -> bool:
    edges = np.flatnonzero(np.diff(points[:-period] == points[period:], prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2] + period
    long_enough = stops - starts >= times * period - 1
    for start, stop in zip(starts[long_enough].tolist(), stops[long_enough].tolist(), strict=True):
        unit = set(text[start : start + period])
        if len(unit) == 1:
            if stop - start >= times * (_RULING_WIDTH if unit <= _RULING else 1):
                return True
        # The last of a row of words or lines need not be followed by its space.
        elif stop - start >= times * period or text[stop - period] in _SEPARATING:
            return True
    return False
