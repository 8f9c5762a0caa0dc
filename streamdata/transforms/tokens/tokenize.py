"""`tokenize`: a column of text to documents of ids."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field, StrictInt, field_validator

from streamdata.core.chunks import KEPT, Documents, Records, Values, objects
from streamdata.core.cursor import Scope
from streamdata.core.keyed import make_key
from streamdata.core.stage import Kind, PerItem, Stage
from streamdata.sources.formats.encodings import SURROGATE_ERRORS
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.tokenization.base import Encoded, Tokenizer, wrap
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.records.columns import field_columns, fields_of, texts_of, with_column, without_surrogates
from streamdata.transforms.registry import transform
from streamdata.transforms.tokens.fim import Fim, FimOptions
from streamdata.transforms.tokens.framing_markers import FramingMarkers

_SLOW_CHUNK_BYTES = 1 << 18
_BATCH_FIELDS = frozenset(
    [
        "input_ids",
        "labels",
        "attention_mask",
        "position_ids",
        "source_ids",
        "seq_idx",
        "use_cache",
        "completion_mask",
        "prompt_ids",
        "chosen_ids",
        "rejected_ids",
        "role_ids",
        "decision_labels",
        "tool_name_labels",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
    ]
)

Marker = int | str | Literal[False] | None


class TokenizerOptions(Options):
    tokenizer: Any = Field(description="A Hub name, a folder, a tokenizer.json, a .model file, 'bytes', or an object.")
    accelerate: bool = Field(True, description="Use a faster engine wherever it gives the same ids.")
    keep: list[str] = Field([], description="Columns that go along with each document; dots reach into them.")

    @field_validator("keep", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("keep")
    @classmethod
    def _not_a_field_of_batches(cls, names: list[str]) -> list[str]:
        if taken := [name for name in names if name in _BATCH_FIELDS]:
            raise ValueError(f"batches have a '{taken[0]}' of their own. Give the column another name with map")
        return names


class TokenizeOptions(TokenizerOptions):
    column: str = "text"
    separator: StrictInt | str | Literal[False] | None = Field(
        None, description="What ends each document: text, a token or an id. Default: EOS. False: nothing."
    )
    prefix: StrictInt | str | Literal[False] | None = Field(
        None, description="What opens each document, unless the tokenizer puts it there: text, a token or an id."
    )
    parse_special: bool | None = Field(
        None,
        description="Whether special-token strings become their ids. Default: no, but if they frame every text, stop.",
    )
    fim: FimOptions | None = Field(None, description="Fill in the middle, drawn anew on each pass.")


@transform(TokenizeOptions, "records")
def tokenize(
    source: Stage,
    tokenizer: Any,
    *,
    column: str = "text",
    separator: Marker = None,
    prefix: Marker = None,
    keep: str | Sequence[str] = (),
    parse_special: bool | None = None,
    fim: Mapping[str, object] | None = None,
    accelerate: bool = True,
) -> Stage:
    """Turn the text in `column` into `input_ids`: any `prefix`, the tokenizer's ids, and a `separator` (EOS).

    `tokenizer` is a Hub name, a folder, a file, `"bytes"`, or an object of transformers, sentencepiece or tiktoken.
    `keep` names columns that go along with each document. Special-token strings in the text stay text unless
    `parse_special=True`; if one opens or closes every text, `parse_special` must be given. `fim={"rate": 0.5}` moves
    the middle of some documents to their end. `accelerate=False` uses only the tokenizer's own library.

        sd.source("corpus/").tokenize("gpt2", keep=["url"])
    """
    checked = TokenizeOptions.from_call("tokenize", locals())
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    filler = None if checked.fim is None else Fim.of(loaded, checked.fim)
    closing = separator_ids(loaded, checked.separator)
    opening = () if checked.prefix is None else separator_ids(loaded, checked.prefix, "prefix")
    if filler and checked.parse_special:
        written: dict[tuple[int, ...], str] = {(token_id,): text for text, token_id in loaded.special.items()}
        filler = replace(filler, frame=(written.get(opening or loaded.prefix, ""), written.get(closing, "")))
    framing = FramingMarkers.of(loaded, closing, opening) if checked.parse_special is None else None
    # Leaving it out and setting it to false give the same ids, so a state saved with one loads with the other.
    checked = checked.model_copy(update={"parse_special": checked.parse_special or None})
    return Tokenize(source, loaded, checked, closing, filler, framing, opening)


@dataclass(frozen=True, eq=False)
class Encode(PerItem[Records, Documents]):
    """A stage that turns records into documents."""

    tokenizer: Tokenizer
    options: TokenizerOptions
    # For the commands: further values that each document gets from its whole record.
    values_from: Callable[[Records], Values] | None = field(default=None, kw_only=True)

    @abstractmethod
    def encode(self, chunk: Records, scope: Scope) -> Documents:
        """A document for each record that is not dropped, with the record's tag."""

    def apply(self, chunk: Records, scope: Scope) -> Documents:
        if not (self.keeps or self.values_from):
            return self.encode(chunk, scope)
        values: Values = {}
        for name in self.keeps:
            before = chunk = _numbered(chunk)
            chunk, column = fields_of(chunk, name, scope, "Correct keep, or give every record that column with map.")
            values = values if chunk is before else _of_items(values, chunk)
            values[KEPT + name] = objects(column)
        values |= self.values_from(chunk) if self.values_from else {}
        documents = self.encode(_numbered(chunk), scope)
        return replace(documents, values=documents.values | _of_items(values, documents)).retag(part=0)

    @property
    def keeps(self) -> tuple[str, ...]:
        return tuple(self.options.keep) if self.options else ()

    @property
    def kind(self) -> Kind:
        return "documents"

    @property
    def chunk_bytes(self) -> int | None:
        return _SLOW_CHUNK_BYTES

    def settings(self) -> dict[str, Any]:
        return self.tokenizer.settings() | self._own_options()

    def summary(self) -> str:
        options = "".join(f", {key}={value!r:.60}" for key, value in self._own_options().items())
        return f"{self.name}({self.tokenizer.name!r}{options})"

    def _own_options(self) -> dict[str, Any]:
        return self.options.changed(leave_out={"tokenizer", "accelerate"})


def _numbered(chunk: Records) -> Records:
    """Records have no use for their tags' `part`, so it can tell which of them a later item is."""
    return chunk.retag(part=np.arange(len(chunk)))


def _of_items(values: Values, remaining: Records | Documents) -> Values:
    return {name: array[remaining.tags["part"]] for name, array in values.items()}


@dataclass(frozen=True, eq=False)
class Tokenize(Encode):
    name = "tokenize"

    options: TokenizeOptions
    separator: tuple[int, ...]
    fim: Fim | None = None
    framing: FramingMarkers | None = None
    prefix: tuple[int, ...] = ()

    @property
    def redrawn(self) -> bool:
        return bool(self.fim and self.fim.options.rate) or self.input.redrawn

    @property
    def chunk_bytes(self) -> int | None:
        return None if self.tokenizer.quick else _SLOW_CHUNK_BYTES

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        kept = (column for name in self.keeps for column in field_columns(name))
        return with_column(None if self.values_from else frozenset(), self.options.column, *kept)

    def encode(self, chunk: Records, scope: Scope) -> Documents:
        chunk, texts = texts_of(chunk, self.options.column, scope)
        if self.framing:
            self.framing.refuse(texts, chunk, self.options.column, self.input, scope)
        try:
            encoded = self._documents(chunk, texts, scope)
        except SURROGATE_ERRORS:
            encoded = self._documents(chunk, without_surrogates(chunk, texts, scope), scope)
        ids, offsets = wrap(wrap(encoded, self.tokenizer.prefix, self.tokenizer.suffix, self.separator), self.prefix)
        documents = Documents(chunk.tags, offsets, {"input_ids": ids})
        if (empty := documents.lengths == 0).any():
            scope.drop(chunk.tags[empty], "empty")
            return documents.pick(np.flatnonzero(~empty))
        return documents

    def _documents(self, chunk: Records, texts: list[str], scope: Scope) -> Encoded:
        if self._closing_id is not None:
            return self.tokenizer.without(
                self.tokenizer.encode_before(texts, self._closing_id), self._unflagged_markers
            )
        if self.fim is None:
            return self._encode(texts)
        key = make_key(scope.lane.seed, scope.lane.names, "fim", scope.lane.pass_number)
        return self.fim.encode(texts, chunk.tags, key, self._encode)

    def _encode(self, texts: list[str]) -> Encoded:
        encoded = self.tokenizer.encode(texts, parse_special=bool(self.options.parse_special))
        return encoded if self.options.parse_special else self.tokenizer.without(encoded, self._unflagged_markers)

    @cached_property
    def _closing_id(self) -> int | None:
        """The separator, if it is a special token that follows each text's own ids at once, and never one of them."""
        tokenizer, separator = self.tokenizer, self.separator
        if self.fim or self.options.parse_special or len(separator) != 1 or tokenizer.suffix not in {(), separator}:
            return None
        within_prefix = separator[0] in tokenizer.prefix and tokenizer.prefix != separator
        return separator[0] if separator[0] in tokenizer.special.values() and not within_prefix else None

    @cached_property
    def _unflagged_markers(self) -> dict[str, int]:
        """A marker such as `<end_of_turn>` must not come from the text, even if it is not flagged as special."""
        markers = {ids[0] for ids in (self.separator, self.prefix) if len(ids) == 1}
        markers.update(self.fim.markers if self.fim else ())
        added, special = self.tokenizer.added, self.tokenizer.special
        return {text: i for text, i in added.items() if i in markers and text.strip() and text not in special}


def separator_ids(tokenizer: Tokenizer, separator: Marker, option: str = "separator") -> tuple[int, ...]:
    if separator is False or separator == "":
        return ()
    if separator is None:
        return (tokenizer.require_eos("would separate the documents. Name another token with separator="),)
    if isinstance(separator, int):
        if not 0 <= separator < tokenizer.vocab_size:
            raise ConfigError(f"tokenize.{option}: id {separator} is outside the vocabulary of {tokenizer.name}.")
        return (separator,)
    if re.fullmatch(r"<[^\s<>]+>|\[[A-Z]+\]", separator):
        if (token_id := tokenizer.token_id(separator)) is None:
            known = ", ".join(list(tokenizer.special)[:8])
            raise ConfigError(f"tokenize.{option}: {tokenizer.name} has no token {separator}. Use one of: {known}.")
        return (token_id,)
    return tuple(tokenizer.encode([separator], parse_special=True).ids.tolist())
