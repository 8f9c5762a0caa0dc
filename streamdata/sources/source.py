"""The first stage of every pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from streamdata.core.chunks import Items, Tags
from streamdata.core.cursor import Saved, Scope
from streamdata.core.lane import Lane
from streamdata.core.merge import merge
from streamdata.core.stage import Kind, Output, Stage
from streamdata.core.usage import Reach
from streamdata.sources.catalog import FileCatalog
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.reader import Reader, stand_of
from streamdata.sources.shares import Shares, reading_lists
from streamdata.sources.usage.history import History, Listing
from streamdata.sources.usage.leftovers import Leftovers
from streamdata.sources.usage.matching import same_files

KEEP_NUMBERS = {"columns", "filters"}  # options that leave every record its place in its unit


@dataclass(frozen=True, eq=False)
class Source(Stage[Items, None]):
    name = "source"

    location: Location
    tokenizer: Any = None  # of token shards, for later stages
    label: str = "source"
    number: int = 0  # among the sources of a run
    history: History | None = None  # of the run that this one continues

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

    def file_and_line(self, tag: np.void) -> tuple[str, int | None]:
        catalog, file = self.location.catalog, int(tag["file"])
        member, line = catalog.open(file).member_and_line(int(tag["unit"]), int(tag["place"]))
        return catalog.show(file) + (f"/{member}" if member else ""), line

    def as_written(self, tag: np.void, value: Any) -> Any:
        return self.location.catalog.schema_nulls.removed(value, tag)

    @cached_property
    def listing(self) -> Listing:
        catalog = self.location.catalog
        reading = {key: value for key, value in self.options.deciding().items() if key not in KEEP_NUMBERS}
        names = [catalog.name(part).encode(errors="backslashreplace").decode() for part in range(len(catalog.sizes))]
        content = {} if isinstance(catalog, FileCatalog) else {"content": self.location.identity}
        plain = Listing(names, catalog.sizes.tolist(), reading | content)
        return structs.replace(plain, known=same_files(plain, catalog, self.history)) if self.history else plain

    def shares_files_with(self, history: History | None) -> bool:
        return history is not None and max(same_files(self.listing, self.location.catalog, history)) >= 0

    @cached_property
    def leftovers(self) -> Leftovers | None:
        return Leftovers(self.history, self.listing) if self.history else None

    def unused(self, tags: Tags) -> np.ndarray:
        """For the records of one visit."""
        file, unit, level = (int(tags[name][0]) for name in ("file", "unit", "level"))
        uses = self.leftovers and self.leftovers.uses(file, self.location.catalog.open(file).weights)
        return uses[unit].times(tags["record"]) <= level if uses else np.ones(len(tags), dtype=bool)

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        if not saved.inputs:
            yield Reach(self.number, lane.level)
            return
        stands = {int(name): stand_of(reader) for name, reader in saved.inputs.items() if not reader.ended}
        yield Reach(self.number, lane.level, stands, lane.key("units") if lane.open_units else None, lane.open_units)

    def run(self, scope: Scope, own: None) -> Output[None, Items]:
        lane, left = scope.lane, None if scope.lane.selecting else self.leftovers
        left = left if left is not None and lane.level < left.depth else None
        shares = Shares(left.sizes(lane.level) if left else self.location.catalog.sizes, lane.count)
        key = lane.key("units") if lane.open_units else None
        lists = reading_lists(shares.of(lane.share), lane.open_units, key)
        readers = {
            str(i): Reader(self.location, self.number, i, len(lists), part, key, left) for i, part in enumerate(lists)
        }
        # A file may have fewer units than readers. Not starting those matters where a tiny source cycles.
        busy = set(scope.unopened) or {name for name, reader in readers.items() if not reader.has_nothing()}
        if not scope.unopened:
            idle = (reader for name, reader in readers.items() if name not in busy)
            scope.count(self.number, "passes", sum(reader.share_of_source(lane.count) for reader in idle))
        return merge(scope, {name: (reader, lane) for name, reader in readers.items() if name in busy})
