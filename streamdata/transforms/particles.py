"""Korean particles, whose form depends on whether the word before them ends in a consonant."""

import re

_PAIRS = (("은", "는"), ("이", "가"), ("을", "를"), ("과", "와"), ("으로", "로"), ("이란", "란"), ("이다", "다"))
_FIRST_SYLLABLE, _LAST_SYLLABLE, _FINALS, _RIEUL = 0xAC00, 0xD7A3, 28, 8

# Digits and capital letters are read aloud as these syllables end.
_READ_AS = dict(zip("0123456789LMNR", "영일이삼사오육칠팔구엘엠엔알", strict=True))


def particle(word: object, forms: str) -> str:
    """The form of a particle that follows `word`. `forms` is either form, or both as in `은/는`."""
    pair = next((pair for pair in _PAIRS if set(forms.split("/")) <= set(pair)), None)
    if pair is None:
        raise ValueError(f"'{forms}' is not a known particle; use one of {', '.join(map('/'.join, _PAIRS))}")
    final = _final_consonant(str(word))
    return pair[0] if final and not (final == _RIEUL and pair[1] == "로") else pair[1]


def with_particle(word: object, forms: str) -> str:
    return f"{word}{particle(word, forms)}"


def _final_consonant(word: str) -> int:
    # A gloss in brackets is not read aloud: 고혈압(Hypertension)은.
    spoken = re.sub(r"(?<=\S)\s*\((?:[^()]|\([^()]*\))*\)\s*$", "", word).rstrip(" .,!?'\"\u2019\u201d)]}")
    last = _READ_AS.get(spoken[-1:], spoken[-1:])
    if last and _FIRST_SYLLABLE <= ord(last) <= _LAST_SYLLABLE:
        return (ord(last) - _FIRST_SYLLABLE) % _FINALS
    if re.search(r"(l|[^aeiou]le)$", spoken):
        return _RIEUL
    return int(re.search(r"(m|n|ng|[aeiou]ck)$", spoken) is not None)
