"""Works out the plan from the config alone, so that it is the same on every rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.core.errors import ConfigError
from streamdata.core.keyed import draw, make_key, permutation
from streamdata.core.log import warn
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.timeline import Timeline
from streamdata.insertion.contents import Contents, Declared, read_contents
from streamdata.insertion.experiments import Random, RandomRange
from streamdata.insertion.placement import Area, Occupied, RangeFullError, in_order, place
from streamdata.insertion.plan import Plan
from streamdata.tokenization.base import Encoded, Tokenizer

_MOST_INSERTIONS = 1 << 31


class Placed(NamedTuple):
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]


def make_plan(experiments: Sequence[Declared], tokenizer: Tokenizer | None, timeline: Timeline, seed: int) -> Plan:
    contents = [read_contents(declared, tokenizer, timeline.row_length) for declared in experiments]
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
            placed = _place_randomly(declared.name, declared.options, content, timeline, seed, occupied)
        else:
            items = np.arange(len(content.lines), dtype=np.int32)
            placed = Placed(content.positions, items, np.zeros_like(items))
        _warn_if_outside(declared, placed, content, timeline)
        parts.append(placed._replace(items=placed.items + np.int32(first)))
    del occupied
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    parts.clear()
    positions, order = in_order(columns.pop(0))
    ids = np.concatenate([nothing.astype(np.int32), *(content.tokens.ids for content in contents)])
    plan = Plan(
        timeline,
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
    name: str, options: Random, content: Contents, timeline: Timeline, seed: int, occupied: Occupied
) -> Placed:
    key = make_key(seed if options.seed is None else options.seed, "insertion", name)
    area = Area(*bounds_of(name, options, timeline), timeline.row_length)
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


def bounds_of(name: str, options: Random, timeline: Timeline) -> tuple[int, int]:
    needs_steps = ConfigError(
        f"Experiment '{name}' needs the length of the run. Add steps (in YAML, training), "
        "or use mode random-range with start_token and end_token."
    )
    if not isinstance(options, RandomRange):
        start, stop = timeline.tokens
        if stop is None:
            raise needs_steps
        return start, stop
    bounds = []
    for token, step in ((options.start_token, options.start_step), (options.end_token, options.end_step)):
        if token is None and timeline.end_step is None:
            raise needs_steps
        bounds.append(timeline.token_of(timeline.row_of(step or 0)) if token is None else token)
    if bounds[0] >= bounds[1]:
        raise ConfigError(
            f"Experiment '{name}': tokens {bounds[0]} to {bounds[1]} are an empty range. Mend its bounds."
        )
    return bounds[0], bounds[1]


def _warn_if_outside(declared: Declared, placed: Placed, content: Contents, timeline: Timeline) -> None:
    start, stop = timeline.tokens
    if stop is None:
        return
    outside = (placed.positions < start) | (placed.positions + content.lengths[placed.items] > stop)
    run = f"outside the run (tokens {start} to {stop})"
    lost = f"{int(outside.sum())} of {len(outside)} insertions will never be trained on"
    if isinstance(declared.options, RandomRange):
        low, high = bounds_of(declared.name, declared.options, timeline)
        if low < start or high > stop:
            warn(f"Experiment '{declared.name}': its range {low} to {high} extends {run}, so {lost}.")
    elif outside.any():
        warn(
            f"Experiment '{declared.name}': positions such as {placed.positions[outside][0]} reach {run}: {lost} whole."
        )
