"""The Jinja that `format` renders: sandboxed, repeatable, and strict about values that are missing or null."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, wraps
from typing import Any

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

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


RENDER_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError, re.error)

# These would turn a null into the word "None".
_TEXT_FILTERS = "capitalize center e escape format lower replace string title trim upper urlencode wordcount"


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `meta.items` means the key of that name, not the dictionary's method.
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if value is None:
        raise jinja2.UndefinedError("a value is null or NaN (write `{{ name or '' }}` if that is allowed)")
    if not isinstance(value, jinja2.Undefined) and (callable(value) or isinstance(value, Iterator)):
        # Its text would hold a memory address, which differs from run to run.
        raise TypeError("a function or a lazy sequence cannot be printed (call it, or add `| join`)")
    return value


def nan_as_null(value: Any) -> Any:
    """pandas writes NaN where a value is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: nan_as_null(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(nan_as_null, value))
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def _refusing_nulls(function: Callable[..., Any]) -> Callable[..., Any]:
    position = int(hasattr(function, "jinja_pass_arg"))  # some filters are handed their context first

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        _printable(arguments[position])
        return function(*arguments, **keywords)

    return checked


def _join(values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    items = values if attribute is None else map(jinja2.filters.make_attrgetter(_environment(), attribute), values)
    return d.join(str(_printable(item)) for item in items)


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)  # Jinja's own escapes for HTML


def _regex_replace(text: Any, pattern: str, replacement: str = "") -> str:
    return re.sub(pattern, replacement, str(text))


def _regex_groups(text: Any, pattern: str) -> tuple[str, ...]:
    if (found := re.search(pattern, str(text))) is None:
        raise ValueError(f"{text!r:.60} does not match {pattern!r}")
    return found.groups("")


@cache
def _environment() -> jinja2.Environment:
    environment = _Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable)
    text_filters: dict[str, Callable[..., Any]] = {
        **{name: environment.filters[name] for name in _TEXT_FILTERS.split()},
        "particle": particle,
        "with_particle": with_particle,
        "regex_replace": _regex_replace,
        "regex_groups": _regex_groups,
    }
    environment.filters |= {name: _refusing_nulls(function) for name, function in text_filters.items()}
    environment.filters |= {"join": _join, "tojson": _to_json}
    del environment.filters["random"], environment.globals["lipsum"]  # they would break the one stream
    return environment


@lru_cache(maxsize=256)
def compiled(source: str) -> jinja2.Template:
    tree = _environment().parse(source)
    for joined in list(tree.find_all(nodes.Concat)):  # `a ~ b` must refuse a null too
        joined.nodes = [nodes.Filter(part, "string", [], [], None, None, lineno=part.lineno) for part in joined.nodes]
    tree.set_environment(_environment())
    return _environment().from_string(tree)


@lru_cache(maxsize=256)
def names_in(source: str) -> frozenset[str]:
    """Every name that the template reads. Jinja's own analysis leaves out columns called `range` or `namespace`."""
    return frozenset(name.name for name in _environment().parse(source).find_all(nodes.Name) if name.ctx == "load")
