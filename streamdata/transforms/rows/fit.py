"""What becomes of a document that is longer than a row, for `pad` and best-fit packing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Documents
from streamdata.core.cursor import Scope
from streamdata.core.ragged import gather, offsets_of
from streamdata.core.stage import Output, PerItem
from streamdata.support.errors import DataError

Overflow = Literal["drop", "truncate", "error", "split"]


@dataclass(frozen=True, eq=False)
class Fit(PerItem[Documents, Documents]):
    name = "fit"

    length: int
    overflow: Overflow
    chosen: bool = True  # whether the user named this `overflow`

    @property
    def shapes_rows(self) -> bool:
        return True

    @property
    def cuts_documents(self) -> bool:
        return self.overflow == "split"

    def summary(self) -> str:
        return ""

    def run(self, scope: Scope, state: None) -> Output[None, Documents]:
        yield from super().run(scope, state)
        seen = {key.reason if key.what == "drop" else key.what for key in scope.counts}
        if scope.lane.count == 1 and "fitted" not in seen and seen & {"too_long", "answer_cut_off"}:
            raise DataError(
                f"Every document was dropped: none fits a row of {self.length} tokens with something to learn from. "
                "Raise the length."
            )

    def apply(self, chunk: Documents, scope: Scope) -> Documents:
        long = chunk.lengths > self.length
        if long.any():
            chunk = self._shortened(chunk, long, scope)
        scope.count_each(chunk.tags, "fitted")
        return chunk

    def _shortened(self, chunk: Documents, long: np.ndarray, scope: Scope) -> Documents:
        starts, stops = chunk.offsets[:-1], chunk.offsets[1:]
        if self.overflow == "error":
            first = int(long.argmax())
            raise DataError(
                f"{scope.locate(chunk.tags[first])}: its {chunk.lengths[first]} tokens are too long for a row of "
                f"{self.length}. Raise the length, or set overflow to drop or truncate."
            )
        if self.overflow == "split":
            cuts = [np.arange(start, stop, self.length) for start, stop in zip(starts[long], stops[long], strict=True)]
            return chunk.split(np.concatenate(cuts))
        if not self.chosen:
            scope.lane.notices.warn(
                f"Documents longer than the row of {self.length} tokens are dropped; `streamdata stats` and "
                "loader.stats() count them. Raise the length, or set overflow to drop (no warning), truncate or error."
            )
        stops, lost = np.minimum(stops, starts + self.length), long
        if self.overflow == "truncate":
            lost = np.zeros(len(chunk), dtype=bool)
            if "labels" in chunk.tokens:  # a row's first label is never predicted
                labelled = offsets_of(gather(chunk.tokens["labels"], starts + 1, stops) != IGNORED_LABEL)
                lost = long & (np.diff(labelled[offsets_of(stops - starts - 1)]) == 0)
            scope.repair(chunk.tags[long & ~lost], "truncated")
        scope.drop(chunk.tags[lost], "too_long" if self.overflow == "drop" else "answer_cut_off")
        kept = np.flatnonzero(~lost)
        return chunk.excerpts(kept, starts[kept], stops[kept])
