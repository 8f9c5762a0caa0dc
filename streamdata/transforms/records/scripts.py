"""Writing systems as fixed ranges of code points, since Unicode's own tables change with Python's version."""

import re
from functools import cache
from typing import Literal

import numpy as np

Script = Literal[
    "hangul", "latin", "han", "hiragana", "katakana", "kana", "japanese", "cyrillic", "greek", "arabic", "hebrew",
    "devanagari", "bengali", "tamil", "telugu", "thai", "armenian", "georgian", "ethiopic",
]  # fmt: skip

_HAN = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF))
_HIRAGANA = ((0x3040, 0x309F),)
_KATAKANA = ((0x30A0, 0x30FF), (0xFF66, 0xFF9F))
_RANGES: dict[str, tuple[tuple[int, int], ...]] = {
    "hangul": ((0xAC00, 0xD7AF),),  # whole syllables; loose jamo do not count
    "latin": ((0x41, 0x5A), (0x61, 0x7A), (0xC0, 0xD6), (0xD8, 0xF6), (0xF8, 0x24F), (0x1E00, 0x1EFF)),
    "han": _HAN,
    "hiragana": _HIRAGANA,
    "katakana": _KATAKANA,
    "kana": _HIRAGANA + _KATAKANA,
    "japanese": _HIRAGANA + _KATAKANA + _HAN,
    "cyrillic": ((0x400, 0x52F),),
    "greek": ((0x370, 0x3FF), (0x1F00, 0x1FFF)),
    "arabic": ((0x600, 0x6FF), (0x750, 0x77F), (0x8A0, 0x8FF), (0xFB50, 0xFDFF), (0xFE70, 0xFEFC)),
    "hebrew": ((0x590, 0x5FF),),
    "devanagari": ((0x900, 0x97F),),
    "bengali": ((0x980, 0x9FF),),
    "tamil": ((0xB80, 0xBFF),),
    "telugu": ((0xC00, 0xC7F),),
    "thai": ((0xE00, 0xE7F),),
    "armenian": ((0x530, 0x58F),),
    "georgian": ((0x10A0, 0x10FF),),
    "ethiopic": ((0x1200, 0x139F),),
}


def share_of_script(text: str, script: str) -> float:
    if not text or (script != "latin" and text.isascii()):
        return 0.0
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
    return sum(np.count_nonzero(points - np.uint32(low) <= high - low) for low, high in _RANGES[script]) / len(text)


@cache
def translation_pattern(first: str, second: str) -> re.Pattern[str]:
    """A word of one script followed by a bracket in the other, in either order: `고혈압(Hypertension)`."""

    def pair(outer: str, inner: str) -> str:
        outside, inside = ("".join(f"{chr(a)}-{chr(b)}" for a, b in _RANGES[name]) for name in (outer, inner))
        word = f"[{outside}](?: ?[0-9A-Z]{{1,4}})? ?"  # a code may follow it, as in 비타민 B12
        return f"{word}[(\uff08](?=[^()\uff08\uff09]{{0,200}}[)\uff09])[^(){outside}\uff09]*?[{inside}]"

    return re.compile(f"{pair(first, second)}|{pair(second, first)}")
