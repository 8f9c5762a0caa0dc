"""Rows and documents as the tensors that a model takes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from streamdata.core.chunks import IGNORED_LABEL, Documents, Records
from streamdata.core.collator import Arrays
from streamdata.core.dense import Dense
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.loading.feed import Feed
from streamdata.runtime.loading.options import LoaderOptions
from streamdata.runtime.loading.origins import PADDING
from streamdata.runtime.run import Run

Batch = dict[str, Any]

_TOKENS_AT_ONCE = 1 << 17
_ITEMS_AT_ONCE = 256
_NUMBER_TYPES = (bool, int, float)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iub" else array.copy())


def _is_padded(run: Run) -> bool:
    return run.require_rows("loader").strategy == "pad"


def _tensors(arrays: Arrays) -> Batch:
    return {name: _tensor(array) for name, array in arrays.items()}


def _row_fields(rows: Dense, run: Run) -> dict[str, np.ndarray]:
    fields = rows.with_labels
    if _is_padded(run):
        fields["attention_mask"] = np.arange(run.timeline.row_length) < rows.lengths[:, None]
    return fields


def rows_at_once(run: Run) -> int:
    """How many to turn into tensors in one go: enough to spread the overhead, and few enough to stay in cache."""
    return max(1, _TOKENS_AT_ONCE // run.program.rows.length) if run.program.rows else _ITEMS_AT_ONCE


def shifted(rows: Dense) -> Dense:
    """Each label is that of the next token, where that belongs to the same row, and under isolate the same document."""
    labels = np.full_like(rows.labels, IGNORED_LABEL)
    labels[:, :-1] = rows.labels[:, 1:]
    if (positions := rows.fields.get("position_ids")) is not None:
        labels[:, :-1][positions[:, 1:] == 0] = IGNORED_LABEL
    return replace(rows, fields=rows.fields | {"labels": labels})


def _with_sources(arrays: Arrays, documents: Documents, wanted: bool) -> Arrays:
    if not wanted:
        return arrays
    ids = np.atleast_2d(arrays["input_ids"])
    sources = np.resize(documents.tags["source"], len(ids))[:, None]  # a document may stand for several rows
    source_ids = np.where(arrays.get("attention_mask", np.ones_like(ids)), sources, PADDING)
    return arrays | {"source_ids": source_ids.reshape(arrays["input_ids"].shape)}


def as_items(content: Any, run: Run, *, source_ids: bool = False) -> list[Batch]:
    """Each row, document or record of `content` on its own."""
    if isinstance(content, Records):
        return list(content.records)
    if isinstance(content, Documents):
        documents = (content.slice(i, i + 1) for i in range(len(content)))
        items = [
            _tensors(_with_sources(run.root.collator.item(document), document, source_ids)) for document in documents
        ]
        return _with_kept_values(items, content, run)
    fields = _row_fields(content, run)
    # Each row gets memory of its own, so that keeping one does not keep the others.
    tensors = ([_tensor(row) for row in array] for array in fields.values())
    return _with_kept_values([dict(zip(fields, row, strict=True)) for row in zip(*tensors, strict=True)], content, run)


def _with_kept_values(items: list[Batch], content: Documents | Dense, run: Run) -> list[Batch]:
    for name, values in _kept_values(content, run).items():
        for item, value in zip(items, values, strict=True):
            item[name] = value if isinstance(number := _as_numbers([value]), list) else number[0]
    return items


def kept_columns(content: Documents | Dense, run: Run) -> Batch:
    """What `keep` adds to a batch in which each row is one record."""
    return {name: _as_numbers(values) for name, values in _kept_values(content, run).items()}


def _kept_values(content: Documents | Dense, run: Run) -> dict[str, list[Any]]:
    if not run.program.kept_columns or (isinstance(content, Dense) and not _is_padded(run)):
        return {}
    columns = content.values if isinstance(content, Dense) else content.columns
    blank = (content.lengths == 0 if isinstance(content, Dense) else content.tags["source"] == PADDING).tolist()
    kept = {}
    for name in run.program.kept_columns:
        values = columns[name].tolist() if name in columns else [None] * len(content)
        # A row that only fills up a step must not turn a tensor into a list.
        zero = next((type(value)() for value in values if type(value) in _NUMBER_TYPES), None)
        kept[name] = [zero if is_blank else value for value, is_blank in zip(values, blank, strict=True)]
    return kept


def _as_numbers(values: list[Any]) -> torch.Tensor | list[Any]:
    """A tensor, if one holds all the values exactly."""
    if not all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return values
    array = np.array(values)
    exact = array.dtype.kind in "bif" and all(a == b or b != b for a, b in zip(array.tolist(), values, strict=True))
    return torch.from_numpy(array) if exact else values


def as_batch(content: Any, run: Run, *, source_ids: bool = False) -> Batch:
    if isinstance(content, Records):
        columns = dict.fromkeys(name for record in content.records for name in record)
        return {name: [record.get(name) for record in content.records] for name in columns}
    if isinstance(content, Documents):
        arrays = run.root.collator.batch(content, run.program.padding_id)
        return _tensors(_with_sources(arrays, content, source_ids)) | kept_columns(content, run)
    longest = max(1, int(content.lengths.max())) if _is_padded(run) else None
    fields = {name: _tensor(array[:, :longest]) for name, array in _row_fields(content, run).items()}
    return fields | kept_columns(content, run)


def without_padding(rows: Dense, *, shifted: bool = False) -> Batch:
    """All rows as one, with the document boundaries in the form that FlashAttention takes."""
    width = rows.fields["input_ids"].shape[1]
    filled = np.arange(width) < np.maximum(1, rows.lengths)[:, None]
    positions = rows.fields.get("position_ids", np.broadcast_to(np.arange(width), filled.shape))[filled]
    labels = rows.labels.copy()
    if not shifted:
        labels[:, 0] = IGNORED_LABEL  # no row's first token was predicted while the rows stood apart
    flat = {"input_ids": rows.fields["input_ids"][filled], "labels": labels[filled], "position_ids": positions}
    flat |= {"source_ids": rows.fields["source_ids"][filled]} if "source_ids" in rows.fields else {}
    batch: Batch = {name: _tensor(array[None]) for name, array in flat.items()}
    return batch | document_edges(batch["position_ids"])


def document_edges(position_ids: torch.Tensor) -> Batch:
    """Of one flat row, as the kernels of attention and recurrent layers take them."""
    starts = position_ids.numpy()[0] == 0
    edges = np.append(np.flatnonzero(starts), len(starts)).astype(np.int32)
    fields: Batch = {}
    for side in "qk":
        fields[f"cu_seq_lens_{side}"] = torch.from_numpy(edges.copy())
        fields[f"max_length_{side}"] = int(np.diff(edges).max())
    return fields


class Prepared(NamedTuple):
    """A batch that is ready to be handed out, and what the loader notes when it is."""

    content: Any  # None after the last batch, where the position has the final counts
    written: list[Written]
    blocks: Round  # that the content is from
    position: Position
    batch: Any  # for a `collate_fn`, its items


def prepared(feed: Feed, run: Run, options: LoaderOptions) -> Iterator[list[Prepared]]:
    """Batches in small groups, since passing one between threads costs about as much as making it."""
    size, group = options.batch_size, []
    most = max(1, rows_at_once(run) // size)
    while (content := feed.take(size)) is not None:
        shown: Any = shifted(cast(Dense, content)) if options.shift else content
        if options.collate_fn is not None:
            batch: Any = as_items(shown, run, source_ids=options.source_ids)
        elif options.padding_free:
            batch = without_padding(shown, shifted=options.shift) | kept_columns(shown, run)
        else:
            batch = as_batch(shown, run, source_ids=options.source_ids)
        group.append(Prepared(content, feed.written, feed.blocks, feed.position, batch))
        if len(group) == most or feed.in_hand < size:
            yield group
            group = []
    yield [Prepared(None, [], [], feed.position, None)]
