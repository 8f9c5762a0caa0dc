"""`export`: writes a stream out as text, or as token shards."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streamdata.core.chunks import Documents, Record, Records
from streamdata.core.dense import Dense
from streamdata.core.errors import ConfigError
from streamdata.core.log import warn
from streamdata.core.stage import Stage
from streamdata.inspection.destination import Destination
from streamdata.inspection.replaying import Progress, replay_all
from streamdata.inspection.writers import WRITERS, Writer
from streamdata.runtime.run import Run
from streamdata.transforms.fit import Fit
from streamdata.transforms.pack import MakeRows, Pad
from streamdata.transforms.tokenize import Encode, Tokenize
from streamdata.transforms.weighted import Weighted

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
    file_format = destination.choose_format(file_format, "tokens" if run.packing else "jsonl")
    if file_format == "tokens" and run.packing is None:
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
    return {"format": file_format, "rows" if run.packing else "records": count, "files": destination.written}


def _columns_tokenized(run: Run) -> list[str] | None:
    """What the model would have seen: the text, or the conversation."""
    columns: list[str] = []
    for stage in run.root.walk():
        if isinstance(stage, Encode):
            if stage.name == "tool_calls":
                return None
            column = getattr(stage.options, "column", None)
            columns += [column] if column else [*_CONVERSATION_COLUMNS, "text"]
    return list(dict.fromkeys(columns)) or None


def cut_before(run: Run, before: str) -> Run:
    """One epoch of the stream as it stands before that stage."""
    counts_tokens = any(isinstance(stage, Weighted) and stage.options.by == "tokens" for stage in run.root.walk())

    def cut(stage: Stage) -> Stage:
        if isinstance(stage, Weighted) and len(phases := stage.options.phases()) > 1:
            warn("export: before packing there are no steps, so the mix keeps the weights of step 0.")
            weights = dict(zip(stage.names, phases[0][1], strict=True))
            return replace(stage, options=stage.options.model_copy(update={"weights": weights}))
        if isinstance(stage, Encode) and before != "pack":
            if counts_tokens and not isinstance(stage, Tokenize):
                raise ConfigError(f"export: a mix by tokens has no order before {stage.name}. Use --before pack.")
            return replace(stage, keep_records=True) if counts_tokens and isinstance(stage, Tokenize) else stage.input
        return stage.input if isinstance(stage, MakeRows | Fit) else stage

    if run.experiments:
        warn("export: insertions are made in rows, so this export has none.")
    return Run(run.root.rewrite(cut), run.given_seed)


def _records(content: Records | Documents | Dense, run: Run, columns: list[str] | None) -> Iterator[Record]:
    records: Any
    if isinstance(content, Records):
        records = content.records
    elif isinstance(content, Dense):
        fields = content.with_labels
        lengths = content.lengths if isinstance(run.root, Pad) else np.full(len(content), run.geometry.row_length)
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
