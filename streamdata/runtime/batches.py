"""Rows and documents as the tensors that a model takes."""

from typing import Any

import numpy as np
import torch

from streamdata.core.chunks import IGNORED_LABEL, Documents, Records
from streamdata.core.dense import Dense
from streamdata.runtime.run import Run
from streamdata.transforms.pack import Pad

Batch = dict[str, Any]

_TOKENS_AT_ONCE = 1 << 17
_ITEMS_AT_ONCE = 256


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iub" else array.copy())


def _row_fields(rows: Dense, run: Run) -> dict[str, np.ndarray]:
    fields = rows.with_labels
    if isinstance(run.root, Pad):
        fields["attention_mask"] = np.arange(run.root.length) < rows.lengths[:, None]
    return fields


def rows_at_once(run: Run) -> int:
    """How many to turn into tensors in one go: enough to spread the overhead, and few enough to stay in cache."""
    return max(1, _TOKENS_AT_ONCE // run.packing.length) if run.packing else _ITEMS_AT_ONCE


def as_items(content: Any, run: Run) -> list[Batch]:
    """Each row, document or record of `content` on its own."""
    if isinstance(content, Records):
        return content.records
    if isinstance(content, Documents):
        return [_document(content.slice(i, i + 1)) for i in range(len(content))]
    fields = _row_fields(content, run)
    # Each row gets memory of its own, so that keeping one does not keep the others.
    tensors = ([_tensor(row) for row in array] for array in fields.values())
    return [dict(zip(fields, row, strict=True)) for row in zip(*tensors, strict=True)]


def _document(content: Documents) -> Batch:
    item = {name: _tensor(array) for name, array in content.tokens.items()}
    if labels := content.classes:
        item["attention_mask"] = torch.ones_like(item["input_ids"])
        item |= {name: _tensor(array)[0] for name, array in labels.items()}
    return item


def as_batch(content: Any, run: Run) -> Batch:
    if isinstance(content, Records):
        columns = dict.fromkeys(name for record in content.records for name in record)
        return {name: [record.get(name) for record in content.records] for name in columns}
    if isinstance(content, Documents):
        return _padded(content, run.padding_id)
    longest = max(1, int(content.lengths.max())) if isinstance(run.root, Pad) else None
    return {name: _tensor(array[:, :longest]) for name, array in _row_fields(content, run).items()}


def _padded(documents: Documents, padding_id: int) -> Batch:
    filled = np.arange(documents.lengths.max()) < documents.lengths[:, None]
    batch = {"attention_mask": _tensor(filled)}
    for name, flat in documents.tokens.items():
        array = np.full(filled.shape, {"input_ids": padding_id, "labels": IGNORED_LABEL}.get(name, 0), np.int64)
        array[filled] = flat
        batch[name] = torch.from_numpy(array)
    return batch | {f"{name}s": _tensor(array) for name, array in documents.classes.items()}


def without_padding(rows: Dense) -> Batch:
    """All rows as one, with the document boundaries in the form that FlashAttention takes."""
    width = rows.fields["input_ids"].shape[1]
    filled = np.arange(width) < np.maximum(1, rows.lengths)[:, None]
    positions = rows.fields.get("position_ids", np.broadcast_to(np.arange(width), filled.shape))[filled]
    labels = rows.labels.copy()
    labels[:, 0] = IGNORED_LABEL  # no row's first token was predicted while the rows stood apart
    flat = {"input_ids": rows.fields["input_ids"][filled], "labels": labels[filled], "position_ids": positions}
    edges = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    batch: Batch = {name: _tensor(array[None]) for name, array in flat.items()}
    for side in "qk":
        batch |= {f"cu_seq_lens_{side}": torch.tensor(edges), f"max_length_{side}": int(np.diff(edges).max())}
    return batch
