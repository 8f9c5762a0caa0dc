"""The one interface that every tokenizer is used through."""

import gc
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, groupby, pairwise, takewhile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from streamdata.core.ragged import Ids, Indices, inserted, offsets_of, splice, view_of
from streamdata.support.errors import ConfigError

Span = tuple[int, int]

USUAL_EOS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "[SEP]", "[EOS]")

# Part of every saved state's fingerprint: never change it.
_FINGERPRINT_TEXT = "It's 2048 o'clock,  isn't  it?\n\n\tdef f(x): return x**2 # Ünïcode e\u0301 ﬁ 한국어 漢字 🙂 WORLD"

# Texts on which two ways of tokenizing are likely to differ. They too are part of saved states.
AWKWARD_TEXTS = (
    "The quick brown fox doesn't jump; IT'S 12345678 o'clock, they'LL say, and we've 3.14159 or 1,000,000.",
    "",
    " ",
    "  two leading, trailing  \n\n\n\ttabs\t\tand \r\n line ends \r \x0b\x0c\x1f\x85\xa0\u2028\u3000 end   ",
    "def f(x):\n        return {'a': x**2, \"b\": [1,2]}  # --> https://example.com/a_b?c=d&e=%20\n\n",
    "한국어 문장입니다. 日本語のテキスト、中文。Tiếng Việt, Ελληνικά, русский, العربية, हिन्दी, ไทย",
    "naïve café ß ǅ İ ſ ½ ² ٣ 🙂 👩‍👩‍👧 🇰🇷 \ufeff\u200b\ufffd ▁word ▁▁ camelCaseHTTPServer",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 20 + "9" * 41,
    "Page  7 of\n\n12,\t\t3rd",
)


class Encoded(NamedTuple):
    """The ids of several texts, end to end."""

    ids: Ids
    offsets: Indices

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Encoded":
        offsets = offsets_of(list(map(len, documents)))
        return cls(np.fromiter(chain.from_iterable(documents), np.int32, int(offsets[-1])), offsets)

    @classmethod
    def of_arrays(cls, documents: Sequence[Any]) -> "Encoded":
        """Each is a contiguous array, with 32 bits an id."""
        return cls(np.frombuffer(bytearray().join(documents), np.int32), offsets_of(list(map(len, documents))))

    def document(self, index: int) -> Ids:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def equals(self, other: "Encoded") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.offsets, other.offsets)

    def holding(self, table: np.ndarray) -> list[int]:
        """The documents with an id that `table` marks."""
        # Marked ids mostly lie at the ends of the vocabulary, so a quick pass or two nearly always settles it.
        if not len(self.ids) or not (up_to_highest := table[: self.ids.max() + 1]).any():
            return []
        if not up_to_highest[self.ids.min() :].any():
            return []
        found = np.searchsorted(self.offsets, np.flatnonzero(table.take(self.ids)), side="right") - 1
        return list(dict.fromkeys(found.tolist()))

    def replacing(self, documents: dict[int, Ids]) -> "Encoded":
        if not documents:
            return self
        parts = [documents[i] if i in documents else self.document(i) for i in range(len(self.offsets) - 1)]
        return Encoded(splice(list(map(view_of, parts))), offsets_of(list(map(len, parts))))


class Tokenizer(ABC):
    name: str
    vocab_size: int
    eos_id: int | None
    pad_id: int | None = None
    bos_id: int | None = None
    prefix: tuple[int, ...] = ()  # what the reference puts around a document by itself
    suffix: tuple[int, ...] = ()
    special: dict[str, int]  # control tokens, which text must not produce by accident
    added: dict[str, int]  # every token that is matched whole before the text is split
    template_variables: dict[str, Any]
    chat_template: str | dict[str, str] | None = None

    @abstractmethod
    def _encode(self, texts: list[str], parse_special: bool) -> Encoded: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def spell(self, character: str) -> list[int]:
        """The ids of one character in the middle of a word."""

    @abstractmethod
    def engine(self) -> str:
        """Which code does the work, and why."""

    def definition(self) -> Any:
        """Whatever decides the ids besides the vocabulary, as JSON values or bytes."""
        return None

    @property
    def quick(self) -> bool:
        """Whether it is about as fast as parsing, and so is best given much text at a time."""
        return False

    @property
    def byte_lengths(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that is fixed."""
        return None

    def normalizes(self, text: str) -> bool:
        """Whether the ids may stand for other bytes than those of this text."""
        return False

    def encode(self, texts: list[str], *, parse_special: bool = False) -> Encoded:
        """The ids of each text, with nothing added."""
        encoded = self._encode(texts, parse_special)
        if parse_special:
            return encoded
        # Some vocabularies reach a control token as an ordinary piece, even with matching switched off.
        holders = encoded.holding(self._is_special)
        return encoded.replacing({i: self.spell_out(encoded.document(i), self.special) for i in holders})

    def encode_before(self, texts: list[str], separator: int) -> Encoded:
        """As `encode`, for texts that `wrap` will end with `separator`. Where that is cheaper, they have it already."""
        return self.encode(texts)

    def without(self, encoded: Encoded, tokens: dict[str, int]) -> Encoded:
        """`encoded` with each of `tokens` written as its characters."""
        holders = encoded.holding(self.table_of(list(tokens.values()))) if tokens else []
        return encoded.replacing({i: self.spell_out(encoded.document(i), tokens) for i in holders})

    def spell_out(self, ids: Ids, tokens: dict[str, int]) -> Ids:
        """`ids` with each of `tokens` written as its characters."""
        texts = {token_id: text for text, token_id in tokens.items()}
        parts = (chain.from_iterable(map(self.spell, texts[i])) if i in texts else (i,) for i in ids.tolist())
        return np.fromiter(chain.from_iterable(parts), np.int32)

    def cover(self, texts: list[str], encoded: Encoded, spans: Sequence[Sequence[Span]]) -> list[Span]:
        """The spans of `encoded.ids` (from `parse_special`) that touch these spans of each text, in any order."""
        if not any(spans):
            return []
        covered: list[Span] = []
        byte_edges: list[int] = []
        lengths = self.byte_lengths
        # Where each id starts among the bytes of all the texts, and where the last one ends.
        starts = np.zeros(len(encoded.ids) + 1, np.int64) if lengths is None else offsets_of(lengths.take(encoded.ids))
        bounds = pairwise(starts[encoded.offsets].tolist())
        for i, (text, text_spans, (first, last)) in enumerate(zip(texts, spans, bounds, strict=True)):
            if not text_spans:
                continue
            *edges, size = _in_bytes(text, [*chain.from_iterable(text_spans), len(text)])
            if 0 < size == last - first and not self.normalizes(text):
                byte_edges += [first + edge for edge in edges]
            else:
                offset = int(encoded.offsets[i])
                covered += [(offset + a, offset + b) for a, b in self._cover(text, encoded.document(i), text_spans)]
        firsts, lasts = starts[1:].searchsorted(byte_edges[::2], "right"), starts[:-1].searchsorted(byte_edges[1::2])
        return [*covered, *zip(firsts.tolist(), lasts.tolist(), strict=True)]

    def _cover(self, text: str, ids: Ids, spans: Sequence[Span]) -> list[Span]:
        """`cover` for one text, whose bytes do not tell where its ids lie."""
        return cover_by_prefixes(lambda part: self.encode([part], parse_special=True).ids, text, ids, spans)

    def token_id(self, token: str) -> int | None:
        if token in self.added:
            return self.added[token]
        return self.vocabulary().get(token)

    def require_eos(self, purpose: str) -> int:
        if self.eos_id is None:
            raise ConfigError(f"Tokenizer {self.name} has no EOS token, which {purpose}.")
        return self.eos_id

    @property
    def padding_id(self) -> int:
        return next(token_id for token_id in (self.pad_id, self.eos_id, 0) if token_id is not None)

    @cached_property
    def _is_special(self) -> np.ndarray:
        return self.table_of(list(self.special.values()))

    def table_of(self, ids: list[int]) -> np.ndarray:
        table = np.zeros(self.vocab_size, dtype=bool)
        table[ids] = True
        return table

    @cached_property
    def fingerprint(self) -> str:
        """Of what it does, not of its name or files, which differ between copies and library versions."""
        vocabulary = sorted((token_id, token) for token, token_id in self.vocabulary().items())
        facts = [vocabulary, self.encode([_FINGERPRINT_TEXT]).ids.tolist(), self.prefix, self.suffix, self.eos_id]
        return f"{self.vocab_size} ids, {xxhash.xxh64_hexdigest(json.dumps([*facts, self.padding_id]).encode())}"

    @cached_property
    def definition_digest(self) -> str:
        """Of the rules that one sample of text cannot show: the merges, the scores, and how text is split."""
        return xxhash.xxh64_hexdigest(msgspec.json.encode(self.definition(), order="sorted"))

    def settings(self) -> dict[str, str]:
        """For a saved state. One that is older than the second key is compared by the first alone."""
        with collector_paused():
            return {"tokenizer": self.fingerprint, "tokenizer@definition": self.definition_digest}


def common_start(*texts: str) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))


def stems_of(markers: Iterable[str]) -> dict[str, str]:
    """By first character, what all the markers with it begin with. That character, then its stem, are quick to find."""
    return {initial: common_start(*alike) for initial, alike in groupby(sorted(markers), lambda marker: marker[0])}


@contextmanager
def collector_paused() -> Iterator[None]:
    """A vocabulary's many small objects would set off full collections, which are slow once torch is loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _in_bytes(text: str, positions: list[int]) -> list[int]:
    if text.isascii():
        return positions
    in_bytes, done, size = [], 0, 0
    for position in positions:
        size = size + len(text[done:position].encode()) if position >= done else len(text[:position].encode())
        in_bytes.append(size)
        done = position
    return in_bytes


def cover_by_prefixes(encode: Callable[[str], Ids], text: str, ids: Ids, spans: Sequence[Span]) -> list[Span]:
    """`Tokenizer.cover` without offsets: a position lies where the ids of the text before it stop agreeing."""

    def agreeing(position: int) -> tuple[int, bool]:
        before = encode(text[:position])
        shared = min(len(before), len(ids))
        differing = np.flatnonzero(before[:shared] != ids[:shared])
        return (int(differing[0]), True) if len(differing) else (shared, False)

    return [(agreeing(start)[0], sum(agreeing(stop))) for start, stop in spans]


def wrap(encoded: Encoded, prefix: Sequence[int], *suffixes: Sequence[int]) -> Encoded:
    """Put `prefix` before each document and each suffix after it, wherever it does not stand already."""
    for tokens, at_start in [(prefix, True), *((suffix, False) for suffix in suffixes)]:
        ids, offsets = encoded
        if not len(tokens):
            continue
        edges = offsets[:-1] if at_start else offsets[1:]
        present = np.diff(offsets) >= len(tokens)
        for place, token in enumerate(tokens, 0 if at_start else -len(tokens)):
            present[present] = ids[edges[present] + place] == token
        if not present.all():
            encoded = Encoded(inserted(ids, edges[~present], tokens), offsets + offsets_of(~present * len(tokens)))
    return encoded
