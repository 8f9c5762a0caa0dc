"""Text as it is compared: its letters and digits in one case, and the places where words start.

This decides rows, so it takes nothing from Python's Unicode tables that a later version may change. The classes of
characters are in `characters.txt`. Only characters of Unicode 14 are folded, and Unicode never changes how they fold.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np

from streamdata.core.ragged import Indices, offsets_of

_SPACE = ord(" ")
_ATTACH = "\ue000"  # takes back the space before it; in a text, this character is itself a space
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f][^a-zA-Z]*")
_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() else _SPACE for byte in range(256)).lower()


class Words(NamedTuple):
    """Texts end to end. Word `w` is `letters[starts[w]:starts[w + 1]]`, and text `t` starts at word `bounds[t]`."""

    letters: bytes  # UTF-8
    starts: Indices
    bounds: Indices

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        spaced = list(map(_spaced, texts))
        joined = b" ".join([b"", *spaced, b""])
        is_letter = np.frombuffer(joined, np.uint8) != _SPACE
        edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])
        bounds = np.searchsorted(edges[::2], offsets_of([len(text) + 1 for text in spaced]))
        return cls(joined.translate(None, b" "), offsets_of(edges[1::2] - edges[::2]), bounds)


def characters_of(text: str, start: int, stop: int) -> tuple[int, int]:
    """Where the letters `start:stop` of this text are written."""

    def letters_before(position: int) -> int:
        return len(_spaced(text[:position]).translate(None, b" "))

    first, last = (bisect_right(range(len(text) + 1), edge, key=letters_before) for edge in (start, stop - 1))
    return first - 1, last


def _spaced(text: str) -> bytes:
    """The folded words, with spaces between them."""
    if text.isascii():
        return text.encode().translate(_ASCII, b"'")
    folded = _BEYOND_ASCII.sub(lambda run: run[0].translate(_FOLDED), text)
    folded = folded.replace(f" {_ATTACH}", "").replace(_ATTACH, "")
    # Turkish has two letters i, whose cases pair up in another way than elsewhere.
    return folded.encode().translate(_ASCII, b"'").replace("i\u0307".encode(), b"i")


class _Folding(dict[int, str]):
    """What stands for each code point, worked out when it is first met."""

    def __missing__(self, point: int) -> str:
        parts = "i" if point == ord("ı") else chr(point)
        if _is("folded", parts):
            for _ in range(2):  # folding may bring up a character that decomposes, and the other way round
                parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", parts).casefold())
        if _is("separating", parts[0]) and all(_is("marks", part) for part in parts[1:]):
            parts = " "  # an accent on its own
        self[point] = "".join(map(_written, parts))
        return self[point]


_FOLDED = _Folding()


def _written(character: str) -> str:
    if _is("ignored", character):
        return ""
    if _is("separating", character):
        return " "
    if _is("unspaced", character):
        return f"{_ATTACH if _is('marks', character) else ' '}{character} "
    return character


def _is(kind: str, character: str) -> bool:
    return bisect_right(_classes()[kind], ord(character)) % 2 == 1


@cache
def _classes() -> dict[str, list[int]]:
    """For each class, the code points at which it begins and ends in turn."""
    classes = {}
    for section in resources.files(__package__).joinpath("characters.txt").read_text().split("\n[")[1:]:
        spans = (span.split("-") for span in section.partition("\n")[2].split())
        classes[section.partition("]")[0]] = [edge for a, b in spans for edge in (int(a, 16), int(b, 16) + 1)]
    return classes
