"""Which benchmarks to look for, and how much of an item makes a match."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from streamdata.sources.options import SourceOptions
from streamdata.support.options import OptionError, Options

DEFAULT_N = 13
DEFAULT_MIN_WORDS = 5


class _File(Options):  # a base of its own, so that it is the first field
    file: Any = Field(description="Anything that a source reads. A list is several, each a file or a mapping.")


class BenchmarkOptions(SourceOptions, _File):
    reads_items: ClassVar[bool] = True

    name: str | None = Field(None, min_length=1, description="For reports. Default: the file's name.")
    columns: list[str] | None = Field(None, min_length=1, description="Of the items. Default: all that hold text.")

    @field_validator("columns", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _token_options_need_tokens(self) -> Self:
        if self.format == "tokens" or self.dtype:
            raise ValueError("a benchmark is matched by its words, so it must be text. Decode the ids first")
        return self

    def reading(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SourceOptions.model_fields.keys() - {"columns", "column"}}


class DecontaminateOptions(BenchmarkOptions):
    n: int = Field(DEFAULT_N, ge=1, le=1 << 20, description="How many words in a row make a match.")
    min_words: int = Field(DEFAULT_MIN_WORDS, ge=1, description="An item shorter than n matches whole, down to this.")
    column: str | None = Field(None, description="Of the records. Default: their text, or their conversation.")

    def benchmarks(self, owner: str) -> list[BenchmarkOptions]:
        """Each takes from these options what it does not set itself."""
        shared = {name: getattr(self, name) for name in self.model_fields_set - {"n", "min_words", "column", "name"}}
        several = isinstance(self.file, list | tuple)
        if several and (not self.file or self.name):
            fault = "give each of several its own, as {file: ..., name: ...}." if self.file else "name a benchmark."
            raise OptionError(owner, [(("name" if self.file else "file",), fault)])
        found = []
        for number, given in enumerate(self.file if several else [self.file]):
            # A `DatasetDict` is a dict too.
            own = given if isinstance(given, Mapping) and not hasattr(given, "column_names") else {"file": given}
            keys = ("file", number) if several else ("file",)
            try:
                found.append(BenchmarkOptions.checked(owner, {**shared, "file": None, "name": self.name, **own}))
            except OptionError as error:
                raise OptionError(owner, [((*keys, *path), message) for path, message in error.faults]) from None
            if found[-1].column or found[-1].file is None:
                raise OptionError(owner, [(keys, "a benchmark has a file, and names its text with columns.")])
        return found


def name_of(benchmark: BenchmarkOptions) -> str:
    if benchmark.name or not isinstance(benchmark.file, str | os.PathLike):
        return benchmark.name or "benchmark"
    parts = os.fspath(benchmark.file).partition("?")[0].rstrip("/").split("/")
    return next((part.partition(".")[0] for part in reversed(parts) if "*" not in part), "") or "benchmark"
