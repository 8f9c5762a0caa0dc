"""Rows as rectangles of int32: the form in which they take insertions and travel to the training process."""

import builtins
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Rows, Values, by_field, joined_values
from streamdata.core.ragged import Ids, Indices, splice, view_of

_LEAST_POOLED_LENGTH = 512  # shorter rows cost less to copy twice than to handle one by one


@dataclass(frozen=True)
class Dense:
    fields: dict[str, Ids]  # `input_ids`; `labels` where they differ from it; `position_ids` under isolate
    lengths: Indices  # of each row, without its padding
    values: Values = field(default_factory=dict)  # where a row is one record, the columns that were kept of it

    @classmethod
    def of(cls, rows: Rows, length: int, padding_id: int, *, isolate: bool) -> "Dense":
        lengths, pieces = rows.lengths, rows.pieces
        flat = {name: array.astype(np.int32, copy=False) for name, array in pieces.tokens.items()}
        if isolate:
            starts = np.repeat(pieces.offsets[:-1].astype(np.int32), pieces.lengths)
            flat["position_ids"] = np.arange(len(starts), dtype=np.int32) - starts
        if (lengths == length).all():
            return cls({name: array.reshape(-1, length) for name, array in flat.items()}, lengths)
        flat.setdefault("labels", flat["input_ids"])
        dense = cls.blank(lengths, length, padding_id, isolate=isolate)
        filled = np.arange(length) < lengths[:, None]
        for name, array in flat.items():
            dense.fields.setdefault(name, np.zeros(filled.shape, np.int32))[filled] = array
        return dense

    @classmethod
    def blank(cls, lengths: Indices, length: int, padding_id: int, *, isolate: bool) -> "Dense":
        shape = (len(lengths), length)
        fields = {"input_ids": np.full(shape, padding_id, np.int32), "labels": np.full(shape, IGNORED_LABEL, np.int32)}
        if isolate:  # padding is a document of its own
            fields["position_ids"] = (np.arange(length) - lengths[:, None]).astype(np.int32)
        return cls(fields, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return self.fields["input_ids"].nbytes

    @property
    def labels(self) -> Ids:
        return self.fields.get("labels", self.fields["input_ids"])

    @property
    def with_labels(self) -> dict[str, np.ndarray]:
        return {"input_ids": self.fields["input_ids"], "labels": self.labels, **self.fields}

    def slice(self, start: int, stop: int) -> "Dense":
        return self.pick(slice(start, stop))

    def pick(self, indices: Indices | builtins.slice) -> "Dense":
        fields = {name: array[indices] for name, array in self.fields.items()}
        return Dense(fields, self.lengths[indices], {name: array[indices] for name, array in self.values.items()})

    @classmethod
    def join(cls, parts: Sequence["Dense"]) -> "Dense":
        fields = {name: np.concatenate(arrays) for name, arrays in by_field([p.fields for p in parts]).items()}
        return Dense(fields, np.concatenate([part.lengths for part in parts]), joined_values(parts))

    @classmethod
    def pool(cls, parts: Sequence["Dense"]) -> "Dense | _RowPool":
        short = parts[0].fields["input_ids"].shape[1] < _LEAST_POOLED_LENGTH
        return cls.join(parts) if short else _RowPool(parts)


class _RowPool:
    def __init__(self, parts: Sequence[Dense]) -> None:
        fields = by_field([part.fields for part in parts])
        self._flat = {name: [view_of(array.ravel()) for array in arrays] for name, arrays in fields.items()}
        self._width = width = parts[0].fields["input_ids"].shape[1]
        self._places = [(owner, row * width) for owner, part in enumerate(parts) for row in range(len(part))]
        self._lengths, self._values = np.concatenate([part.lengths for part in parts]), joined_values(parts)

    def pick(self, indices: Indices) -> Dense:
        places, width = [self._places[i] for i in indices.tolist()], self._width
        flat = {name: splice([parts[i][at : at + width] for i, at in places]) for name, parts in self._flat.items()}
        fields = {name: array.reshape(-1, width) for name, array in flat.items()}
        return Dense(fields, self._lengths[indices], {name: array[indices] for name, array in self._values.items()})
