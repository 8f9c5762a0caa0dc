"""A tokenizer.json as the `tokenizers` library runs it. Its ids are right by definition."""

from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
import tokenizers

from streamdata.tokenization.base import Encoded


class _Model(msgspec.Struct):
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: int | None = None


class _Definition(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []
    normalizer: dict[str, Any] | None = None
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

    @cached_property
    def byte_lengths(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that is fixed."""
        if (self.parts.decoder or {}).get("type") != "ByteLevel":
            return None
        lengths = np.zeros(self.vocab_size, dtype=np.int64)
        for token, token_id in self.reference().get_vocab().items():
            lengths[token_id] = len(token)
        for added in self.parts.added_tokens:
            lengths[added["id"]] = len(added["content"].encode())
        return lengths


@lru_cache(maxsize=8)
def backend_for(definition: str) -> Backend:
    return Backend(definition)
