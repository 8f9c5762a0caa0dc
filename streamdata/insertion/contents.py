"""Reads an experiment's file and turns its items into the tokens that will be written."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streamdata.core.errors import ConfigError, DataError
from streamdata.core.log import warn
from streamdata.core.ragged import Ids, Indices, offsets_of
from streamdata.insertion.experiments import LAST_POSITION, Experiment, Explicit, Random
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.formats.token_records import as_ids
from streamdata.sources.items import Item, read_items
from streamdata.sources.location import Location
from streamdata.tokenization.base import Encoded, Tokenizer, wrap

_ITEMS_AT_ONCE = 2048


class Declared(NamedTuple):
    """An experiment with its final name and its file."""

    name: str
    options: Experiment
    location: Location


@dataclass(frozen=True)
class Contents:
    """The items of one experiment. An item that was dropped for its length has no tokens."""

    tokens: Encoded
    lines: Indices
    positions: Indices  # of explicit items
    truncated: int

    @property
    def lengths(self) -> Indices:
        return np.diff(self.tokens.offsets)


def content_hash(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, dtype="<i4").tobytes())


def read_contents(declared: Declared, tokenizer: Tokenizer | None, row_length: int) -> Contents:
    options = declared.options
    if tokenizer is None and (options.holds_text or options.add_eos):
        raise ConfigError(f"Experiment '{declared.name}' needs a tokenizer. Give the token source a tokenizer=.")
    eos = (
        [tokenizer.require_eos("is put around insertions. Set add_eos: false")] if tokenizer and options.add_eos else []
    )
    documents: list[Ids] = []
    lines: list[int] = []
    positions: list[int] = []
    truncated = 0
    items = read_items(declared.location)
    while group := [item for _, item in zip(range(_ITEMS_AT_ONCE), items, strict=False)]:
        if not documents:
            _warn_if_ambiguous(declared, group[0])
        wrapped = wrap(_encode(group, options, tokenizer), eos, eos)
        for index, item in enumerate(group):
            ids = wrapped.document(index)
            if isinstance(options, Explicit):
                positions.append(_position(item, options.position_key))
            elif len(ids) > row_length:
                ids = _shortened(item, ids, options, row_length, eos)
                truncated += len(ids) > 0
            documents.append(ids)
            lines.append(item.line)
    if not documents:
        raise DataError(f"{declared.location}: experiment '{declared.name}' has no items. Add some, or remove it.")
    lengths = list(map(len, documents))
    if too_long := truncated + lengths.count(0):
        fate = "truncated" if truncated else "dropped"
        warn(f"Experiment '{declared.name}': {too_long} item(s) longer than a row of {row_length} were {fate}.")
    tokens = Encoded(np.concatenate(documents), offsets_of(lengths))
    return Contents(tokens, np.array(lines, dtype=np.int64), np.array(positions, dtype=np.int64), truncated)


def _warn_if_ambiguous(declared: Declared, first: Item) -> None:
    prompt, text = first.record.get("prompt"), first.record.get("text")
    if declared.options.holds_text and not declared.options.key and prompt and text and prompt != text:
        warn(f"Experiment '{declared.name}': its items have prompt and text, and prompt is inserted. Choose with key.")


def _encode(items: list[Item], options: Experiment, tokenizer: Tokenizer | None) -> Encoded:
    values = [_value(item, options) for item in items]
    if tokenizer and options.holds_text:
        encoded = tokenizer.encode(values, parse_special=True)
    else:
        documents = [as_ids(value, tokenizer.vocab_size if tokenizer else None) for value in values]
        for item, ids in zip(items, documents, strict=True):
            if isinstance(ids, str):
                raise DataError(f"{item.locate()}: {ids}")
        encoded = Encoded(np.concatenate(documents), offsets_of(list(map(len, documents))))
    if (empty := np.diff(encoded.offsets) == 0).any():
        raise DataError(f"{items[int(empty.argmax())].locate()}: the item is empty. Fill it in, or remove it.")
    return encoded


def _value(item: Item, options: Experiment) -> Any:
    usual = ("prompt", "text") if options.holds_text else ("tokens",)
    key = options.key or next((name for name in (*usual, BARE_VALUE) if item.record.get(name) is not None), usual[0])
    if key not in item.record:
        raise DataError(f"{item.locate()}: {missing_column(key, item.record, 'Set the key of the experiment.')}")
    value = item.record[key]
    if options.holds_text and not isinstance(value, str):
        raise DataError(f"{item.locate()}: the item is {value!r:.60}, not text. For ids use add-tokens-from-file.")
    return value


def _position(item: Item, key: str) -> int:
    if key not in item.record:
        raise DataError(f"{item.locate()}: {missing_column(key, item.record, 'Add it, or set position_key.')}")
    value = item.record[key]
    if (isinstance(value, float) and value.is_integer() and abs(value) < 2**53) or (
        isinstance(value, str) and value.strip().isdecimal()  # as CSV gives it
    ):
        value = int(value)
    if type(value) is not int or not 0 <= value <= LAST_POSITION:
        raise DataError(f"{item.locate()}: the position {value!r:.40} is not a whole number from 0 up. Mend it.")
    return value


def _shortened(item: Item, ids: Ids, options: Random, row_length: int, eos: list[int]) -> Ids:
    if options.overflow == "error":
        raise DataError(
            f"{item.locate()}: the item has {len(ids)} tokens{' with its EOS' * len(eos)}, too long for a row of "
            f"{row_length}. Shorten it, or set overflow to drop or truncate."
        )
    if options.overflow == "drop":
        return ids[:0]
    return np.concatenate([ids[: row_length - len(eos)], np.array(eos, dtype=np.int32)])
