"""Works out the plan from the config alone, so that it is the same on every rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.core.errors import ConfigError
from streamdata.core.keyed import draw, make_key, permutation
from streamdata.core.log import warn
from streamdata.core.ragged import Indices, offsets_of
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.insertion.contents import Contents, read_contents
from streamdata.insertion.experiments import Declared, Explicit, Random, RandomRange
from streamdata.insertion.placement import Area, Occupied, RangeFullError, in_order, place
from streamdata.insertion.plan import Plan
from streamdata.tokenization.base import Encoded, Tokenizer

_MOST_INSERTIONS = 1 << 31


class Placed(NamedTuple):
    positions: Indices
    items: NDArray[np.int32]
    repetitions: NDArray[np.int32]


def make_plan(
    experiments: Sequence[Declared],
    root: Stage,
    tokenizer: Tokenizer | None,
    timeline: Timeline,
    seed: int,
    *,
    padded: bool,
) -> Plan:
    contents = [read_contents(declared, root, tokenizer, timeline.row_length) for declared in experiments]
    first_items = offsets_of([len(content.lines) for content in contents])
    nothing = np.zeros(0, dtype=np.int64)
    # Explicit insertions go first, then the others in list order, so that appending an experiment moves nothing.
    explicit = [c for one, c in zip(experiments, contents, strict=True) if isinstance(one.options, Explicit)]
    occupied = Occupied(
        np.concatenate([nothing, *(c.numbers[c.lengths > 0] for c in explicit)]),
        np.concatenate([nothing, *((c.numbers + c.lengths)[c.lengths > 0] for c in explicit)]),
    )
    parts = [Placed(nothing, nothing.astype(np.int32), nothing.astype(np.int32))]
    for declared, content, first in zip(experiments, contents, first_items.tolist(), strict=False):
        if isinstance(declared.options, Random):
            # Where a row's padding begins is not known ahead, so only its start is sure to lie before it.
            at_row_starts = padded and content.labels is not None and declared.options.placement == "overwrite"
            area = Area(*bounds_of(declared.name, declared.options, timeline), timeline.row_length, at_row_starts)
            placed = _place_randomly(declared.name, declared.options, content, area, seed, occupied)
        else:
            items = np.flatnonzero(content.lengths).astype(np.int32)
            placed = Placed(content.numbers[items], items, np.zeros_like(items))
        _warn_if_outside(declared, placed, content, timeline)
        parts.append(placed._replace(items=placed.items + np.int32(first)))
    del occupied
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    parts.clear()
    positions, order = in_order(columns.pop(0))
    ids = np.concatenate([nothing.astype(np.int32), *(content.tokens.ids for content in contents)])
    conversations = [content.labels is not None for content in contents]
    labels = [content.tokens.ids if content.labels is None else content.labels for content in contents]
    own_ids = (one for content in contents for one in content.ids or [None] * len(content.lines))
    plan = Plan(
        timeline,
        experiments,
        [content.truncated for content in contents],
        [content.filtered for content in contents],
        conversations,
        first_items,
        Encoded(ids, offsets_of(np.concatenate([nothing, *(content.lengths for content in contents)]))),
        np.concatenate(labels) if any(conversations) else None,
        list(own_ids) if any(content.ids for content in contents) else None,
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


def _place_randomly(name: str, options: Random, content: Contents, area: Area, seed: int, occupied: Occupied) -> Placed:
    key = make_key(seed if options.seed is None else options.seed, "insertion", name)
    usable = np.flatnonzero(content.lengths).astype(np.int32)
    doses = (
        content.numbers[usable] if options.repetitions_key is not None else np.full(len(usable), options.repetitions)
    )
    if doses.sum(dtype=np.float64) >= _MOST_INSERTIONS:
        raise ConfigError(f"Experiment '{name}' asks for more than {_MOST_INSERTIONS:,} insertions. Lower repetitions.")
    counts = doses.astype(np.int64)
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
            + " A padded row takes one conversation, or several with placement: boundary."
            * area.at_row_starts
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
