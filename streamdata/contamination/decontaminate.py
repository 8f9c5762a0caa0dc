"""`decontaminate`: drops the records that share a run of words with an item of a benchmark."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from streamdata.contamination.benchmarks import Benchmarks
from streamdata.contamination.options import DecontaminateOptions
from streamdata.contamination.texts import searched_texts
from streamdata.core.chunks import Records
from streamdata.core.cursor import Scope
from streamdata.core.stage import PerItem, Stage
from streamdata.sources.options import ReadingKeywords
from streamdata.transforms.records.columns import with_column
from streamdata.transforms.registry import transform


class _Keywords(ReadingKeywords, total=False):
    name: str | None
    n: int
    min_words: int


@transform(DecontaminateOptions, "records")
def decontaminate(source: Stage, file: Any, **options: Unpack[_Keywords]) -> Stage:
    """Drop each text or conversation that shares `n=13` words in a row with the `columns=` of an item of `file`.

    Case, punctuation and white space do not count. A shorter item must match whole, down to `min_words=5`.
    `file` is anything that `source` reads, with its options, or a list of benchmarks.

        sd.source("corpus/").decontaminate("benchmark.jsonl", columns=["question"])
    """
    checked = DecontaminateOptions.checked("decontaminate", {"file": file, **options})
    rules = {"n": checked.n, "min_words": min(checked.n, checked.min_words)}
    return Decontaminate(source, Benchmarks(checked, "decontaminate"), rules, checked.column)


@dataclass(frozen=True, eq=False)
class Decontaminate(PerItem[Records, Records]):
    name = "decontaminate"

    benchmarks: Benchmarks
    rules: dict[str, int]
    column: str | None

    def settings(self) -> dict[str, Any]:
        return {"items": self.benchmarks.digest, **self.rules} | ({"column": self.column} if self.column else {})

    def summary(self) -> str:
        listed = ", ".join(f"{one.name!r} with {one.items:,} items" for one in self.benchmarks.listed)
        return f"{self.name}({listed}, n={self.rules['n']})"

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return with_column(later, self.column) if self.column else None

    def apply(self, chunk: Records, scope: Scope) -> Records:
        chunk, texts = searched_texts(chunk, self.column, scope)
        if not (found := self.benchmarks.holding(texts)).any():
            return chunk
        scope.drop(chunk.tags[found], self.name)
        return chunk.pick(np.flatnonzero(~found))
