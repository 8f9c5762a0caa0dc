"""Makes each document carry what its record matches, so that the run's own rows tell what is in them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, fields, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdata.contamination.benchmarks import Benchmarks, Hit
from streamdata.contamination.texts import COLUMNS, text_of
from streamdata.core.chunks import Documents, Records
from streamdata.core.cursor import Scope
from streamdata.core.stage import Anchor, Stage
from streamdata.sources.source import Source
from streamdata.transforms.tokens.tokenize import Encode, Tokenize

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
    """A subclass, and no further stage, so that the tree keeps its shape and the run's bookmarks fit it."""
    base: Any = type(stage)

    class WatchedEncode(base):  # type: ignore[misc]
        def apply(self, chunk: Records, scope: Scope) -> Documents:
            documents: Documents = super().apply(chunk, scope)
            column = getattr(self.options, "column", None)
            column = None if column in COLUMNS[1:] and not isinstance(self, Tokenize) else column
            found = found_in([text_of(record, column) or "" for record in chunk.records], benchmarks)
            by_tag = {chunk.tags[i].tobytes(): found[i] for i in np.flatnonzero(found)}
            own = [by_tag.get(tag.tobytes()) for tag in documents.tags] if by_tag else [None] * len(documents)
            return _carrying(documents, np.array(own, dtype=object))

    class WatchedShards(base):  # type: ignore[misc]
        def run(self, scope: Scope, own: Any) -> Iterator[Any]:
            with closing(super().run(scope, own)) as output:
                for one in output:
                    yield one if isinstance(one, Anchor) else _carrying(one, found_in(self._texts(one), benchmarks))

        def _texts(self, documents: Documents) -> list[str]:
            ids, spans = documents.tokens["input_ids"], pairwise(documents.offsets.tolist())
            return [self.tokenizer.decode(ids[a:b].tolist()) if self.tokenizer else "" for a, b in spans]

    if isinstance(stage, Encode) or (isinstance(stage, Source) and stage.kind == "documents"):
        subclass = WatchedEncode if isinstance(stage, Encode) else WatchedShards
        return subclass(**{field.name: getattr(stage, field.name) for field in fields(stage) if field.init})
    return stage


def _carrying(documents: Documents, found: NDArray[np.object_]) -> Documents:
    return replace(documents, values=documents.values | {FOUND: found})
