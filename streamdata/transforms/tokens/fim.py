"""Fill in the middle: a document is cut in three, and its middle is moved to the end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydantic import Field, StrictInt

from streamdata.core.chunks import Tags
from streamdata.core.keyed import draw
from streamdata.core.ragged import Ids, offsets_of, splice, view_of
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.tokenization.base import Encoded, Tokenizer

# For the prefix, the middle and the suffix.
_USUAL_TOKENS = (
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    ("<fim-prefix>", "<fim-middle>", "<fim-suffix>"),
    ("▁<PRE>", "▁<MID>", "▁<SUF>"),
)
_LEAD = "☺"  # merges with nothing

Token = StrictInt | str


class FimOptions(Options):
    rate: float = Field(0.5, ge=0, le=1, description="The share of documents that are rearranged.")
    spm: float = Field(0.5, ge=0, le=1, description="The share of those whose suffix comes before their prefix.")
    tokens: tuple[Token, Token, Token] | None = Field(
        None, description="That mark the prefix, the middle and the suffix. Default: the tokenizer's own."
    )


@dataclass(frozen=True)
class Fim:
    options: FimOptions
    markers: tuple[int, ...]  # of the prefix, the middle and the suffix
    lead: tuple[int, ...]  # the ids of `_LEAD`, if the tokenizer puts a space before every text
    frame: tuple[str, str] = ("", "")  # markers that a text may begin and end with, and that go around the whole anyway

    @classmethod
    def of(cls, tokenizer: Tokenizer, options: FimOptions) -> "Fim":
        usual = (names for names in _USUAL_TOKENS if all(name in tokenizer.added for name in names))
        remedy = "Name three of its tokens or ids with tokens, or add them to the tokenizer and the model."
        if (tokens := options.tokens or next(usual, None)) is None:
            raise ConfigError(f"tokenize.fim: {tokenizer.name} has no tokens such as <fim_prefix>. {remedy}")
        markers = []
        for token in tokens:
            marker = token if isinstance(token, int) else tokenizer.token_id(token)
            if marker is None or not 0 <= marker < tokenizer.vocab_size:
                raise ConfigError(f"tokenize.fim: {tokenizer.name} has no token {token}. {remedy}")
            markers.append(marker)
        if len(set(markers)) < len(markers):
            raise ConfigError("tokenize.fim: the parts could not be told apart. Name three different tokens.")
        adds_space = "a b" in tokenizer.decode(tokenizer.encode(["a", "b"]).ids.tolist())
        return cls(options, tuple(markers), tuple(tokenizer.encode([_LEAD]).ids.tolist()) if adds_space else ())

    def encode(self, texts: list[str], tags: Tags, key: int, encode: Callable[[list[str]], Encoded]) -> Encoded:
        """What is drawn for a text depends on the key and on its record alone."""
        keys = draw(draw(key, tags["group"] + tags["copy"].astype(np.uint64)), tags["index"])
        lots = ((draw(keys[:, None], np.arange(4)) >> np.uint64(11)) / 2**53).tolist()
        parts: list[str] = []
        orders: list[bool | None] = []  # whether the suffix comes first; None for a text that stays whole
        continuing: list[int] = []  # the parts that do not begin their document
        for whole, (chosen, order, *points) in zip(texts, lots, strict=True):
            text = whole.removeprefix(self.frame[0]).removesuffix(self.frame[1])
            if not text or chosen >= self.options.rate:
                parts.append(whole)
                orders.append(None)
                continue
            first, second = sorted(int(point * (len(text) + 1)) for point in points)
            continuing += [len(parts) + i for i, cut in ((1, first), (2, second)) if cut]
            parts += [text[:first], text[first:second], text[second:]]
            orders.append(order < self.options.spm)
        return self._arranged(self._ids(parts, continuing, encode), orders)

    def _ids(self, parts: list[str], continuing: list[int], encode: Callable[[list[str]], Encoded]) -> list[Ids]:
        """A space that the tokenizer adds would end up within a word, so a lead takes it and is cut off again."""
        led = set(continuing if self.lead else ())
        encoded = encode([_LEAD + part if i in led else part for i, part in enumerate(parts)])
        ids = [encoded.document(i) for i in range(len(parts))]
        for i in led:
            apart = tuple(ids[i][: len(self.lead)].tolist()) == self.lead
            ids[i] = ids[i][len(self.lead) :] if apart else encode([parts[i]]).ids
        return ids

    def _arranged(self, ids: list[Ids], orders: list[bool | None]) -> Encoded:
        pre, mid, suf = (view_of([marker]) for marker in self.markers)
        parts, documents = map(view_of, ids), []
        for suffix_first in orders:
            if suffix_first is None:
                documents.append([next(parts)])
                continue
            prefix, middle, suffix = next(parts), next(parts), next(parts)
            ahead = [pre, suf, suffix, mid, prefix] if suffix_first else [pre, prefix, suf, suffix, mid]
            documents.append([*ahead, middle])
        lengths = [sum(map(len, pieces)) for pieces in documents]
        return Encoded(splice([piece for pieces in documents for piece in pieces]), offsets_of(lengths))
