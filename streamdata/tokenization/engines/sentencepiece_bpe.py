"""Writes the merges of a BPE SentencePiece model as a tokenizer.json, which accelerators can run.

Where a model does more to a text than mark its spaces, SentencePiece does that, as no other library does it alike.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamdata.tokenization.engines.definition import MARKS_SPACES

# The numbers of fields and of their values in sentencepiece_model.proto.
_PIECES, _TRAINER_SPEC, _NORMALIZER_SPEC = 1, 2, 3
_KIND_OF_PIECE, _KIND_OF_MODEL, _SPACES_LAST = 3, 3, 24
_CHARACTER_MAP, _ADDS_SPACE, _REMOVES_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_NORMAL, _USER_DEFINED, _UNUSED = 1, 4, 5
_BPE = 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


class NotConvertibleError(Exception):
    """No tokenizer.json is sure to give this model's ids. The message says why."""


class Preparation(NamedTuple):
    """What is done to a text before the tokenizer.json gets it."""

    normalizes: bool
    opening: str  # put before a text that is not normalized
    marks_spaces: bool  # as the tokenizer.json would do so only after it has looked for user-defined pieces

    def apply(self, texts: list[str], processor: Any) -> list[str]:
        if self.normalizes:
            return list(map(processor.normalize, texts))
        opened = [text and self.opening + text for text in texts] if self.opening else texts
        return [text.replace(" ", "▁") for text in opened] if self.marks_spaces else opened


def converted(processor: Any) -> tuple[str, Preparation]:
    """The tokenizer.json, and what it needs of its texts.

    If the model has no pieces for bytes, they get ids after its last, and stand for its unknown piece.
    """
    fields = list(_fields(processor.serialized_model_proto()))
    trainer, normalizer = (dict(_fields(dict(fields).get(spec, b""))) for spec in (_TRAINER_SPEC, _NORMALIZER_SPEC))
    if trainer.get(_KIND_OF_MODEL) != _BPE:
        raise NotConvertibleError("it is not a BPE model")
    kinds = [dict(_fields(piece)).get(_KIND_OF_PIECE, _NORMAL) for number, piece in fields if number == _PIECES]
    pieces: list[str] = processor.id_to_piece(list(range(len(kinds))))
    scores = {piece: processor.get_score(i) for i, piece in enumerate(pieces) if kinds[i] == _NORMAL}
    whole = {piece: i for i, piece in enumerate(pieces) if kinds[i] == _USER_DEFINED}
    characters = {piece for piece in pieces if len(piece) == 1}
    if _UNUSED in kinds or not set("".join(scores)) <= characters <= scores.keys() | whole.keys():
        raise NotConvertibleError("it has unused pieces, or characters that are not ordinary pieces")
    merged = {piece: score for piece, score in scores.items() if len(piece) > 1}
    if _ties_matter(merged):
        raise NotConvertibleError("some of its pieces have the same score")

    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    for byte in range(256):
        vocabulary.setdefault(f"<0x{byte:02X}>", len(vocabulary))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(merged, key=lambda piece: (merged[piece], len(piece)), reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    preparation = Preparation(
        normalizes=bool(
            normalizer.get(_CHARACTER_MAP)
            or normalizer.get(_REMOVES_SPACES, True)
            or not normalizer.get(_ESCAPES_SPACES, True)
            or trainer.get(_SPACES_LAST)
        ),
        opening=" " if normalizer.get(_ADDS_SPACE, True) else "",
        marks_spaces=not {" ", "▁"}.isdisjoint("".join(whole)),
    )
    definition = {
        "added_tokens": [{"id": i, "content": piece, **flags} for piece, i in whole.items()],
        "normalizer": None if preparation.normalizes or preparation.marks_spaces else MARKS_SPACES,
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    return json.dumps(definition), preparation


def _ties_matter(scores: dict[str, float]) -> bool:
    """Of two merges with one score SentencePiece makes the leftmost, and a tokenizer.json the one that it lists first.

    That is the same for runs of one character that are part of no other piece, as Llama's runs of spaces are.
    """
    counts = Counter(scores.values())
    for shared in (score for score, count in counts.items() if count > 1):
        characters = set("".join(piece for piece, score in scores.items() if score == shared))
        pair = min(characters) * 2
        if len(characters) > 1 or any(pair in piece and score != shared for piece, score in scores.items()):
            return True
    return False


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbers and values of a protobuf message's fields. sentencepiece tells no piece's or model's kind."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte, position = message[position], position + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            width = _FIXED_WIDTHS.get(wire_type) or varint()
            position += width
            yield number, message[position - width : position]
