"""Every insertion of a run, worked out from the config alone and so the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.core.chunks import Ids, Indices, offsets_of
from streamdata.core.errors import ConfigError
from streamdata.core.keyed import draw, make_key, permutation
from streamdata.core.log import warn
from streamdata.insertion.contents import Contents, Declared, content_hash, read_contents
from streamdata.insertion.experiments import Explicit, Random, RandomRange
from streamdata.insertion.placement import Area, Occupied, RangeFullError, in_order, place
from streamdata.tokenization.base import Encoded, Tokenizer

_MOST_INSERTIONS = 1 << 31


class Geometry(NamedTuple):
    """A run in tokens. Without `steps` it has no step and no end."""

    row_length: int
    step_tokens: int | None = None
    start: int = 0
    stop: int | None = None


class Placed(NamedTuple):
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Plan:
    """`positions`, `items` and `repetitions` have an entry for each insertion, in order of position.

    Items are numbered through all experiments in list order, which is also who wins where explicit ones overlap.
    """

    geometry: Geometry
    experiments: Sequence[Declared]
    truncated: list[int]  # items, by experiment
    first_items: Indices  # of each experiment
    tokens: Encoded
    lines: Indices
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def lengths(self) -> Indices:
        return np.diff(self.tokens.offsets)

    @cached_property
    def experiment_of(self) -> Indices:
        return np.repeat(np.arange(len(self.experiments)), np.diff(self.first_items))

    @cached_property
    def at_boundary(self) -> NDArray[np.bool_]:
        flags = [getattr(one.options, "placement", None) == "boundary" for one in self.experiments]
        return np.array(flags, dtype=bool)[self.experiment_of]

    @cached_property
    def is_explicit(self) -> NDArray[np.bool_]:
        return np.array([isinstance(one.options, Explicit) for one in self.experiments], bool)[self.experiment_of]

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return np.array([content_hash(self.tokens.document(i)) for i in range(len(self.lines))], dtype=np.uint64)

    @cached_property
    def overlapping(self) -> NDArray[np.bool_]:
        """For each insertion, whether it shares a position with another."""
        explicit = np.flatnonzero(self.is_explicit[self.items])
        starts = self.positions[explicit]
        stops = starts + self.lengths[self.items[explicit]]
        marks = np.zeros(len(self), dtype=bool)
        marks[explicit[1:]] = starts[1:] < np.maximum.accumulate(stops)[:-1]
        marks[explicit[:-1]] |= stops[:-1] > starts[1:]
        return marks

    def count_reaching_past(self, position: int) -> int:
        return int(np.count_nonzero(self.positions + self.lengths[self.items] > position))

    def content(self, insertion: int) -> Ids:
        return self.tokens.document(int(self.items[insertion]))

    @cached_property
    def _longest_crossing(self) -> int:
        return int(self.lengths[self.is_explicit].max(initial=0))

    def touching(self, row_starts: Indices) -> tuple[Indices, Indices]:
        """Pairs of a row, as an index into `row_starts`, and an insertion that has tokens in it."""
        first = np.searchsorted(self.positions, row_starts - self._longest_crossing)
        last = np.searchsorted(self.positions, row_starts + self.geometry.row_length)
        rows = np.repeat(np.arange(len(row_starts)), last - first)
        insertions = np.arange(len(rows)) + (first - offsets_of(last - first)[:-1])[rows]
        reaches = self.positions[insertions] + self.lengths[self.items[insertions]] > row_starts[rows]
        return rows[reaches], insertions[reaches]

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        keys = (self.hashes + self.at_boundary)[self.items]
        keys[1:] += np.uint64(2) * (self.overlapping[1:] & self.overlapping[:-1] & (self.items[1:] < self.items[:-1]))
        sums = np.zeros(len(self) + 1, dtype=np.uint64)
        np.cumsum(draw(keys, self.positions), out=sums[1:])
        return sums

    def digest_before(self, position: int) -> str:
        """Of the insertions that have shaped the run up to this position."""
        start = self.geometry.start
        first, last = np.searchsorted(self.positions, [start, position]).tolist()
        crossing = [i for i in self.touching(np.array([start]))[1].tolist() if i < first] if position > start else []
        spans = [(first, last), *((i, i + 1) for i in crossing)]
        total = sum(int(self._digests[b]) - int(self._digests[a]) for a, b in spans) % (1 << 64)
        return f"{last - first + len(crossing)} insertion(s), {total:016x}"


def make_plan(experiments: Sequence[Declared], tokenizer: Tokenizer | None, geometry: Geometry, seed: int) -> Plan:
    contents = [read_contents(declared, tokenizer, geometry.row_length) for declared in experiments]
    first_items = offsets_of([len(content.lines) for content in contents])
    nothing = np.zeros(0, dtype=np.int64)
    # Explicit insertions go first, then the others in list order, so that appending an experiment moves nothing.
    occupied = Occupied(
        np.concatenate([nothing, *(content.positions for content in contents)]),
        np.concatenate([nothing, *(c.positions + c.lengths for c in contents if len(c.positions))]),
    )
    parts = [Placed(nothing, nothing.astype(np.int32), nothing.astype(np.int32))]
    for declared, content, first in zip(experiments, contents, first_items.tolist(), strict=False):
        if isinstance(declared.options, Random):
            placed = _place_randomly(declared.name, declared.options, content, geometry, seed, occupied)
        else:
            items = np.arange(len(content.lines), dtype=np.int32)
            placed = Placed(content.positions, items, np.zeros_like(items))
        _warn_if_outside(declared, placed, content, geometry)
        parts.append(placed._replace(items=placed.items + np.int32(first)))
    del occupied
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    parts.clear()
    positions, order = in_order(columns.pop(0))
    ids = np.concatenate([nothing.astype(np.int32), *(content.tokens.ids for content in contents)])
    plan = Plan(
        geometry,
        experiments,
        [content.truncated for content in contents],
        first_items,
        Encoded(ids, offsets_of(np.concatenate([nothing, *(content.lengths for content in contents)]))),
        np.concatenate([nothing, *(content.lines for content in contents)]),
        positions,
        *(column[order] for column in columns),
    )
    if plan.overlapping.any():
        first = int(plan.overlapping.argmax())
        warn(
            f"{int(plan.overlapping.sum())} explicit insertions overlap, the first at position "
            f"{plan.positions[first]}. The one listed later wins; the ledger marks them."
        )
    return plan


def _place_randomly(
    name: str, options: Random, content: Contents, geometry: Geometry, seed: int, occupied: Occupied
) -> Placed:
    key = make_key(seed if options.seed is None else options.seed, "insertion", name)
    area = Area(*bounds_of(name, options, geometry), geometry.row_length)
    usable = np.flatnonzero(content.lengths).astype(np.int32)
    if options.repetitions * len(usable) >= _MOST_INSERTIONS:
        raise ConfigError(f"Experiment '{name}' asks for more than {_MOST_INSERTIONS:,} insertions. Lower repetitions.")
    counts = np.full(len(usable), int(options.repetitions), dtype=np.int64)
    extra = int(options.repetitions % 1 * len(usable) + 0.5)
    counts[permutation(make_key(key, "fraction"), len(usable))[:extra]] += 1
    needed = int((counts * content.lengths[usable]).sum())
    try:
        if needed > area.high - area.low:
            raise RangeFullError
        items = np.repeat(usable, counts)
        repetitions = (np.arange(len(items)) - np.repeat(offsets_of(counts)[:-1], counts)).astype(np.int32)
        if not needed:
            return Placed(items.astype(np.int64), items, repetitions)
        keys = draw(draw(key, np.arange(len(content.lines)))[items], repetitions)
        return Placed(place(keys, content.lengths.astype(np.int32)[items], area, occupied), items, repetitions)
    except RangeFullError:
        raise ConfigError(
            f"Experiment '{name}': the range {area.low:,} to {area.high:,} is too full for {int(counts.sum()):,} more "
            f"insertions of {needed:,} tokens in all, each within a row of {area.row_length}. "
            "Widen the range, lengthen the run, or lower repetitions."
        ) from None


def bounds_of(name: str, options: Random, geometry: Geometry) -> tuple[int, int]:
    needs_steps = ConfigError(
        f"Experiment '{name}' needs the length of the run. Add steps (in YAML, training), "
        "or use mode random-range with start_token and end_token."
    )
    if not isinstance(options, RandomRange):
        if geometry.stop is None:
            raise needs_steps
        return geometry.start, geometry.stop
    bounds = []
    for token, step in ((options.start_token, options.start_step), (options.end_token, options.end_step)):
        if token is None and geometry.step_tokens is None:
            raise needs_steps
        bounds.append((step or 0) * (geometry.step_tokens or 0) if token is None else token)
    if bounds[0] >= bounds[1]:
        raise ConfigError(
            f"Experiment '{name}': tokens {bounds[0]} to {bounds[1]} are an empty range. Mend its bounds."
        )
    return bounds[0], bounds[1]


def _warn_if_outside(declared: Declared, placed: Placed, content: Contents, geometry: Geometry) -> None:
    if geometry.stop is None:
        return
    outside = (placed.positions < geometry.start) | (placed.positions + content.lengths[placed.items] > geometry.stop)
    run = f"outside the run (tokens {geometry.start} to {geometry.stop})"
    lost = f"{int(outside.sum())} of {len(outside)} insertions will never be trained on"
    if isinstance(declared.options, RandomRange):
        low, high = bounds_of(declared.name, declared.options, geometry)
        if low < geometry.start or high > geometry.stop:
            warn(f"Experiment '{declared.name}': its range {low} to {high} extends {run}, so {lost}.")
    elif outside.any():
        warn(
            f"Experiment '{declared.name}': positions such as {placed.positions[outside][0]} reach {run}: {lost} whole."
        )
