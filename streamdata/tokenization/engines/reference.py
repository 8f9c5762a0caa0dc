"""Hugging Face tokenizers. Whatever these give is right by definition."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamdata.core.ragged import Ids
from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import AWKWARD_TEXTS, USUAL_EOS, Encoded, Span, Tokenizer
from streamdata.tokenization.engines.accelerated import Accelerated, accelerator_for
from streamdata.tokenization.engines.backend import backend_for
from streamdata.tokenization.engines.definition import MARKS_SPACES, rules_of, tables_of

_SAMPLES = ("Hello world.", " two  spaces\nand a line", "Ünï 한국어 12345")


class FastTokenizer(Tokenizer):
    """A `tokenizers.Tokenizer`, bare or inside a transformers tokenizer."""

    def __init__(self, built: Any, name: str, wrapper: Any, *, accelerate: bool, owned: bool) -> None:
        self._backend, self._accelerate = backend_for(built.to_str()), accelerate
        if owned:
            self._backend.adopt(built)
        model, added = self._backend.parts.model, self._backend.parts.added_tokens
        if model.dropout:
            raise ConfigError(f"Tokenizer {name} uses BPE dropout, so its ids are random. Set its dropout to null.")
        self.name, self.vocab_size = name, self._backend.vocab_size
        self.added = {token["content"]: token["id"] for token in added}
        self.special = {
            token["content"]: token["id"]
            for token in added
            if token["special"] and token["content"] != model.unk_token and token["id"] != model.unk_id
        }
        if wrapper is not None:
            _adopt_facts(self, wrapper)
            return
        reference = self._backend.reference()
        whole, bare = (reference.encode(_SAMPLES[0], add_special_tokens=flag).ids for flag in (True, False))
        self.prefix, self.suffix = _surroundings(whole, bare, name)
        self.eos_id = next((self.added[token] for token in USUAL_EOS if token in self.added), None)
        self.bos_id, self.pad_id = next(iter(self.prefix), None), self.added.get("<pad>", self.added.get("[PAD]"))
        named = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        self.template_variables = {role: reference.id_to_token(i) for role, i in named.items() if i is not None}

    def agrees_with(self, wrapper: Any) -> bool:
        """Whether the wrapper leaves the work to its backend, as all but a few do."""
        reference = self._backend.reference()
        return all(
            wrapper(text, add_special_tokens=False)["input_ids"] == reference.encode(text, add_special_tokens=False).ids
            for text in _SAMPLES
        )

    @property
    def _accelerator(self) -> Accelerated | None:
        return accelerator_for(self._backend)[0] if self._accelerate else None

    @property
    def quick(self) -> bool:
        return self._accelerator is not None

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        return (self._accelerator or self._backend).encode(texts, parse_special)

    def encode_before(self, texts: list[str], separator: int) -> Encoded:
        if (accelerator := self._accelerator) is None:
            return self.encode(texts)
        return accelerator.encode_joined(texts, separator, self.encode)

    @property
    def byte_lengths(self) -> np.ndarray | None:
        return self._backend.byte_lengths

    def normalizes(self, text: str) -> bool:
        if text.isascii() or self._backend.parts.normalizer in (None, MARKS_SPACES):
            return False
        return self._backend.parts.normalizer != {"type": "NFC"} or not unicodedata.is_normalized("NFC", text)

    def _cover(self, text: str, ids: Ids, spans: Sequence[Span]) -> list[Span]:
        edges = np.array(spans, dtype=np.int64).reshape(-1, 2)
        offsets = self._backend.reference().encode(text, add_special_tokens=False).offsets
        starts, stops = np.maximum.accumulate(np.array(offsets, dtype=np.int64).reshape(-1, 2)).T
        first, last = np.searchsorted(stops, edges[:, 0], side="right"), np.searchsorted(starts, edges[:, 1])
        return list(zip(first.tolist(), last.tolist(), strict=True))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.reference().decode(list(ids), skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.reference().get_vocab())

    def spell(self, character: str) -> list[int]:
        reference = self._backend.reference()
        if self._backend.is_byte_level:
            return list(reference.encode(character, add_special_tokens=False).ids)
        return [token.id for token in reference.model.tokenize(character)]

    def definition(self) -> Any:
        return rules_of(self._backend.definition), tables_of(self._backend.definition)

    def engine(self) -> str:
        return accelerator_for(self._backend)[1] if self._accelerate else "the reference, as accelerate is off"


class SlowTokenizer(Tokenizer):
    """A transformers tokenizer that does its work in Python."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self._wrapper, self.name = wrapper, name
        self.vocab_size = max(self.vocabulary().values()) + 1
        self.added = dict(wrapper.get_added_vocab())
        named = zip(wrapper.all_special_tokens, wrapper.all_special_ids, strict=False)
        self.special = {token: token_id for token, token_id in named if token_id != wrapper.unk_token_id}
        _adopt_facts(self, wrapper)

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special, "verbose": False}
        return Encoded.of([self._wrapper(text, **options)["input_ids"] for text in texts])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._wrapper.decode(list(ids)))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._wrapper.get_vocab())

    def spell(self, character: str) -> list[int]:
        return list(self._encode([character], parse_special=False).ids.tolist())

    def definition(self) -> Any:
        """Its rules are code, so they are known only by what they do, and by the tables that most such classes keep."""
        model, ranks = (getattr(self._wrapper, name, None) for name in ("sp_model", "bpe_ranks"))
        tables = (
            model.serialized_model_proto() if model is not None else sorted(ranks, key=ranks.get) if ranks else None
        )
        return tables, self.added, [self.encode([text]).ids.tolist() for text in AWKWARD_TEXTS]

    def engine(self) -> str:
        return "the reference, in Python, as this tokenizer has no tokenizer.json to accelerate"


def _adopt_facts(tokenizer: Tokenizer, wrapper: Any) -> None:
    whole, bare = (wrapper(_SAMPLES[0], add_special_tokens=flag)["input_ids"] for flag in (True, False))
    tokenizer.prefix, tokenizer.suffix = _surroundings(whole, bare, tokenizer.name)
    tokenizer.eos_id = wrapper.sep_token_id if wrapper.eos_token_id is None else wrapper.eos_token_id
    tokenizer.bos_id, tokenizer.pad_id = wrapper.bos_token_id, wrapper.pad_token_id
    tokenizer.template_variables, tokenizer.chat_template = dict(wrapper.special_tokens_map), wrapper.chat_template


def _surroundings(whole: list[int], bare: list[int], name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return tuple(whole[:start]), tuple(whole[start + len(bare) :])
    raise ConfigError(f"Tokenizer {name} changes a text's ids when it adds special tokens. Use another tokenizer.")
