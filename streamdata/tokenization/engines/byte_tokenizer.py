"""The built-in tokenizer `bytes`: UTF-8 bytes, and id 256 as EOS."""

from collections.abc import Sequence

import numpy as np

from streamdata.core.ragged import offsets_of
from streamdata.tokenization.base import Encoded, Tokenizer

EOS, EOS_ID = "<eos>", 256
_STAND_IN = 0xFF  # never occurs in UTF-8


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        self.name, self.vocab_size, self.eos_id = "bytes", EOS_ID + 1, EOS_ID
        self.special = self.added = {EOS: EOS_ID}
        self.template_variables = {"eos_token": EOS}

    def _encode(self, texts: list[str], parse_special: bool) -> Encoded:
        documents = [text.encode() for text in texts]
        if parse_special:
            documents = [document.replace(EOS.encode(), bytes([_STAND_IN])) for document in documents]
        ids = np.frombuffer(b"".join(documents), dtype=np.uint8).astype(np.int32)
        if parse_special:
            ids[ids == _STAND_IN] = EOS_ID
        return Encoded(ids, offsets_of(list(map(len, documents))))

    @property
    def byte_lengths(self) -> np.ndarray:
        return np.array([1] * EOS_ID + [len(EOS)])

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(EOS.encode() if i == EOS_ID else bytes([i]) for i in ids).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        return {**{chr(i) if i < 0x80 else f"<0x{i:02X}>": i for i in range(EOS_ID)}, EOS: EOS_ID}

    def spell(self, character: str) -> list[int]:
        return list(character.encode())

    @property
    def quick(self) -> bool:
        return True

    def engine(self) -> str:
        return "built in"
