"""Hive's partitions: a folder named `lang=en` gives its files' records that column, and filters can skip the files."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from streamdata.sources.options import ParquetFilter, SourceOptions
from streamdata.support.errors import ConfigError, first_line

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?\d{1,10}", re.ASCII)

Filters = list[list[ParquetFilter]]  # a row is kept if it passes all tests of any one list
Values = dict[str, str | int | None]


class Partition(NamedTuple):
    values: Values
    filters: Filters | None  # what is left to test on the file's rows


def written_in(name: str) -> dict[str, str]:
    """The keys and values in the folders of a relative path."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}


def partition_values(names: Sequence[str], text_columns: Collection[str]) -> list[Values]:
    """As in pyarrow, a column holds numbers if all its values fit 32 bits, and null for a file that lacks it."""
    folders = [name[: name.rfind("/") + 1] for name in names]
    written = {folder: written_in(folder) for folder in dict.fromkeys(folders)}
    columns: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for folder, pairs in written.items():
        for key, text in pairs.items():
            columns[key] |= {} if text == _NULL else {folder: text}
    typed: dict[str, Values] = {folder: dict.fromkeys(columns) for folder in written}
    for key, texts in columns.items():
        numeric = all(_INTEGER.fullmatch(text) and -(2**31) <= int(text) < 2**31 for text in texts.values())
        for folder, text in texts.items():
            typed[folder][key] = int(text) if numeric and key not in text_columns else text
    return [typed[folder] for folder in folders]


def filters_of(options: SourceOptions) -> Filters:
    filters: list[Any] = options.filters or []
    return filters if not filters or isinstance(filters[0], list) else [filters]


def filter_partitions(values: list[Values], filters: Filters, place: str) -> list[Partition | None]:
    """For each file what is left of the filters, or None if none of its rows can pass them."""
    passing = [[_files_that_pass(test, values, place) for test in tests if test[0] in values[0]] for tests in filters]
    on_rows = [[test for test in tests if test[0] not in values[0]] for tests in filters]
    partitions: list[Partition | None] = []
    for file, file_values in enumerate(values):
        left = [tests for tests, sets in zip(on_rows, passing, strict=True) if all(file in files for files in sets)]
        partitions.append(Partition(file_values, left if all(left) else None) if left else None)
    return partitions


def _files_that_pass(test: ParquetFilter, values: list[Values], place: str) -> set[int]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    column = pa.array([file_values[test[0]] for file_values in values])
    table = pa.table({test[0]: column, "\0file": range(len(values))})
    try:
        return set(table.filter(pq.filters_to_expression([test]))["\0file"].to_pylist())
    except (pa.ArrowException, ValueError, TypeError) as error:
        examples = ", ".join(map(repr, column.unique().to_pylist()[:5]))
        raise ConfigError(
            f"{place}: filters do not fit ({first_line(error)}). '{test[0]}' has values such as {examples}. "
            "Correct filters."
        ) from None
