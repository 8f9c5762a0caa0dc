"""Works out the plan from the config alone, so that it is the same on every rank."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from streamdata.core.keyed import make_key, permutation
from streamdata.core.ragged import Indices, offsets_of, packed_numbers, unpacked_numbers
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.insertion.contents import Contents, read_contents
from streamdata.insertion.experiments import Declared, Random, RandomRange
from streamdata.insertion.orders import Delivered, Order, Placed, RunOrders, delivered_by, place_all
from streamdata.insertion.placement import in_order
from streamdata.insertion.plan import Plan
from streamdata.support.errors import ConfigError, StateError
from streamdata.support.log import warn
from streamdata.tokenization.base import Encoded, Tokenizer

_MOST_INSERTIONS = 1 << 31


def make_plan(
    experiments: Sequence[Declared],
    root: Stage,
    tokenizer: Tokenizer | None,
    timeline: Timeline,
    seed: int,
    earlier_runs: Sequence[RunOrders],
    *,
    padded: bool,
) -> Plan:
    contents = [read_contents(declared, root, tokenizer, timeline.row_length) for declared in experiments]
    first_items = offsets_of([len(content.lines) for content in contents])
    nothing, delivered = np.zeros(0, dtype=np.int64), delivered_by(earlier_runs)
    pairs = zip(experiments, contents, strict=True)
    orders = RunOrders(timeline, [_order(*pair, timeline, seed, delivered, padded=padded) for pair in pairs])
    parts = place_all(orders, delivered)
    for number, first in enumerate(first_items[:-1].tolist()):
        _warn_if_outside(experiments[number], parts[number], contents[number], timeline)
        np.add(parts[number].items, first, out=parts[number].items)
    columns: list[Any] = list(Placed.join(parts))
    parts.clear()
    positions, order = in_order(columns.pop(0))
    ids = np.concatenate([nothing.astype(np.int32), *(content.tokens.ids for content in contents)])
    conversations = [content.labels is not None for content in contents]
    labels = [content.tokens.ids if content.labels is None else content.labels for content in contents]
    own_ids = (one for content in contents for one in content.ids or [None] * len(content.lines))
    plan = Plan(
        timeline,
        experiments,
        orders,
        delivered,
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


def _order(
    declared: Declared,
    content: Contents,
    timeline: Timeline,
    seed: int,
    delivered: Sequence[Delivered],
    *,
    padded: bool,
) -> Order:
    name, options = declared.name, declared.options
    earlier = [one for one in delivered if one.order.name == name]
    for order in [one.order for one in earlier if len(one.placed.items)][-1:]:
        if content.items_digest(len(unpacked_numbers(order.lengths))) != order.items_digest:
            raise StateError(
                f"continue_from: the items of experiment '{name}' are not those that the earlier run has inserted, so "
                "their copies cannot be counted on. Keep them, and add new ones at the end of the file; or give the "
                "experiment another name, to start it anew."
            )
    key, numbers, area = (
        make_key(seed if options.seed is None else options.seed, "insertion", name),
        content.numbers,
        None,
    )
    if isinstance(options, Random):
        # The first run's key, so that the same items get the extra copy of a fraction, whatever the seed is now.
        numbers = _doses(name, options, content, earlier[0].order.key if earlier else key)
        # Where a row's padding begins is not known ahead, so only its start is sure to lie before it.
        at_row_starts = padded and content.labels is not None and options.placement == "overwrite"
        area = (*bounds_of(name, options, timeline), at_row_starts)
    return Order(
        name,
        packed_numbers(content.lengths),
        packed_numbers(numbers),
        key,
        area,
        getattr(options, "placement", None) == "boundary",
        content.items_digest(len(content.lines)),
        xxhash.xxh3_64_intdigest(
            b"".join(ids.tobytes() for ids in (content.tokens.ids, content.labels) if ids is not None)
        ),
    )


def _doses(name: str, options: Random, content: Contents, key: int) -> Indices:
    """How many copies of each item are asked for."""
    usable = np.flatnonzero(content.lengths)
    doses = (
        content.numbers[usable] if options.repetitions_key is not None else np.full(len(usable), options.repetitions)
    )
    if doses.sum(dtype=np.float64) >= _MOST_INSERTIONS:
        raise ConfigError(f"Experiment '{name}' asks for more than {_MOST_INSERTIONS:,} insertions. Lower repetitions.")
    counts = np.zeros(len(content.lines), dtype=np.int64)
    counts[usable] = doses
    extra = int(options.repetitions % 1 * len(usable) + 0.5)
    counts[usable[permutation(make_key(key, "fraction"), len(usable))[:extra]]] += 1
    return counts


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
    ends = placed.positions + content.lengths[placed.items]
    # A continued run writes the rest of an insertion that the one before it began.
    outside = (ends <= start if timeline.origin else placed.positions < start) | (ends > stop)
    run = f"outside the run (tokens {start} to {stop})"
    lost = f"{int(outside.sum())} of {len(outside)} insertions will never be trained on"
    if isinstance(declared.options, RandomRange):
        low, high = bounds_of(declared.name, declared.options, timeline)
        if outside.any() if timeline.origin else low < start or high > stop:
            warn(f"Experiment '{declared.name}': its range {low} to {high} extends {run}, so {lost}.")
    elif outside.any():
        warn(
            f"Experiment '{declared.name}': positions such as {placed.positions[outside][0]} reach {run}: {lost} whole."
        )
