"""The part of a tokenizer.json that decides the ids, spelled the same whichever library or version wrote it."""

import re
import unicodedata
from typing import Any

import msgspec
import numpy as np

_WITHOUT_EFFECT = {"trim_offsets"}


class _Parts(msgspec.Struct):
    """The decoder has no say, and what the post-processor adds is known as the tokenizer's prefix and suffix."""

    model: dict[str, msgspec.Raw]
    added_tokens: list[dict[str, Any]] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


def rules_of(definition: str) -> dict[str, Any]:
    """All but the model's tables, which are slow to read."""
    parts = msgspec.json.decode(definition, type=_Parts)
    model = {name: msgspec.json.decode(raw) for name, raw in parts.model.items() if name not in {"vocab", "merges"}}
    return {
        "normalizer": steps_of(parts.normalizer),
        "pre_tokenizer": steps_of(parts.pre_tokenizer),
        "model": _settings(model),
        "added_tokens": sorted(map(_settings, parts.added_tokens), key=lambda token: token["id"]),
    }


def tables_of(definition: str) -> list[Any]:
    """The merges, or the pieces' scores. The vocabulary itself is in the tokenizer's `fingerprint`."""
    model = msgspec.json.decode(definition, type=_Parts).model
    if "merges" in model:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in msgspec.json.decode(model["merges"])]
    vocabulary = msgspec.json.decode(model["vocab"])
    # A score's last digits change as it is read and written.
    scores = np.array([score for _, score in vocabulary] if isinstance(vocabulary, list) else [], "<f4")
    return [scores.tobytes()]


def steps_of(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [_settings(step)]
    return [inner for outer in step.get("normalizers", step.get("pretokenizers", [])) for inner in steps_of(outer)]


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """Without those that are off, as a newer library writes out settings that an older one did not have."""
    on = {name: value for name, value in given.items() if value is not False and value not in (None, "")}
    return {name: value for name, value in on.items() if name not in _WITHOUT_EFFECT}


_SPACE_MARK = "▁"
MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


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


def always_parts(token: dict[str, Any], tokens: list[dict[str, Any]], normalizer: dict[str, Any] | None) -> bool:
    """Whether this added token is found wherever it is written, and changes nothing before or after it."""
    text = token["content"]
    cuts = range(1, len(text))
    beginnings, ends = tuple(text[:cut] for cut in cuts), tuple(text[cut:] for cut in cuts)
    overlapped = any(
        other.endswith(beginnings) or other.startswith(ends) or (other != text and (text in other or other in text))
        for other in (added["content"] for added in tokens)
    )
    picky = token["lstrip"] or token["rstrip"] or token["single_word"] or (token["normalized"] and normalizer)
    joins_words = re.search(r"^\w|\w$", text) and any(added["single_word"] for added in tokens)
    return not (overlapped or picky or joins_words)


def depends_on_normalizer(tokens: list[dict[str, Any]], normalizer: dict[str, Any] | None) -> str | None:
    """A token that normalizing can make of other text, or unmake. No id would show that an accelerator missed it."""
    steps = steps_of(normalizer)

    def untouched(text: str, step: dict[str, Any]) -> bool:
        if step == MARKS_SPACES:
            return not {" ", _SPACE_MARK} & set(text)
        return step["type"] == "NFC" and unicodedata.is_normalized("NFC", text)  # other text goes to the reference

    normalized = (token["content"] for token in tokens if token["normalized"])
    return next((text for text in normalized if not all(untouched(text, step) for step in steps)), None)
