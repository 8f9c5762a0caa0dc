"""The options of `source`, as editors and type checkers see them. `SourceOptions` checks and describes them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from streamdata.sources.options import Format


class ReadingKeywords(TypedDict, total=False):
    format: Format | None
    records: str | None
    members: str | None
    columns: Sequence[str] | None
    filters: Sequence[Sequence[Any]] | None
    attach: Mapping[str, str | os.PathLike[str] | Sequence[str | os.PathLike[str]]]
    sample_by: Literal["line", "paragraph", "file"]
    separator: int | str | None
    encoding: str | None
    delimiter: str | None
    quoting: bool
    skip_rows: int
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None
    column: str | None
    prefix: int | str | None
    reader: Callable[[Any], Iterable[Mapping[str, Any]]] | str | None
    shards: Iterable[Any] | None
    version: str | int | None
    config: str | None
    split: str | None
    revision: str | None
    token: str | bool | None
    storage_options: Mapping[str, Any]
    patience: float
    timeout: float
    on_error: Literal["raise", "skip"]
    max_errors: int
    max_record_bytes: int
    max_expansion: int


class SourceKeywords(ReadingKeywords, total=False):
    tokenizer: Any
