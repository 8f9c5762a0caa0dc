"""`export`: writes a stream out as text, or as token shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.core.chunks import Documents, Record, Records
from streamdata.core.dense import Dense
from streamdata.inspection.destination import Destination
from streamdata.inspection.replay import replay_all
from streamdata.inspection.writers import WRITERS, Writer
from streamdata.runtime.program import variants
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.log import Progress, warn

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
    run.prepare()
    writer: Writer | None = None
    count = 0
    with destination.staging(run, file_format) as new_file:
        for stretch in replay_all(run, progress):
            writer = writer or WRITERS[file_format](new_file(), run)
            records = [] if file_format == "tokens" else list(_records(stretch.content, run, columns))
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
    """What the model would have seen: the text, or the conversation."""
    columns: list[str] = []
    for stage in run.root.walk():
        if not stage.collator.packs:
            return None
        if stage.kind == "documents" and any(inner.kind == "records" for inner in stage.inputs.values()):
            column = stage.settings().get("column", "text" if stage.name == "tokenize" else None)
            columns += [column] if column else [*_CONVERSATION_COLUMNS, "text"]
    return list(dict.fromkeys(columns)) or None


def cut_before(run: Run, before: str) -> Run:
    """One epoch of the stream as it stands before that stage."""
    if run.experiments:
        warn("export: insertions are made in rows, so this export has none.")
    return run.of_tree(variants.cut_before(run.tree, before))


def _records(content: Records | Documents | Dense, run: Run, columns: list[str] | None) -> Iterator[Record]:
    records: Any
    if isinstance(content, Records):
        records = content.records
    elif isinstance(content, Dense):
        fields = content.with_labels
        padded = run.require_rows("export").strategy == "pad"
        lengths = content.lengths if padded else np.full(len(content), run.timeline.row_length)
        records = ({name: rows[i, :n].tolist() for name, rows in fields.items()} for i, n in enumerate(lengths))
    elif "record" in content.values:
        records = content.values["record"]
    else:
        documents = (content.slice(i, i + 1) for i in range(len(content)))
        records = (
            {name: ids.tolist() for name, ids in one.tokens.items()} | {n: v[0].item() for n, v in one.values.items()}
            for one in documents
        )
    for record in records:
        kept = record if columns in (None, ["*"]) else {name: record[name] for name in columns or () if name in record}
        if record and not kept:
            raise ConfigError(f"export: a record has none of {columns}, only {', '.join(record)}. Set --columns.")
        yield kept
