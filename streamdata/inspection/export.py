"""`export`: writes a stream out as text, or as token shards."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from streamdata.core.chunks import Documents, Record, Records, Values
from streamdata.core.dense import Dense
from streamdata.inspection.destination import Destination
from streamdata.inspection.replay import Stretch, replay_all
from streamdata.inspection.writers import WRITERS, Writer
from streamdata.runtime.loading.origins import documents_in
from streamdata.runtime.program import variants
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.log import Progress, warn
from streamdata.transforms.records.columns import field_columns

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "prompt", "completion", "system", "tools")


def export(
    run: Run,
    destination: Destination,
    *,
    before: str | None,
    file_format: str | None,
    columns: list[str] | None,
    shard_bytes: int,
    progress: Progress,
) -> dict[str, Any]:
    unseen = set(columns or ()) - {"*"}
    if before is not None:
        columns = columns or (_columns_tokenized(run) if before != "pack" else None)
        run = cut_before(run, before)
    file_format = destination.choose_format(file_format, "tokens" if run.program.rows else "jsonl")
    if file_format == "tokens" and run.program.rows is None:
        raise ConfigError("export: token shards hold packed rows, and this stream has none. Use JSONL or Parquet.")
    if file_format == "tokens" and (kept := run.program.kept_columns):
        warn(f"export: token shards hold only ids, so they lack {', '.join(kept)}. Use --format parquet to have those.")
    run.prepare()
    writer: Writer | None = None
    count = 0
    with destination.staging(run, file_format) as new_file:
        for stretch in replay_all(run, progress):
            writer = writer or WRITERS[file_format](new_file(), run)
            records = [] if file_format == "tokens" else list(_records(stretch, run, columns))
            unseen.difference_update(*records if unseen else ())
            writer.write(records or stretch.content)
            count += len(stretch.content)
            if writer.nbytes >= shard_bytes and not (destination.single_file and file_format != "tokens"):
                writer.close()
                writer = None
        if writer is None and not count:
            raise ConfigError("export: the stream is empty, so nothing was written. Check its filters.")
        if unseen:
            raise ConfigError(f"export: no record has the column(s) {', '.join(sorted(unseen))}. Correct --columns.")
        if writer is not None:
            writer.close()
    return {"format": file_format, "rows" if run.program.rows else "records": count, "files": destination.written}


def _columns_tokenized(run: Run) -> list[str] | None:
    """What the model would have seen: the text or the conversation, and the columns that hold what is kept."""
    columns: list[str] = []
    for stage in run.root.walk():
        if not stage.collator.packs:
            return None
        if stage.kind == "documents" and any(inner.kind == "records" for inner in stage.inputs.values()):
            column = stage.settings().get("column", "text" if stage.name == "tokenize" else None)
            columns += [column] if column else [*_CONVERSATION_COLUMNS, "text"]
            columns += [holder for field in stage.keeps for holder in field_columns(field)]
    return list(dict.fromkeys(columns)) or None


def cut_before(run: Run, before: str) -> Run:
    """One epoch of the stream as it stands before that stage."""
    if run.experiments:
        warn("export: insertions are made in rows, so this export has none.")
    return run.of_tree(variants.cut_before(run.tree, before))


def _rows(stretch: Stretch, run: Run) -> list[Record]:
    """What was kept stands beside the ids where a row is one record, and otherwise with each of its `documents`."""
    rows: Dense = stretch.content
    fields, padded = rows.with_labels, run.require_rows("export").strategy == "pad"
    lengths = rows.lengths if padded else np.full(len(rows), run.timeline.row_length)
    records = [{name: array[i, :n].tolist() for name, array in fields.items()} for i, n in enumerate(lengths)]
    if padded or not run.program.kept_columns:
        return _with_kept(records, rows.values, run)
    first = stretch.first - run.timeline.first_row
    records = [record | {"documents": []} for record in records]
    for block in stretch.blocks:
        for piece in documents_in(run, block, range(first, first + len(rows))):
            records[piece["row"]]["documents"].append({key: piece[key] for key in ("start", "stop", "columns")})
    return records


def _documents(documents: Documents, run: Run) -> list[Record]:
    targets = {name: array.tolist() for name, array in documents.targets.items()}
    records = [
        {name: ids[start:stop].tolist() for name, ids in documents.tokens.items()}
        | {name: values[number] for name, values in targets.items()}
        for number, (start, stop) in enumerate(pairwise(documents.offsets.tolist()))
    ]
    return _with_kept(records, documents.columns, run)


def _with_kept(records: list[Record], kept: Values, run: Run) -> list[Record]:
    """A column that only other sources keep is None."""
    for name in run.program.kept_columns:
        for record, value in zip(records, kept.get(name, [None] * len(records)), strict=True):
            record[name] = value
    return records


def _records(stretch: Stretch, run: Run, columns: list[str] | None) -> Iterator[Record]:
    if isinstance(content := stretch.content, Records):
        records = content.records
    elif isinstance(content, Dense):
        records = _rows(stretch, run)
    else:
        records = content.values["record"] if "record" in content.values else _documents(content, run)
    for record in records:
        kept = record if columns in (None, ["*"]) else {name: record[name] for name in columns or () if name in record}
        if record and not kept:
            raise ConfigError(f"export: a record has none of {columns}, only {', '.join(record)}. Set --columns.")
        yield kept
