"""Which added tokens an accelerator may find in other places than the reference.

The reference first finds the tokens that are not `normalized`, then normalizes the rest of the text and finds the
others there. An accelerator finds all of them in one pass over the text as it was written.
"""

import unicodedata
from typing import Any

from streamdata.tokenization.definition import steps_of

_SPACE_MARK = "▁"


def doubtful_added_tokens(tokens: list[dict[str, Any]]) -> set[int]:
    """Those that take white space along or must stand alone, and those that can hide a token which goes first."""
    first = {token["content"] for token in tokens if not token["normalized"]}
    beginnings = {text[:stop] for text in first for stop in range(1, len(text))}

    def can_hide(text: str) -> bool:
        tails = (text[start:] for start in range(len(text)))
        return any(tail in beginnings or any(tail[: n + 1] in first for n in range(len(tail))) for tail in tails)

    return {
        token["id"]
        for token in tokens
        if token["lstrip"]
        or token["rstrip"]
        or token["single_word"]
        or (token["normalized"] and can_hide(token["content"]))
    }


def depends_on_normalizer(tokens: list[dict[str, Any]], normalizer: dict[str, Any] | None) -> str | None:
    """A token that normalizing can make of other text, or unmake. No id would show that an accelerator missed it."""
    steps = steps_of(normalizer)

    def untouched(text: str, step: dict[str, Any]) -> bool:
        if step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}:
            return not {" ", _SPACE_MARK} & set(text)
        return step["type"] == "NFC" and unicodedata.is_normalized("NFC", text)  # other text goes to the reference

    normalized = (token["content"] for token in tokens if token["normalized"])
    return next((text for text in normalized if not all(untouched(text, step) for step in steps)), None)
