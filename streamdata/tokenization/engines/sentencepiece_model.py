"""A bare SentencePiece `.model` file."""

import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from streamdata.support.errors import ConfigError
from streamdata.support.threads import available_cores
from streamdata.tokenization.base import Encoded, Tokenizer

_MARKER = re.compile(r"<[/|]?[A-Za-z_][\w|]*>")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, name: str) -> None:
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

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        if not parse_special:
            return Encoded.of(self.processor.encode(texts, num_threads=available_cores()) if texts else [])
        documents = []
        for text in texts:
            parts = self._split(text)
            pieces = ([self.special[part]] if i % 2 else self.processor.encode(part) for i, part in enumerate(parts))
            documents.append([token_id for piece in pieces for token_id in piece])
        return Encoded.of(documents)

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
        return "sentencepiece, the reference for a .model file"
