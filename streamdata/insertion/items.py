"""The items of an experiment's file, picked and rendered by the stages that do so for a stream, and their fields."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import START, Scope
from streamdata.core.lane import Lane
from streamdata.core.ragged import Indices
from streamdata.core.stage import PerItem, Stage
from streamdata.insertion.experiments import LAST_POSITION, Experiment
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.items import Item, items_in, read_whole
from streamdata.sources.source import Source
from streamdata.support.errors import DataError
from streamdata.transforms.records.filter import filtered
from streamdata.transforms.records.format import Format, FormatOptions

RENDERED = "rendered item"  # the column that a template writes, so that it hides none of the item's own

ItemId = int | str


class Picked(NamedTuple):
    lines: Indices  # of a run of items, picked or not
    numbers: Indices  # of those that are picked, from the start of the file
    chunk: Records
    items: list[Item]
    identities: list[int]  # of the whole run of items


def scope_of(source: Source) -> Scope:
    return Scope(Lane(seed=0, origins=[source], may_skip=False), START)


def picked_items(source: Source, options: Experiment) -> Iterator[Picked]:
    last: Stage = source if options.filter is None else filtered(source, options.filter)
    if options.template is not None or options.messages is not None:
        last = Format(last, FormatOptions(template=options.template, messages=options.messages, column=RENDERED))
    stages, scope, first = [stage for stage in last.walk() if isinstance(stage, PerItem)], scope_of(source), 0
    for whole in read_whole(source):
        identities = [_identity(record, options) for record in whole.records]
        chunk = whole.retag(index=np.arange(first, first := first + len(whole)))
        for stage in stages:
            chunk = stage.apply(chunk, scope) if len(chunk) else chunk
        yield Picked(np.abs(whole.tags["place"]), chunk.tags["index"], chunk, list(items_in(chunk, source)), identities)


def _identity(record: Record, options: Experiment) -> int:
    """Of all that the item says, but for how often or where it is to come."""
    doses = {getattr(options, key, None) for key in ("position_key", "repetitions_key")}
    return xxhash.xxh3_64_intdigest(ascii(sorted(item for item in record.items() if item[0] not in doses)).encode())


def whole_number(item: Item, key: str, option: str, meaning: str) -> int:
    value = _field(item, key, option)
    if isinstance(value, str) and value.strip().removesuffix(".0").isdecimal():  # as CSV gives it
        value = int(value.strip().removesuffix(".0"))
    elif isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not int or not 0 <= value <= LAST_POSITION:
        raise DataError(f"{item.locate()}: the {meaning} {value!r:.40} is not a whole number from 0 up. Mend it.")
    return value


def id_of(item: Item, key: str) -> ItemId:
    value = _field(item, key, "id_key")
    if type(value) is int:
        return value if abs(value) < 2**63 else str(value)
    if not isinstance(value, str) or not value:
        raise DataError(f"{item.locate()}: the id {value!r:.40} is neither text nor a whole number. Mend it.")
    return value


def _field(item: Item, key: str, option: str) -> Any:
    if key not in item.record:
        raise DataError(f"{item.locate()}: {missing_column(key, item.record, f'Add it, or set {option}.')}")
    return item.record[key]
