"""The options of `source`."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, StrictInt, WithJsonSchema, field_validator, model_validator

from streamdata.core.stage import Kind
from streamdata.support.options import TEXT_COLUMN_ADVICE, Options
from streamdata.support.redaction import remember_secrets
from streamdata.support.user_code import imported, name_of

Format = Literal["jsonl", "json", "parquet", "arrow", "text", "csv", "tsv", "webdataset", "mds", "xml", "tokens"]
ParquetFilter = tuple[str, str, Any]
_Path = Annotated[str, Field(min_length=1)]
AttachedPaths = _Path | Annotated[list[_Path], Field(min_length=1)]
_Reader = Annotated[Callable[[Any], Any], BeforeValidator(imported), WithJsonSchema({"type": "string"})]

# These change how the bytes are fetched or when a run gives up, never which records come.
_ACCESS_ONLY = {"storage_options", "token", "patience", "timeout", "max_errors", "max_record_bytes", "max_expansion"}


class SourceOptions(Options):
    # Insertion files may hold bare values, and the ledger needs each one's line.
    reads_items: ClassVar[bool] = False

    format: Format | None = Field(None, description="Found from each file's content and name if left out.")
    records: str | None = Field(None, min_length=1, description="Dotted path to the records in nested JSON.")
    members: str | None = Field(None, description="Which members of an archive to read; after !, which not.")
    columns: list[str] | None = Field(None, min_length=1, description="Keep only these columns.")
    filters: list[ParquetFilter] | list[list[ParquetFilter]] | None = Field(
        None, description="Partitions and Parquet rows to keep, in pyarrow's form. The rest is not fetched."
    )
    attach: dict[Annotated[str, Field(min_length=1)], AttachedPaths] = Field(
        {}, description="For each name, a folder whose files hold a row for each record of the file of the same path."
    )
    sample_by: Literal["line", "paragraph", "file"] = Field("line", description="What a record of plain text is.")
    separator: StrictInt | str | None = Field(
        None, description="What parts the documents of plain text, or the token that ends each document of ids."
    )
    encoding: str | None = Field(None, description="Needed only for text that is not UTF-8, UTF-16 or UTF-32.")
    delimiter: str | None = Field(None, min_length=1, max_length=1, description="Of CSV; found if left out.")
    quoting: bool = Field(True, description="Whether double quotes enclose values in CSV and TSV, or are just text.")
    skip_rows: int = Field(0, ge=0, description="Lines above the header of a CSV file.")

    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = Field(
        None, description="Of ids without a header or an index, or stored as bytes (little-endian)."
    )
    column: str | None = Field(None, description="The column of ids, for format: tokens. Default: input_ids.")
    prefix: StrictInt | str | None = Field(None, description="The token that opens each document of ids.")

    reader: _Reader | None = Field(
        None, repr=False, description="A function that yields the records of a binary file; in YAML, module:name."
    )
    shards: list[Any] | None = Field(
        None, min_length=1, repr=False, description="What a function that generates records is called with, one by one."
    )
    version: str | None = Field(
        None,
        coerce_numbers_to_str=True,
        description="Of your own code and its data. Change it when the records change.",
    )

    config: str | None = Field(None, description="From a data set's card.", coerce_numbers_to_str=True)
    split: str | None = Field(None, description="Of a folder or a Hub data set. Default: train.")
    revision: str | None = Field(None, description="Branch, tag or commit on the Hub.")
    token: str | bool | None = Field(None, repr=False, description="Hub token. Default: the one you logged in with.")
    storage_options: dict[str, Any] = Field({}, repr=False, description="Passed to the fsspec file system.")
    patience: Annotated[float, Field(ge=0)] = Field(600, description="Seconds to retry a read that gets nowhere.")
    timeout: Annotated[float, Field(gt=0)] = Field(20, description="Seconds of silence before a request is retried.")

    on_error: Literal["raise", "skip"] = Field("raise", description="What a bad record does.")
    max_errors: int = Field(1000, ge=0, description="How many bad records each lane may skip.")
    max_record_bytes: int = Field(128 << 20, gt=0, description="The largest record.")
    max_expansion: int = Field(500, gt=0, description="How many times its size a file may unpack to, past 256 MiB.")

    @field_validator("attach", mode="before")
    @classmethod
    def _attached_paths_as_text(cls, given: Any) -> Any:
        """Null stands for nothing, so that an override can take an entry away."""
        if not isinstance(given, Mapping | None):
            raise ValueError("give each folder a name, as in attach: {quality: attributes/quality}")
        return {name: _as_text(paths) for name, paths in (given or {}).items() if paths is not None}

    @field_validator("shards", mode="before")
    @classmethod
    def _shards_in_order(cls, given: Any) -> Any:
        if given is not None and (isinstance(given, str | bytes | set | frozenset) or not isinstance(given, Iterable)):
            raise ValueError("list what the function is to be called with, as in [0, 1, 2]")
        return None if given is None else list(given)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")  # hex and rot13 are codecs too, but not of text
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"'{name}' is not an encoding that Python knows; try utf-8, cp1252 or cp949") from None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _usable_delimiter(cls, given: Any) -> Any:
        if given in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot separate values")
        return "\t" if given == "\\t" else given  # as a shell and unquoted YAML pass it

    @field_validator("storage_options")
    @classmethod
    def _usable_storage_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not all(name.isidentifier() for name in given):  # it is not quoted, as it may have run into its value
            raise ValueError("a key is not a name. Write each as NAME: VALUE, with a space after the colon")
        if not isinstance(given.get("headers", {}), Mapping):
            raise ValueError("headers should map names to values, as in headers: {Authorization: Bearer ...}")
        return given

    def model_post_init(self, context: Any) -> None:
        remember_secrets({"token": self.token, **self.storage_options})

    @model_validator(mode="after")
    def _token_options_need_tokens(self) -> Self:
        if self.format != "tokens" and (self.dtype or self.column):
            raise ValueError(f"dtype and column describe token shards, with format: tokens. {TEXT_COLUMN_ADVICE}")
        return self

    @model_validator(mode="after")
    def _one_way_to_part_documents(self) -> Self:
        if self.prefix is not None and (self.format != "tokens" or self.separator is not None):
            raise ValueError("prefix goes with format: tokens, in place of separator")
        if self.separator is not None and self.format != "tokens":
            if self.format not in {None, "text"} or self.sample_by != "line":
                raise ValueError("separator parts plain text, in place of sample_by, or ids with format: tokens")
            if not self.separator or isinstance(self.separator, int):
                raise ValueError("the separator of plain text must be text, and not empty")
        return self

    @model_validator(mode="after")
    def _attached_to_records(self) -> Self:
        if self.attach and self.format == "tokens":
            raise ValueError("attach adds columns to records, and format: tokens has none. Remove one of the two")
        filters: list[Any] = self.filters or []
        for test in (test for group in filters for test in (group if isinstance(group, list) else [group])):
            if test[0].partition(".")[0] in self.attach:
                raise ValueError(f"filters cannot see the attached '{test[0]}'. Use the filter transform, with field")
        return self

    @property
    def by_line(self) -> bool:
        """Whether each line of plain text is a record."""
        return self.sample_by == "line" and self.separator is None

    @property
    def takes_bare_values(self) -> bool:
        """Whether a record may be a string or a list instead of an object."""
        return self.reads_items or self.format == "tokens"

    @property
    def kind(self) -> Kind:
        return "documents" if self.format == "tokens" else "records"

    def deciding(self) -> dict[str, Any]:
        """The options that decide the records. Which files are meant, attached or on the Hub, shows in the listing."""
        listed = {"config", "split", "revision", "attach", "shards"}
        changed = self.changed(leave_out=_ACCESS_ONLY | listed | {"on_error", "reader"})
        return changed | ({"reader": name_of(self.reader)} if self.reader else {})

    def access(self) -> dict[str, Any]:
        """The options that hold for attached files too."""
        return {name: getattr(self, name) for name in _ACCESS_ONLY}


class ReadingKeywords(TypedDict, total=False):
    """`SourceOptions` as editors and type checkers see them, for both `source` and `decontaminate`."""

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


def _as_text(paths: Any) -> Any:
    if isinstance(paths, list | tuple):
        return list(map(_as_text, paths))
    return os.fspath(paths) if isinstance(paths, os.PathLike) else paths
