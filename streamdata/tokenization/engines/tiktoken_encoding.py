"""A `tiktoken.Encoding`."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streamdata.core.ragged import Ids
from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import USUAL_EOS, Encoded, Tokenizer

_USUAL_BOS = ("<s>", "<bos>", "<|bos|>", "<|startoftext|>", "<|begin_of_text|>", "[BOS]")
_LONG_GAP = re.compile(r"\s{1000,}")


class TiktokenTokenizer(Tokenizer):
    """An encoding names no EOS or BOS, so they are known by their usual spellings. Like tiktoken, it adds neither."""

    def __init__(self, encoding: Any) -> None:
        self._encoding, self.name, self.vocab_size = encoding, encoding.name, encoding.n_vocab
        # tiktoken's guide to making an encoding reads these attributes too.
        if missing := [byte for byte in range(256) if bytes([byte]) not in encoding._mergeable_ranks]:
            raise ConfigError(
                f"Tokenizer {self.name} has no token for the byte {missing[0]:#04x}, so tiktoken cannot encode every "
                "text with it. Give each of the 256 bytes a rank."
            )
        self.special = self.added = dict(encoding._special_tokens)
        bos, eos = (
            next((token for token in spellings if token in self.special), None)
            for spellings in (_USUAL_BOS, ("<|endoftext|>", *USUAL_EOS))
        )
        self.bos_id, self.eos_id = (None if token is None else self.special[token] for token in (bos, eos))
        self.template_variables = {role: token for role, token in (("bos_token", bos), ("eos_token", eos)) if token}

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        allowed = set(self.special if parse_special else ())
        return Encoded.of_arrays([self._ids(text, allowed) for text in texts])

    def _ids(self, text: str, allowed: set[str]) -> Ids:
        try:  # unlike `encode`, this raises at a lone surrogate, so that the repair is counted
            ids: Ids = self._encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())
        except ValueError:
            # tiktoken's pattern gives up on a gap of about a million characters, so such a gap is encoded in halves.
            if (gap := max(_LONG_GAP.finditer(text), key=lambda match: len(match[0]), default=None)) is None:
                raise
            middle = sum(gap.span()) // 2
            return np.concatenate([self._ids(text[:middle], allowed), self._ids(text[middle:], allowed)])
        return ids

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        """By id. Most encodings leave some ids unused."""
        tokens = {token_id: token for token, token_id in self._encoding._mergeable_ranks.items()}
        tokens |= {token_id: token.encode() for token, token_id in self.special.items()}
        return [tokens.get(token_id, b"") for token_id in range(self.vocab_size)]

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array(list(map(len, self._token_bytes)))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._token_bytes[i] for i in ids).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        ranks = self._encoding._mergeable_ranks
        return {token.decode(errors="surrogateescape"): token_id for token, token_id in ranks.items()} | self.special

    def spell(self, character: str) -> list[int]:
        return list(self._encoding.encode_ordinary(character))

    def definition(self) -> Any:
        return self._encoding._pat_str  # the ranks are the ids, and so are in the vocabulary

    def engine(self) -> str:
        return "tiktoken, the reference for an Encoding"
