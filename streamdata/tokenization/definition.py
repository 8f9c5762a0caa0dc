"""The part of a tokenizer.json that decides the ids, spelled the same whichever library or version wrote it."""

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
