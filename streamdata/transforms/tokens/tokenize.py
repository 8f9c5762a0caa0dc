"""`tokenize`: a column of text to documents of ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from pydantic import Field, StrictInt

from streamdata.core.chunks import Documents, Records
from streamdata.core.cursor import Scope
from streamdata.core.keyed import make_key
from streamdata.core.stage import Kind, PerItem, Stage
from streamdata.sources.formats.encodings import SURROGATE_ERRORS
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.tokenization.base import Encoded, Tokenizer, wrap
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.records.columns import texts_of, without_surrogates
from streamdata.transforms.registry import transform
from streamdata.transforms.tokens.fim import Fim, FimOptions
from streamdata.transforms.tokens.framing_markers import FramingMarkers

_SLOW_CHUNK_BYTES = 1 << 18


class TokenizerOptions(Options):
    tokenizer: Any = Field(description="A Hub name, a folder, a tokenizer.json, a .model file, 'bytes', or an object.")
    accelerate: bool = Field(True, description="Use a faster engine wherever it gives the same ids.")


class TokenizeOptions(TokenizerOptions):
    column: str = "text"
    separator: StrictInt | str | Literal[False] | None = Field(
        None, description="What ends each document: text, a token or an id. Default: EOS. False: nothing."
    )
    parse_special: bool | None = Field(
        None,
        description="Whether special-token strings become their ids. Default: no, but if they frame every text, stop.",
    )
    fim: FimOptions | None = Field(None, description="Fill in the middle, drawn anew on each pass.")


class TokenizerKeywords(TypedDict, total=False):
    accelerate: bool


class _Keywords(TokenizerKeywords, total=False):
    column: str
    separator: int | str | Literal[False] | None
    parse_special: bool | None
    fim: Mapping[str, object] | None


@transform(TokenizeOptions, "records")
def tokenize(source: Stage, tokenizer: Any, **options: Unpack[_Keywords]) -> Stage:
    """Turn `column=` into `input_ids`: the reference tokenizer's, then one `separator=` (EOS by default).

    Special-token strings in the text stay text unless `parse_special=True`. If one opens or closes every text,
    `parse_special` must be given. `fim={"rate": 0.5, "spm": 0.5}` moves the middle of some documents to their end.
    """
    checked = TokenizeOptions.checked("tokenize", {"tokenizer": tokenizer, **options})
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    fim = None if checked.fim is None else Fim.of(loaded, checked.fim)
    separator = separator_ids(loaded, checked.separator)
    if fim and checked.parse_special:
        written: dict[tuple[int, ...], str] = {(token_id,): text for text, token_id in loaded.special.items()}
        fim = replace(fim, frame=(written.get(loaded.prefix, ""), written.get(separator, "")))
    framing = FramingMarkers.of(loaded, separator) if checked.parse_special is None else None
    # Leaving it out and setting it to false give the same ids, so a state saved with one loads with the other.
    checked = checked.model_copy(update={"parse_special": checked.parse_special or None})
    return Tokenize(source, loaded, checked, separator, fim, framing)


@dataclass(frozen=True, eq=False)
class Encode(PerItem[Records, Documents]):
    """A stage that turns records into documents."""

    tokenizer: Tokenizer
    options: TokenizerOptions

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


@dataclass(frozen=True, eq=False)
class Tokenize(Encode):
    name = "tokenize"

    options: TokenizeOptions
    separator: tuple[int, ...]
    fim: Fim | None = None
    framing: FramingMarkers | None = None

    @property
    def redrawn(self) -> bool:
        return bool(self.fim and self.fim.options.rate) or self.input.redrawn

    @property
    def chunk_bytes(self) -> int | None:
        return None if self.tokenizer.quick else _SLOW_CHUNK_BYTES

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return frozenset({self.options.column})

    def apply(self, chunk: Records, scope: Scope) -> Documents:
        chunk, texts = texts_of(chunk, self.options.column, scope)
        if self.framing:
            self.framing.refuse(texts, chunk, self.options.column, self.input, scope)
        try:
            encoded = self._documents(chunk, texts, scope)
        except SURROGATE_ERRORS:
            encoded = self._documents(chunk, without_surrogates(chunk, texts, scope), scope)
        ids, offsets = wrap(encoded, self.tokenizer.prefix, self.tokenizer.suffix, self.separator)
        documents = Documents(chunk.tags, offsets, {"input_ids": ids})
        if (empty := documents.lengths == 0).any():
            scope.drop(chunk.tags[empty], "empty")
            return documents.pick(np.flatnonzero(~empty))
        return documents

    def _documents(self, chunk: Records, texts: list[str], scope: Scope) -> Encoded:
        if self.fim is None:
            return self._encode(texts)
        key = make_key(scope.lane.seed, scope.lane.names, "fim", scope.lane.pass_number)
        return self.fim.encode(texts, chunk.tags, key, self._encode)

    def _encode(self, texts: list[str]) -> Encoded:
        encoded = self.tokenizer.encode(texts, parse_special=bool(self.options.parse_special))
        return encoded if self.options.parse_special else self.tokenizer.without(encoded, self._unflagged_markers())

    def _unflagged_markers(self) -> dict[str, int]:
        """A marker such as `<end_of_turn>` must not come from the text, even if it is not flagged as special."""
        markers = {*(self.separator if len(self.separator) == 1 else ()), *(self.fim.markers if self.fim else ())}
        added, special = self.tokenizer.added, self.tokenizer.special
        return {text: i for text, i in added.items() if i in markers and text.strip() and text not in special}


def separator_ids(tokenizer: Tokenizer, separator: int | str | Literal[False] | None) -> tuple[int, ...]:
    if separator is False or separator == "":
        return ()
    if separator is None:
        return (tokenizer.require_eos("would separate the documents. Name another token with separator="),)
    if isinstance(separator, int):
        if not 0 <= separator < tokenizer.vocab_size:
            raise ConfigError(f"tokenize.separator: id {separator} is outside the vocabulary of {tokenizer.name}.")
        return (separator,)
    if re.fullmatch(r"<[^\s<>]+>|\[[A-Z]+\]", separator):
        if (token_id := tokenizer.token_id(separator)) is None:
            known = ", ".join(list(tokenizer.special)[:8])
            raise ConfigError(f"tokenize.separator: {tokenizer.name} has no token {separator}. Use one of: {known}.")
        return (token_id,)
    return tuple(tokenizer.encode([separator], parse_special=True).ids.tolist())
