"""Whole documents as the arrays that a model takes. A stage that makes documents of another form has its own."""

from dataclasses import dataclass, replace

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Documents

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Collator:
    """Ids mean the same in two streams only if their collators are equal."""

    packs = True  # whether `pack` and `pad` may follow

    def lengths(self, documents: Documents) -> np.ndarray:
        """How long each document is to a model."""
        return documents.lengths

    def item(self, document: Documents) -> Arrays:
        return dict(document.tokens)

    def batch(self, documents: Documents, padding_id: int) -> Arrays:
        filled = np.arange(documents.lengths.max()) < documents.lengths[:, None]
        batch: Arrays = {"attention_mask": filled}
        for name, flat in documents.tokens.items():
            batch[name] = np.full(filled.shape, _padding_of(name, padding_id), np.int32)
            batch[name][filled] = flat
        return batch

    def blank(self, like: Documents, padding_id: int) -> Documents:
        """A document with nothing to learn from."""
        first = like.excerpts(np.array([0]), np.array([0]), np.array([1]))
        tokens = {name: np.full(1, _padding_of(name, padding_id), np.int32) for name in first.tokens}
        return replace(first, tokens=tokens, values=first.targets)


def _padding_of(field: str, padding_id: int) -> int:
    return {"input_ids": padding_id, "labels": IGNORED_LABEL}.get(field, 0)
