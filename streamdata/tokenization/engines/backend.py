"""A tokenizer.json as the `tokenizers` library runs it. Its ids are right by definition."""

from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
import tokenizers

from streamdata.tokenization.base import Encoded
from streamdata.tokenization.engines.definition import BYTE_TOKEN, MARKS_SPACES, steps_of


class _Model(msgspec.Struct):
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: int | None = None
    byte_fallback: bool = False


class _Definition(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class Backend:
    """Everything that is costly to build from a tokenizer.json, shared by all who use the same one."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self.parts = msgspec.json.decode(definition, type=_Definition)
        self._built: dict[bool, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return backend_for, (self.definition,)

    def reference(self, parse_special: bool = True) -> Any:
        if parse_special not in self._built:
            self.adopt(tokenizers.Tokenizer.from_str(self.definition), parse_special)
        return self._built[parse_special]

    def adopt(self, built: Any, parse_special: bool = True) -> None:
        built.encode_special_tokens = not parse_special
        self._built.setdefault(parse_special, built)

    def encode(self, texts: list[str], parse_special: bool) -> Encoded:
        found = self.reference(parse_special).encode_batch_fast(texts, add_special_tokens=False)
        return Encoded.of([encoding.ids for encoding in found])

    @cached_property
    def vocab_size(self) -> int:
        added = (token["id"] + 1 for token in self.parts.added_tokens)
        reference = self.reference()
        size: int = max(reference.get_vocab_size(with_added_tokens=False), *added, 0)
        dense = all(reference.id_to_token(i) is None for i in range(size, size + 1024))
        return size if dense else max(reference.get_vocab().values()) + 1

    @property
    def is_byte_level(self) -> bool:
        return (self.parts.decoder or {}).get("type") == "ByteLevel"

    @cached_property
    def byte_lengths(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that is fixed: in byte-level tokenizers, and in Gemma's."""
        parts = self.parts
        only_splits = all(step["type"] == "Split" for step in steps_of(parts.pre_tokenizer))
        if not self.is_byte_level and not (
            parts.model.byte_fallback and parts.normalizer == MARKS_SPACES and only_splits
        ):
            return None
        lengths = np.zeros(self.vocab_size, dtype=np.int64)
        for token, token_id in self.reference().get_vocab().items():
            if self.is_byte_level:
                lengths[token_id] = len(token)
            else:
                lengths[token_id] = 1 if BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
        for added in self.parts.added_tokens:
            marks_spaces = added["normalized"] and not self.is_byte_level
            lengths[added["id"]] = len(
                (added["content"].replace("▁", " ") if marks_spaces else added["content"]).encode()
            )
        return lengths


@lru_cache(maxsize=8)
def backend_for(definition: str) -> Backend:
    return Backend(definition)
