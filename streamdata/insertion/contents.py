"""Turns the items of an experiment into the tokens that will be written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.ragged import Ids, Indices, offsets_of
from streamdata.core.stage import Stage
from streamdata.insertion.conversations import chat_for, encode_conversations, holds_conversations
from streamdata.insertion.experiments import Declared, Experiment, Explicit, Random
from streamdata.insertion.items import RENDERED, ItemId, Picked, id_of, picked_items, whole_number
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.formats.token_records import as_ids
from streamdata.sources.items import Item
from streamdata.sources.source import Source
from streamdata.support.errors import ConfigError, DataError
from streamdata.support.log import warn
from streamdata.tokenization.base import Encoded, Tokenizer, wrap


@dataclass(frozen=True)
class Contents:
    """Every item of an experiment's file. One that is filtered out, or dropped for its length, has no tokens."""

    tokens: Encoded
    labels: Ids | None  # beside the ids, for conversations
    lines: Indices
    numbers: Indices  # each item's position if it is explicit, or its count under `repetitions_key`
    ids: list[ItemId | None] | None
    truncated: int
    filtered: int
    identities: NDArray[np.uint64]

    def items_digest(self, count: int) -> int:
        """Of the first `count` items, whatever tokens they give."""
        return xxhash.xxh3_64_intdigest(self.identities[:count].astype("<u8").tobytes())

    @property
    def lengths(self) -> Indices:
        return np.diff(self.tokens.offsets)


def content_hash(ids: Ids, labels: Ids) -> int:
    masked = labels is not ids and not np.array_equal(ids, labels)
    return xxhash.xxh3_64_intdigest((np.concatenate([ids, labels]) if masked else ids).astype("<i4").tobytes())


def read_contents(declared: Declared, root: Stage, tokenizer: Tokenizer | None, row_length: int) -> Contents:
    options, source = declared.options, Source(declared.location)
    encoder: _Encoder | None = None
    documents: list[Ids] = []
    labels: list[Ids] = []
    lines: list[int] = []
    picked: list[int] = []
    numbers: list[int] = []
    own_ids: dict[int, ItemId] = {}
    identities: list[int] = []
    truncated = 0
    for group in picked_items(source, options):
        lines += group.lines.tolist()
        identities += group.identities
        picked += group.numbers.tolist()
        if not group.items:
            continue
        encoder = encoder or _Encoder(declared, group.items[0], root, tokenizer)
        for item, (ids, masked) in zip(group.items, encoder.encode(group, source), strict=True):
            if isinstance(options, Random) and len(ids) > row_length:
                ids = _shortened(item, ids, options, row_length, encoder.eos)
                masked = masked if masked is None else _cut(masked, len(ids), [IGNORED_LABEL] * len(encoder.eos))
                truncated += len(ids) > 0
            numbers.append(_number(item, options))
            if options.id_key is not None:
                own_ids[picked[len(documents)]] = id_of(item, options.id_key)
            documents.append(ids)
            if masked is not None:
                labels.append(masked)
    if not documents:
        cause = "no items that pass its filter. Loosen it" if lines else "no items. Add some"
        raise DataError(f"{declared.location}: experiment '{declared.name}' has {cause}, or remove it.")
    lengths, by_item = np.zeros((2, len(lines)), dtype=np.int64)
    lengths[picked], by_item[picked] = list(map(len, documents)), numbers
    if too_long := truncated + len(picked) - int(np.count_nonzero(lengths)):
        fate = "truncated" if truncated else "dropped"
        warn(f"Experiment '{declared.name}': {too_long} item(s) longer than a row of {row_length} were {fate}.")
    return Contents(
        Encoded(np.concatenate(documents), offsets_of(lengths)),
        np.concatenate(labels) if labels else None,
        np.array(lines, dtype=np.int64),
        by_item,
        list(map(own_ids.get, range(len(lines)))) if own_ids else None,
        truncated,
        len(lines) - len(picked),
        np.array(identities, dtype=np.uint64),
    )


class _Encoder:
    """The first item says whether the file holds texts or conversations."""

    def __init__(self, declared: Declared, first: Item, root: Stage, tokenizer: Tokenizer | None) -> None:
        self._options, self._tokenizer, self._chat = declared.options, tokenizer, None
        options, add_eos = declared.options, declared.options.add_eos
        if tokenizer is None and (options.holds_text or add_eos):
            raise ConfigError(f"Experiment '{declared.name}' needs a tokenizer. Give the token source a tokenizer=.")
        if tokenizer and holds_conversations(options, first.record):
            self._chat = chat_for(declared, root, tokenizer)
            add_eos = add_eos and "add_eos" in options.model_fields_set  # the template marks its start and end
        elif options.chat is not None:
            raise ConfigError(f"Experiment '{declared.name}' has chat. Give it the type add-conversations-from-file.")
        elif options.holds_text and options.template is None and not options.key:
            _warn_if_ambiguous(declared, first)
        purpose = "is put around insertions. Set add_eos: false"
        self.eos = [tokenizer.require_eos(purpose)] if tokenizer and add_eos else []

    def encode(self, group: Picked, source: Source) -> Iterator[tuple[Ids, Ids | None]]:
        """The ids of each item, and the labels of a conversation. An EOS that is added to one is not trained on."""
        if self._chat is None:
            wrapped = wrap(_encode(group.items, self._options, self._tokenizer), self.eos, self.eos)
            yield from ((wrapped.document(index), None) for index in range(len(group.items)))
            return
        documents = encode_conversations(self._chat, group.chunk, source)
        plain, labels = (Encoded(documents.tokens[name], documents.offsets) for name in ("input_ids", "labels"))
        wrapped = wrap(plain, self.eos, self.eos)
        for index in range(len(documents)):
            ids, own = wrapped.document(index), labels.document(index)
            before = int(ids[0] != plain.document(index)[0])
            yield ids, np.pad(own, (before, len(ids) - len(own) - before), constant_values=IGNORED_LABEL)


def _warn_if_ambiguous(declared: Declared, first: Item) -> None:
    prompt, text = first.record.get("prompt"), first.record.get("text")
    if prompt and text and prompt != text:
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
    if options.template is not None:
        return item.record[RENDERED]
    usual = ("prompt", "text") if options.holds_text else ("tokens",)
    key = options.key or next((name for name in (*usual, BARE_VALUE) if item.record.get(name) is not None), usual[0])
    if key not in item.record:
        raise DataError(f"{item.locate()}: {missing_column(key, item.record, 'Set the key of the experiment.')}")
    value = item.record[key]
    if options.holds_text and not isinstance(value, str):
        raise DataError(f"{item.locate()}: the item is {value!r:.60}, not text. For ids use add-tokens-from-file.")
    return value


def _number(item: Item, options: Experiment) -> int:
    if isinstance(options, Explicit):
        return whole_number(item, options.position_key, "position_key", "position")
    key = options.repetitions_key
    return 0 if key is None else whole_number(item, key, "repetitions_key", "count")


def _shortened(item: Item, ids: Ids, options: Random, row_length: int, eos: list[int]) -> Ids:
    if options.overflow == "error":
        raise DataError(
            f"{item.locate()}: the item has {len(ids)} tokens{' with its EOS' * len(eos)}, too long for a row of "
            f"{row_length}. Shorten it, or set overflow to drop or truncate."
        )
    return _cut(ids, 0 if options.overflow == "drop" else row_length, eos)


def _cut(values: Ids, length: int, ending: list[int]) -> Ids:
    return np.concatenate([values[: length - len(ending)], np.array(ending, dtype=np.int32)])[:length]
