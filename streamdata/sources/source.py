"""The first stage of every pipeline."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import structs

from streamdata.core.chunks import Items, Record, Tags
from streamdata.core.cursor import Saved, Scope
from streamdata.core.edition import FIRST, Edition
from streamdata.core.lane import Lane
from streamdata.core.merge import merge
from streamdata.core.reach import Deal, Reach
from streamdata.core.stage import Kind, Output, Stage
from streamdata.sources.formats.base import UnreadableError
from streamdata.sources.leftovers import Offer
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.reader import Reader, stand_of
from streamdata.sources.shares import LEAST_SLICED_BYTES, Shares, deal_for, reading_lists
from streamdata.support.redaction import redact


@dataclass(frozen=True, eq=False)
class Source(Stage[Items, None]):
    name = "source"

    location: Location
    tokenizer: Any = None  # of token shards, for later stages
    label: str = "source"
    number: int = 0  # among the sources of a run
    edition: Edition = FIRST
    _deals: dict[int, Deal] = field(default_factory=dict, init=False)

    def in_edition(self, edition: Edition) -> "Source":
        return replace(self, edition=edition)

    @property
    def source_bytes(self) -> float:
        return self.location.catalog.nbytes

    def stamp(self) -> list[str]:
        return self.location.catalog.versions()

    def deal(self, lanes: int) -> Deal | None:
        if not self.edition.alike_shares or lanes == 1:
            return None
        if lanes not in self._deals:
            catalog, units = self.location.catalog, 1
            if len(catalog.sizes) > 1 and catalog.sizes.max() >= LEAST_SLICED_BYTES:
                with suppress(UnreadableError):  # for its reader to report
                    units = len(catalog.open(int(catalog.sizes.argmax())).weights)
            self._deals[lanes] = deal_for(catalog.nbytes, len(catalog.sizes), units, lanes)
        return self._deals[lanes]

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
        return {**self.location.identities, **self.options.deciding(), **tokenizer}

    def summary(self) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in self.options.deciding().items())
        if self.options.attach:
            settings += f", attach={redact(repr(self.options.attach))}"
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

    def as_in_file(self, tag: np.void, record: Record) -> Record:
        if self.options.attach:
            record = {name: value for name, value in record.items() if name not in self.options.attach}
        if not self.location.catalog.partitioned:
            return record
        data_file = self.location.catalog.open(int(tag["file"]))
        added = data_file.partition.values if data_file.partition else {}
        stored = getattr(data_file.may_be_parquet and data_file.schema(int(tag["unit"])), "names", ())
        return {k: v for k, v in record.items() if k not in added or v is not added[k] or k in stored}

    @property
    def leftovers(self) -> Offer | None:
        """What earlier runs have left of it; None if that is everything."""
        return None

    @property
    def used_without_factors(self) -> bool:
        return False

    def passes_made(self) -> list[float]:
        return [0.0]

    def unused(self, tags: Tags, *, in_part: bool) -> np.ndarray:
        file, unit, level = (int(tags[name][0]) for name in ("file", "unit", "level"))
        is_left = self.leftovers and self.leftovers.is_left(file, self.location.catalog.open(file).weights, unit, level)
        return (
            is_left(tags["record"], None if in_part else tags["child"]) if is_left else np.ones(len(tags), dtype=bool)
        )

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        reach = Reach(self.number, lane.level, deal=self.deal(lane.count))
        if saved.inputs:
            stands = {int(name): stand_of(reader) for name, reader in saved.inputs.items() if not reader.ended}
            key = lane.key("units") if lane.open_units else None
            reach = structs.replace(reach, readers=stands, key=key, open_units=lane.open_units)
        yield reach

    def run(self, scope: Scope, state: None) -> Output[None, Items]:
        lane, left = scope.lane, None if scope.lane.selecting else self.leftovers
        left = left if left is not None and lane.level < left.depth else None
        sizes = left.sizes(lane.level) if left else self.location.catalog.sizes
        key = lane.key("units") if lane.open_units else None
        lists = reading_lists(Shares(sizes, lane.count, self.deal(lane.count)).of(lane.share), lane.open_units, key)
        readers = {
            str(i): Reader(self.location, self.number, i, len(lists), part, key, left) for i, part in enumerate(lists)
        }
        # A file may have fewer units than readers. Not starting those matters where a tiny source cycles.
        busy = set(scope.unopened) or {name for name, reader in readers.items() if not reader.has_nothing()}
        return merge(scope, {name: (reader, lane) for name, reader in readers.items() if name in busy})
