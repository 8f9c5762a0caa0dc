"""`holdout`: withholds records by a hash of their content, so that copies land on the same side."""

import json
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
import xxhash
from pydantic import Field

from streamdata.core.chaining import transform
from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Scope
from streamdata.core.errors import ConfigError
from streamdata.core.options import Options
from streamdata.core.stage import PerItem, Stage
from streamdata.sources.formats.shaping import missing_column
from streamdata.transforms.columns import with_column

_CONTENT_COLUMNS = ("messages", "conversations", "history", "text")


class HoldoutOptions(Options):
    fraction: float = Field(gt=0, lt=1, description="The share to withhold.")
    column: str | None = Field(None, description="What to hash. Default: the conversation, the text, or all columns.")


class _Keywords(TypedDict, total=False):
    column: str | None


@transform(HoldoutOptions, "records")
def holdout(source: Stage, fraction: float, **options: Unpack[_Keywords]) -> Stage:
    """Withhold this share of the records, by a hash of their content or of `column=`. See `validation`."""
    if source.has("holdout"):
        raise ConfigError("holdout: these records already have one. Use one on each source, or one on the mix.")
    return Holdout(source, HoldoutOptions.checked("holdout", {"fraction": fraction, **options}))


@dataclass(frozen=True, eq=False)
class Holdout(PerItem[Records, Records]):
    """The seed plays no part: runs that differ in it must be judged on the same records."""

    name = "holdout"

    options: HoldoutOptions
    withheld: bool = False  # deliver the withheld records instead of the others

    def settings(self) -> dict[str, Any]:
        return self.options.changed() | ({"withheld": True} if self.withheld else {})

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return with_column(later, self.options.column) if self.options.column else None

    def apply(self, chunk: Records, scope: Scope) -> Records:
        if column := self.options.column:
            for tag, record in zip(chunk.tags, chunk.records, strict=True):
                if column not in record:
                    scope.reject(tag, "missing_column", missing_column(column, record, "Correct holdout's column."))
            chunk = chunk.pick(np.flatnonzero([column in record for record in chunk.records]))
        limit = self.options.fraction * 2**64
        kept = np.array([(self._hash(record) < limit) == self.withheld for record in chunk.records], dtype=bool)
        scope.drop(chunk.tags[~kept], "training" if self.withheld else "holdout")
        return chunk.pick(np.flatnonzero(kept))

    def _hash(self, record: Record) -> int:
        column = self.options.column or next((c for c in _CONTENT_COLUMNS if record.get(c) is not None), None)
        content = record if column is None else record[column]
        text = content if isinstance(content, str) else json.dumps(content, sort_keys=True, default=str)
        return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
