"""Lets `datasets` apply its patterns to names that are already listed, so that it asks no store."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import fsspec
from datasets.data_files import get_data_patterns, resolve_pattern
from fsspec.utils import glob_translate


class _Names(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Each list in `lent`, as `streamdata-names://NUMBER/NAME`."""

    protocol = "streamdata-names"
    lent: ClassVar[dict[str, list[str]]] = {}

    def glob(self, path: str, **_: Any) -> dict[str, Any]:
        number, _slash, pattern = self._strip_protocol(path).partition("/")
        matches = re.compile(glob_translate(pattern)).match
        return {f"{number}/{name}": {"type": "file"} for name in filter(matches, self.lent[number])}


fsspec.register_implementation(_Names.protocol, _Names, clobber=True)


@contextmanager
def _as_folder(names: Iterable[str]) -> Iterator[str]:
    listed = sorted(names)
    _Names.lent[number := str(id(listed))] = listed
    try:
        yield f"{_Names.protocol}://{number}"
    finally:
        del _Names.lent[number]


def split_patterns(names: Iterable[str]) -> dict[str, list[str]]:
    """The splits that `datasets` sees in these names, each with its patterns."""
    # The rules treat all digits alike, except in a split's own name, so one file of a numbered series is enough.
    samples = {re.sub(r"\d", "0", name) + _sharded_split(name): name for name in names}
    with _as_folder(samples.values()) as url:
        try:
            return {str(split): patterns for split, patterns in get_data_patterns(url).items()}
        except FileNotFoundError:
            return {}


def _sharded_split(name: str) -> str:
    return name.partition("-")[0] if name.startswith("data/") and "-of-" in name else ""


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Sorted, and without the files that `datasets` never takes for data."""
    with _as_folder(names) as url:
        try:
            return [path.removeprefix(f"{url}/") for path in resolve_pattern(pattern, url)]
        except FileNotFoundError:
            return []
