"""`TRMTokenizer`: a SentencePiece model with the tool-calling markers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from streamdata.support.errors import ConfigError, DataError
from streamdata.support.options import Options
from streamdata.tokenization.chat.tool_conversations import (
    BadExampleError,
    Conversation,
    ConversationEncoder,
    Parts,
    Truncate,
    parts_of,
)
from streamdata.tokenization.engines.sentencepiece_model import SentencePieceTokenizer

History = Sequence[Mapping[str, Any]]


class _EncodeOptions(Options):
    max_length: int | None = Field(ge=2)
    truncate: Truncate


@lru_cache(maxsize=8, typed=True)
def _checked(max_length: int | None, truncate: str) -> tuple[int | None, Truncate]:
    options = _EncodeOptions.checked("encode_conversation", {"max_length": max_length, "truncate": truncate})
    return options.max_length, options.truncate


class TRMTokenizer:
    """`tokenize` and `tool_calls` take it as it is. `num_truncated` counts the conversations that it has cut."""

    pad_token_id, unk_token_id, bos_token_id, eos_token_id = range(4)

    def __init__(self, model_path: str | os.PathLike[str]) -> None:
        self.name_or_path = os.path.expanduser(model_path)
        try:
            self._model = Path(self.name_or_path).read_bytes()
        except OSError as error:
            raise ConfigError(
                f"Tokenizer {self.name_or_path} cannot be read ({error.strerror}). "
                "Give the .model file that TRMTokenizer.train wrote."
            ) from None
        self._tokenizer = SentencePieceTokenizer(self._model, self.name_or_path)
        self._encoder = ConversationEncoder(self._tokenizer)
        self.vocab_size: int = self._tokenizer.vocab_size
        self.special_token_ids = dict(self._encoder.token_ids)
        self.num_truncated = 0

    @classmethod
    def train(
        cls,
        input_files: Any,
        output_path: str | os.PathLike[str],
        vocab_size: int = 32000,
        character_coverage: float = 0.9995,
        model_type: str = "unigram",
        **options: Any,
    ) -> Self:
        """Train on files of any format, or on a stream of records, and write `<output_path>.model`.

        Further options: `column` (default `text`; tool-calling records give their turns) and `max_sentences`.
        """
        from streamdata.trm.training import train_tokenizer

        options |= {"vocab_size": vocab_size, "character_coverage": character_coverage, "model_type": model_type}
        return cls(train_tokenizer(input_files, output_path, **options))

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, with nothing added."""
        ids: list[int] = self._tokenizer.encode([text]).ids.tolist()
        return ids

    def decode(self, ids: Iterable[Any]) -> str:
        """The text of a list, array or tensor of ids, with the markers written out."""
        numbers = list(map(int, ids))
        if (bad := next((number for number in numbers if not 0 <= number < self.vocab_size), None)) is not None:
            raise DataError(f"decode: id {bad} is outside the vocabulary of {self.name_or_path}. Check the ids.")
        return self._tokenizer.decode(numbers)

    def encode_conversation(
        self, history: History, max_length: int | None = 2048, *, truncate: Truncate = "left"
    ) -> dict[str, list[int]]:
        """`input_ids`, `role_ids` and `attention_mask`.

        One that is too long keeps BOS, EOS and its newest tokens, or with `truncate="right"` its oldest.
        """
        limit, side = _checked(max_length, truncate)
        return self._as_lists(self._encoder.encode_one(parts_of(history), limit, side))

    def encode_conversations(
        self, histories: Iterable[History], max_length: int | None = 2048, *, truncate: Truncate = "left"
    ) -> list[dict[str, list[int]]]:
        """`encode_conversation` of each, on all cores."""
        limit, side = _checked(max_length, truncate)
        conversations: list[Parts] = []
        for history in histories:
            try:
                conversations.append(parts_of(history))
            except BadExampleError as error:
                raise DataError(f"histories[{len(conversations)}]: {error}") from None
        return list(map(self._as_lists, self._encoder.encode_each(conversations, limit, side)))

    def _as_lists(self, conversation: Conversation) -> dict[str, list[int]]:
        ids, roles, truncated, _ = conversation
        self.num_truncated += truncated
        return {"input_ids": ids, "role_ids": roles, "attention_mask": [1] * len(ids)}

    def serialized_model_proto(self) -> bytes:
        """The model, under the name that SentencePiece gives it and `load_tokenizer` looks for."""
        return self._model

    def __len__(self) -> int:
        return self.vocab_size

    def __repr__(self) -> str:
        return f"TRMTokenizer({self.name_or_path!r})"
