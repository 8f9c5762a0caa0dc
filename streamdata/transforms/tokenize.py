"""`tokenize`: a column of text to documents of ids."""

import re
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from pydantic import Field, StrictInt

from streamdata.core.chaining import transform
from streamdata.core.chunks import Documents, Records
from streamdata.core.cursor import Scope
from streamdata.core.errors import ConfigError
from streamdata.core.options import Options
from streamdata.core.stage import Kind, PerItem, Stage
from streamdata.core.surrogates import SURROGATE_ERRORS
from streamdata.tokenization.base import Tokenizer, wrap
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.columns import texts_of, without_surrogates

_SLOW_CHUNK_BYTES = 1 << 18


class TokenizerOptions(Options):
    tokenizer: Any = Field(description="A Hub name, a folder, a tokenizer.json, a .model file, 'bytes', or an object.")
    accelerate: bool = Field(True, description="Use a faster engine wherever it gives the same ids.")


class TokenizeOptions(TokenizerOptions):
    column: str = "text"
    separator: StrictInt | str | Literal[False] | None = Field(
        None, description="What ends each document: text, a token or an id. Default: EOS. False: nothing."
    )
    parse_special: bool = Field(False, description="Turn special-token strings in the text into their ids.")


class TokenizerKeywords(TypedDict, total=False):
    accelerate: bool


class _Keywords(TokenizerKeywords, total=False):
    column: str
    separator: int | str | Literal[False] | None
    parse_special: bool


@transform(TokenizeOptions, "records")
def tokenize(source: Stage, tokenizer: Any, **options: Unpack[_Keywords]) -> Stage:
    """Turn `column=` into `input_ids`: the reference tokenizer's, then one `separator=` (EOS by default).

    Special-token strings in the text stay text unless `parse_special=True`.
    """
    checked = TokenizeOptions.checked("tokenize", {"tokenizer": tokenizer, **options})
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    return Tokenize(source, loaded, checked, separator_ids(loaded, checked.separator))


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

    @property
    def chunk_bytes(self) -> int | None:
        return None if self.tokenizer.quick else _SLOW_CHUNK_BYTES

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return frozenset({self.options.column})

    def apply(self, chunk: Records, scope: Scope) -> Documents:
        chunk, texts = texts_of(chunk, self.options.column, scope)
        parse_special = self.options.parse_special
        try:
            encoded = self.tokenizer.encode(texts, parse_special=parse_special)
        except SURROGATE_ERRORS:
            encoded = self.tokenizer.encode(without_surrogates(chunk, texts, scope), parse_special=parse_special)
        if not parse_special:
            encoded = self.tokenizer.without(encoded, self._unflagged_separator())
        ids, offsets = wrap(encoded, self.tokenizer.prefix, self.tokenizer.suffix, self.separator)
        documents = Documents(chunk.tags, offsets, {"input_ids": ids})
        if (empty := documents.lengths == 0).any():
            scope.drop(chunk.tags[empty], "empty")
            return documents.pick(np.flatnonzero(~empty))
        return documents

    def _unflagged_separator(self) -> dict[str, int]:
        """A separator such as `<end_of_turn>` must not come from the text, even if it is not flagged as special."""
        added, special = self.tokenizer.added, self.tokenizer.special
        return {text: i for text, i in added.items() if (i,) == self.separator and text.strip() and text not in special}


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
