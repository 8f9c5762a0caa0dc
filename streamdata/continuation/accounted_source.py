"""A source as a run has it: with what earlier runs have used of it, and what later stages do with its records."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from streamdata.continuation.account import Account, AccountLeftovers
from streamdata.continuation.bequests import Bequest, Generation, Heir, account_of, bequests
from streamdata.continuation.history import History, Listing, Withholding
from streamdata.continuation.leftovers import Leftovers
from streamdata.continuation.matching import same_files
from streamdata.continuation.passes import Factors
from streamdata.core.cursor import Saved
from streamdata.core.lane import Lane
from streamdata.core.reach import Reach
from streamdata.sources.catalog import FileCatalog
from streamdata.sources.leftovers import Offer
from streamdata.sources.source import Source
from streamdata.transforms.records.function_identity import surroundings

KEEP_NUMBERS = {"columns", "filters"}  # options that leave every record its place in its unit


class Route(NamedTuple):
    """What later stages do with a source's records, as far as the account of their use depends on it."""

    factors: Factors = Factors()
    lineage: int = 0  # a digest of the stages up to the last `flat_map`, if there is one
    filters: tuple[int, ...] = ()  # a digest of each
    withholding: Withholding = Withholding()


class Past(NamedTuple):
    """What earlier runs have used, in the form that the edition takes."""

    history: History | None = None  # of this source, in edition 1
    generations: tuple[Generation, ...] = ()  # of all earlier sources, the newest first
    names: tuple[str, ...] = ()  # of all the present sources
    account: Account | None = None  # as a state of this very run has it


@dataclass(frozen=True, eq=False)
class AccountedSource(Source):
    route: Route = Route()  # noqa: RUF009 - these are immutable
    past: Past = Past()  # noqa: RUF009

    @classmethod
    def of(cls, source: Source, number: int, label: str, past: Past) -> "AccountedSource":
        return cls(source.location, source.tokenizer, label, number, source.edition, past=past)

    def stamp(self) -> list[Any]:
        function = self.location.function
        return super().stamp() + ([surroundings(function)] if function else [])

    def reaches(self, saved: Saved, lane: Lane) -> Iterator[Reach]:
        return (structs.replace(reach, lineage=self.route.lineage) for reach in super().reaches(saved, lane))

    @cached_property
    def listing(self) -> Listing:
        catalog = self.location.catalog
        reading = {key: value for key, value in self.options.deciding().items() if key not in KEEP_NUMBERS}
        names = [catalog.name(part).encode(errors="backslashreplace").decode() for part in range(len(catalog.sizes))]
        content = {} if isinstance(catalog, FileCatalog) else {"content": catalog.maker or self.location.identity}
        plain = Listing(names, catalog.sizes.tolist(), reading | content)
        history = self.past.history
        return structs.replace(plain, known=same_files(plain, catalog, history)) if history else plain

    def shares_files_with(self, history: History | None) -> bool:
        return history is not None and max(same_files(self.listing, self.location.catalog, history)) >= 0

    @cached_property
    def bequests(self) -> list[Bequest]:
        if history := self.past.history:
            known = np.array(self.listing.known, dtype=np.int64)
            return [Bequest(0, self.label, history, known, known >= 0)]
        heir = Heir(self.label, self.route.filters, self.listing, self.location.catalog, self.past.names)
        return bequests(self.past.generations, heir)

    @cached_property
    def account(self) -> Account | None:
        if self.past.generations and any(bequest.taken.any() for bequest in self.bequests):
            return account_of(self.bequests, self.location.catalog, self.route.factors, self.route.lineage)
        return self.past.account

    @cached_property
    def leftovers(self) -> Offer | None:
        if self.past.history:
            return Leftovers(self.past.history, self.listing)
        return AccountLeftovers(self.account, self.listing.sizes) if self.account else None

    @property
    def used_without_factors(self) -> bool:
        return bool(self.account and self.account.recounted)

    def passes_made(self) -> list[float]:
        if not (self.account and self.leftovers):
            return [0.0]
        size, total = self.route.factors.passes_in_lap, max(1, sum(self.listing.sizes))
        laps = -(-self.account.depth // size)
        used = [1 - int(self.leftovers.sizes(level).sum()) / total for level in range(self.account.depth)]
        return [self.account.laps + lap + sum(used[lap * size :]) / size for lap in range(laps + 1)]
