"""A bare SentencePiece `.model` file."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece

from streamdata.core.ragged import offsets_of
from streamdata.support.errors import ConfigError
from streamdata.support.threads import available_cores
from streamdata.tokenization.base import AWKWARD_TEXTS, Encoded, Tokenizer
from streamdata.tokenization.engines.accelerated import accelerator_for
from streamdata.tokenization.engines.backend import Backend, backend_for
from streamdata.tokenization.engines.sentencepiece_bpe import NotConvertibleError, converted

_MARKER = re.compile(r"<[/|]?[A-Za-z_][\w|]*>")
_REFERENCE = "sentencepiece, the reference for a .model file"
_PROBED_PIECES = 500


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, name: str, *, accelerate: bool = False) -> None:
        self.processor: Any = sentencepiece.SentencePieceProcessor()
        try:
            self.processor.LoadFromSerializedProto(model)
        except (RuntimeError, OSError):
            raise ConfigError(
                f"{name} is not a SentencePiece model. Give the .model file of one or, for any other kind of "
                "tokenizer, its folder or its tokenizer.json."
            ) from None
        processor = self.processor
        self.name, self.vocab_size = name, processor.get_piece_size()
        self._pieces: list[str] = processor.id_to_piece(list(range(self.vocab_size)))
        named = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id()}
        self.bos_id, self.eos_id, self.pad_id = (token_id if token_id >= 0 else None for token_id in named.values())
        self.prefix = () if self.bos_id is None else (self.bos_id,)
        self.template_variables = {f"{role}_token": self._pieces[i] for role, i in named.items() if i >= 0}
        self.special = self.added = {
            piece: i
            for i, piece in enumerate(self._pieces)
            if processor.is_control(i) or (_MARKER.fullmatch(piece) and not processor.is_unknown(i))
        }
        longest_first = sorted(self.special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._merges: Backend | None = None  # the model's merges, if an accelerator runs them exactly
        self._engine = self._choose_engine() if accelerate else _REFERENCE

    def _choose_engine(self) -> str:
        try:
            definition, self._preparation = converted(self.processor)
        except NotConvertibleError as error:
            return f"{_REFERENCE}; no accelerator is used, as {error}"
        merges = backend_for(definition)
        accelerator, reason = accelerator_for(merges)
        if accelerator is None:
            return reason.replace("the reference (tokenizers)", _REFERENCE)
        some = [piece.replace("▁", " ") for piece in self._pieces[:: max(1, self.vocab_size // _PROBED_PIECES)]]
        texts = [*AWKWARD_TEXTS, *some, "".join(some), " ".join(some)]
        wanted = Encoded.of([self.processor.encode(text) for text in texts])
        if not self._merged(texts, merges).equals(wanted):
            return f"{_REFERENCE}; the accelerator differed from it on a probe"
        self._merges = merges
        return reason

    @property
    def quick(self) -> bool:
        return self._merges is not None

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        if not parse_special:
            return self._encode_plain(texts)
        split = list(map(self._split, texts))  # text at the even places, and markers at the odd ones
        ids, offsets = self._encode_plain([part for parts in split for part in parts[::2]])
        marker_counts = [len(parts) // 2 for parts in split]
        firsts = offsets_of([count + 1 for count in marker_counts])
        markers = [self.special[marker] for parts in split for marker in parts[1::2]]
        return Encoded(np.insert(ids, np.delete(offsets, firsts), markers), offsets[firsts] + offsets_of(marker_counts))

    def _encode_plain(self, texts: list[str]) -> Encoded:
        if self._merges is not None:
            return self._merged(texts, self._merges)
        threads = min(len(texts), available_cores())
        return Encoded.of(self.processor.encode(texts, num_threads=threads) if texts else [])

    def _merged(self, texts: list[str], merges: Backend) -> Encoded:
        prepared = self._preparation.apply(texts, self.processor)
        ids, offsets = (accelerator_for(merges)[0] or merges).encode(prepared, parse_special=True)
        if not (unknown := ids >= self.vocab_size).any():
            return Encoded(ids, offsets)
        # SentencePiece writes one id for a whole run of unknown characters.
        repeats = unknown & np.roll(unknown, 1)
        repeats[offsets[offsets < len(ids)]] = False
        ids = np.where(unknown, np.int32(self.processor.unk_id()), ids)
        return Encoded(ids[~repeats], offsets - np.flatnonzero(repeats).searchsorted(offsets))

    def decode(self, ids: Sequence[int]) -> str:
        parts, start = [], 0
        for position, token_id in enumerate(ids):
            if self.processor.is_control(token_id):  # these would decode to nothing
                parts += [self.processor.decode(list(ids[start:position])), self._pieces[token_id]]
                start = position + 1
        return "".join([*parts, self.processor.decode(list(ids[start:]))])

    def vocabulary(self) -> dict[str, int]:
        return {piece: i for i, piece in enumerate(self._pieces)}

    def spell(self, character: str) -> list[int]:
        to_id = self.processor.piece_to_id
        as_bytes = [to_id(f"<0x{byte:02X}>") for byte in character.encode()]
        has_bytes = self.processor.is_byte(as_bytes[0])
        return as_bytes if has_bytes and self.processor.is_unknown(to_id(character)) else [to_id(character)]

    def definition(self) -> Any:
        return self.processor.serialized_model_proto()

    def engine(self) -> str:
        return self._engine
