"""The first stage of every pipeline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamdata.core.chunks import Items
from streamdata.core.cursor import Scope
from streamdata.core.merge import merge
from streamdata.core.stage import Anchor, Kind, Output, Stage
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.reader import Reader
from streamdata.sources.shares import scatter, share_of


@dataclass(frozen=True, eq=False)
class Source(Stage[Items, None]):
    name = "source"

    location: Location
    tokenizer: Any = None  # of token shards, for later stages
    label: str = "source"
    number: int = 0  # among the sources of a run

    @property
    def options(self) -> SourceOptions:
        return self.location.reading.options

    @property
    def kind(self) -> Kind:
        return self.options.kind

    @property
    def paced(self) -> bool:
        return self.location.sized

    @property
    def max_skipped(self) -> int | None:
        return self.options.max_errors if self.options.on_error == "skip" else None

    def settings(self) -> dict[str, Any]:
        tokenizer = self.tokenizer.settings() if self.tokenizer else {}
        return {"files": self.location.identity, **self.options.deciding(), **tokenizer}

    def summary(self) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in self.options.deciding().items())
        return f"source({str(self.location)!r}{settings})"

    def locate(self, tag: np.void) -> str:
        catalog, file = self.location.catalog, int(tag["file"])
        return f"{catalog.show(file)}, {catalog.open(file).locate(int(tag['unit']), int(tag['place']))}"

    def as_written(self, tag: np.void, value: Any) -> Any:
        return self.location.catalog.schema_nulls.removed(value, tag)

    def run(self, scope: Scope, own: None) -> Output[None, Items]:
        lane = scope.lane
        pieces = share_of(self.location.catalog.sizes, lane.share, lane.count)
        key = lane.key("units") if lane.open_units else None
        lists = [pieces] if key is None else scatter(pieces, lane.open_units, key)
        readers = {str(i): Reader(self.location, self.number, part, key) for i, part in enumerate(filter(len, lists))}
        # A file may have fewer units than readers. Not starting those matters where a tiny source cycles.
        busy = set(scope.unopened) or {name for name, reader in readers.items() if not reader.has_nothing()}
        if not scope.unopened:
            idle = (reader for name, reader in readers.items() if name not in busy)
            scope.count(self.number, "passes", sum(reader.share_of_source(lane.count) for reader in idle))
        for found in merge(scope, {name: (reader, lane) for name, reader in readers.items() if name in busy}):
            alone = isinstance(found, Anchor) or len(readers) == 1
            yield found if alone else found.retag(span=found.tags["span"] / len(readers))  # type: ignore[union-attr]
