"""Braces in a path, expanded as the shell does: `{web,books}`, `{000..127}`, `{0..90..10}` and `{a..f}`."""

import re
from collections.abc import Iterator
from itertools import pairwise

from streamdata.support.errors import ConfigError

MAX_PATHS = 100_000
MAX_BRACES = 32  # pairs in one path

_MARK = re.compile(r"\\[{},]|[{},]")
_RANGE = re.compile(r"(?:(-?\d{1,18})\.\.(-?\d{1,18})|([a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]))(?:\.\.-?(\d{1,18}))?", re.ASCII)


def expand_braces(path: str) -> list[str]:
    """In the order written. A backslash before a brace or a comma makes it an ordinary character."""
    if path.count("{") > MAX_BRACES:
        raise ConfigError(f"{path} has more braces than the limit of {MAX_BRACES}. Give a list of paths.")
    paths: list[str] = []
    for expanded in _expansions(path):
        if len(paths) == MAX_PATHS:
            raise ConfigError(
                f"{path} stands for more paths than the limit of {MAX_PATHS:,}. Give a folder, a pattern or a list."
            )
        paths.append(re.sub(r"\\([{},])", r"\1", expanded))
    return paths


def _expansions(path: str) -> Iterator[str]:
    for start, *commas, stop in sorted(_pairs_of_braces(path)):
        if commas or _RANGE.fullmatch(path, start + 1, stop):
            listed = (path[before + 1 : after] for before, after in pairwise([start, *commas, stop]))
            for choice in listed if commas else _range(path[start + 1 : stop]):
                yield from (path[:start] + rest for rest in _expansions(choice + path[stop + 1 :]))
            return
    yield path


def _pairs_of_braces(path: str) -> Iterator[list[int]]:
    """For each pair, the positions of its braces and of the commas between them."""
    opened: list[list[int]] = []
    for mark in _MARK.finditer(path):
        if mark[0] == "{":
            opened.append([mark.start()])
        elif mark[0] == "," and opened:
            opened[-1].append(mark.start())
        elif mark[0] == "}" and opened:
            yield [*opened.pop(), mark.start()]


def _range(written: str) -> Iterator[str]:
    first, last, *steps = written.split("..")
    start, end = map(ord if first.isalpha() else int, (first, last))
    step = max(1, abs(int(steps[0]))) if steps else 1
    numbers = range(start, end + 1, step) if start <= end else range(start, end - 1, -step)
    width = max(len(first), len(last)) if re.match(r"-?0\d", first) or re.match(r"-?0\d", last) else 1
    return (chr(number) if first.isalpha() else f"{number:0{width}}" for number in numbers)
