"""Makes each document carry what its record matches, so that the run's own rows tell what is in them."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, fields, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdata.contamination.benchmarks import Benchmarks, Hit
from streamdata.contamination.texts import COLUMNS, text_of
from streamdata.continuation.accounted_source import AccountedSource
from streamdata.core.chunks import Documents, Records, Values
from streamdata.core.cursor import Scope
from streamdata.core.stage import Stage
from streamdata.transforms.tokens.tokenize import Encode

FOUND = "overlap"  # among the values of documents


@dataclass(eq=False)
class Found:
    """One reading of a record that matches. All pieces of its document share it."""

    text: str
    hits: list[Hit]
    number: int | None = None  # among those that a lane has delivered


def found_in(texts: list[str], benchmarks: Benchmarks) -> NDArray[np.object_]:
    """For each text a `Found`, or None."""
    found = np.full(len(texts), None, dtype=object)
    for index, hits in groupby(benchmarks.hits(texts), key=lambda hit: hit.text):
        found[index] = Found(texts[index], list(hits))
    return found


def watched(stage: Stage, benchmarks: Benchmarks) -> Stage:
    """No stage is added, so that the tree keeps its shape and the run's bookmarks fit it."""
    if isinstance(stage, Encode):
        column = getattr(stage.options, "column", None)
        column = None if column in COLUMNS[1:] and stage.name != "tokenize" else column

        def matches(chunk: Records) -> Values:
            return {FOUND: found_in([text_of(record, column) or "" for record in chunk.records], benchmarks)}

        return replace(stage, values_from=matches)
    if isinstance(stage, AccountedSource) and stage.kind == "documents":
        settings = {each.name: getattr(stage, each.name) for each in fields(stage) if each.init}
        return _WatchedShards(**settings, benchmarks=benchmarks)
    return stage


@dataclass(frozen=True, eq=False, kw_only=True)
class _WatchedShards(AccountedSource):
    """Stored ids have no records, so their documents are decoded."""

    benchmarks: Benchmarks

    def run(self, scope: Scope, state: None) -> Generator[Any, None, None]:
        with closing(super().run(scope, state)) as output:
            for given in output:
                if isinstance(given, Documents):
                    given = replace(given, values=given.values | {FOUND: found_in(self._texts(given), self.benchmarks)})
                yield given

    def _texts(self, documents: Documents) -> list[str]:
        ids, spans = documents.tokens["input_ids"], pairwise(documents.offsets.tolist())
        return [self.tokenizer.decode(ids[start:stop].tolist()) if self.tokenizer else "" for start, stop in spans]
