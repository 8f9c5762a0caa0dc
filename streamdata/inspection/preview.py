"""`preview`: a few records or rows, with where each part came from. Only the lanes that hold them are run."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from typing import Any

import numpy as np

from streamdata.core.chunks import IGNORED_LABEL, Documents, Records, Rows
from streamdata.core.cursor import Cursor
from streamdata.insertion.overwrite import Written
from streamdata.inspection.parts import parts_of
from streamdata.inspection.replay import rows_until
from streamdata.runtime.lanes.blocks import BlockMaker, Position
from streamdata.runtime.lanes.replay import replay
from streamdata.runtime.loading.audit import describe_insertions
from streamdata.runtime.loading.origins import with_owners
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError, did_you_mean
from streamdata.transforms.rows.pack import MakeRows

_PADDING = 0  # as an owner; documents count from 1, and insertions from -1 down
_MOST_TOKENS_OF_A_CHARACTER = 16  # a token may end one and begin the next
_MOST_CHUNKS_SEARCHED = 16  # for a source that shares a selection with others


def rows_at_step(run: Run, step: int, count: int) -> list[int]:
    first = rows_until(run, step) or 0
    if first == run.timeline.rows:
        raise ConfigError(f"Step {step} is outside the run, whose last step is {step - 1}. Choose an earlier one.")
    return list(range(first, first + min(count, run.timeline.batch_size(step))))


def row_at_position(run: Run, position: int) -> list[int]:
    run.require_rows("--position")
    start, stop = run.timeline.tokens
    if position < start or (stop is not None and position >= stop):
        raise ConfigError(f"Position {position} is outside the run, which has tokens {start} to {stop}.")
    return [run.timeline.row_at(position)]


def rows_with_insertions(run: Run, name: str, count: int) -> list[int]:
    """The rows of an experiment's first `count` insertions."""
    names = [experiment.name for experiment in run.experiments]
    if name not in names:
        raise ConfigError(f"There is no experiment '{name}'. {did_you_mean(name, names) if names else 'Add one.'}")
    plan, (start, stop) = run.plan, run.timeline.tokens
    own = (plan.experiment_of[plan.items] == names.index(name)) & (plan.positions >= start)
    chosen = np.flatnonzero(own & (plan.positions < (stop or np.inf)))[:count]
    if not len(chosen):
        raise ConfigError(f"Experiment '{name}' has no insertion within the run. See `streamdata plan`.")
    firsts = run.timeline.row_at(plan.positions[chosen])
    lasts = run.timeline.row_at(plan.positions[chosen] + plan.lengths[plan.items[chosen]] - 1)
    return sorted({row for a, b in zip(firsts, lasts, strict=True) for row in range(a, b + 1)})


def preview(run: Run, rows: list[int], known: Position) -> list[dict[str, Any]]:
    """The rows with these numbers, in rising order and counted within the run."""
    run.prepare()
    timeline, found = run.timeline, []
    makers: dict[int, BlockMaker] = {}
    with ExitStack() as stack:
        for row in takewhile(lambda row: timeline.rows is None or row < timeline.rows, rows):
            if (lane := row % run.lanes) not in makers:
                state = replay(run, [lane], [known], row).states()[lane] if row else None
                makers[lane] = stack.enter_context(closing(BlockMaker(run, lane, known.epoch, state)))
            if (chunk := makers[lane].span.read(row, row + 1)[0]) is None:
                break
            step = timeline.step_of(row) if run.length else None
            found.append({"row": timeline.first_row + row, "step": step, **_describe(run, chunk, row)})
    return found


def first_documents(run: Run, shown: list[dict[str, Any]]) -> dict[str, dict[str, Any] | None]:
    """One of each source that the rows `shown` have nothing of; None for a source that gives none."""
    seen = {piece.get("source") for row in shown for piece in row.get("segments", [row])}
    missing = {source.number: source.label for source in run.program.sources if source.label not in seen}
    documents: dict[str, dict[str, Any] | None] = dict.fromkeys(missing.values())
    for part in parts_of(run, run.tree.input if isinstance(run.tree, MakeRows) else run.tree):
        if not (wanted := missing.keys() & part.sources):
            continue
        alone = run.of_tree(part.tree)
        # A lane of a wide mix takes small chunks, and only one document is needed.
        with closing(Cursor(alone.program.root, replace(alone.lane(0), breadth=64))) as cursor:
            for chunk in islice(iter(cursor.next, None), _MOST_CHUNKS_SEARCHED):
                numbers = chunk.tags["source"] + part.sources.start
                for number in wanted.intersection(numbers.tolist()):
                    first = chunk.retag(source=numbers).pick(np.flatnonzero(numbers == number)[:1])
                    documents[missing[number]] = _describe(run, first, 0)
                if not (wanted := wanted.difference(numbers.tolist())):
                    break
    return documents


def with_token_texts(run: Run, row: dict[str, Any]) -> dict[str, Any]:
    """The row, with the text that each id adds. A character of several tokens is the text of the last of them."""
    assert run.program.tokenizer is not None
    decode, ids, texts = run.program.tokenizer.decode, row["input_ids"], []
    context = done = 0  # a token may lose its leading space without the one before it
    for stop in range(1, len(ids) + 1):
        text = decode(ids[context:stop])[len(decode(ids[context:done])) :]
        if text.endswith("\ufffd") and stop - done < _MOST_TOKENS_OF_A_CHARACTER and stop < len(ids):
            text = ""
        else:
            context, done = done, stop
        texts.append(text)
    return row | {"tokens": texts}


def _origin(run: Run, tag: np.void) -> dict[str, Any]:
    source = run.program.sources[int(tag["source"])]
    return {"source": source.label, "origin": source.locate(tag)}


def _kept(run: Run, documents: Documents, number: int) -> dict[str, Any]:
    """As `loader.documents()` has them: a column that only other sources keep is None."""
    kept = documents.columns
    columns = {name: kept[name][number] if name in kept else None for name in run.program.kept_columns}
    return {"columns": columns} if columns else {}


def _describe(run: Run, chunk: Any, row: int) -> dict[str, Any]:
    if isinstance(chunk, Records):
        return {**_origin(run, chunk.tags[0]), "record": chunk.records[0]}
    documents = chunk.pieces if isinstance(chunk, Rows) else chunk
    owners = np.repeat(np.arange(1, len(documents) + 1, dtype=np.int32), documents.lengths)
    if isinstance(chunk, Documents):
        labels = {name: array[0].item() for name, array in chunk.targets.items()}
        segments = _segments(run, chunk.tokens | {"owners": owners}, documents, [])
        return {"input_ids": chunk.tokens["input_ids"].tolist(), **labels, "segments": list(segments)}
    dense, written = with_owners(run, chunk, np.array([row]), owners)
    fields, start = {name: array[0] for name, array in dense.fields.items()}, run.timeline.token_of(row)
    segments = _segments(run, fields, documents, written)
    return {"position": start, "input_ids": fields["input_ids"].tolist(), "segments": list(segments)}


def _segments(
    run: Run, fields: dict[str, np.ndarray], documents: Documents, written: list[Written]
) -> Iterator[dict[str, Any]]:
    """Stretches of tokens that share their origin, their role and whether they are in the loss."""
    ids, owners = fields["input_ids"], fields["owners"]
    in_loss = fields.get("labels", ids) != IGNORED_LABEL
    traits = np.stack([owners, in_loss, fields.get("role_ids", owners)])
    edges = [0, *(np.flatnonzero(np.diff(traits).any(axis=0)) + 1).tolist(), len(ids)]
    insertions, seen = describe_insertions(run, written), set()
    for start, stop in pairwise(edges):
        owner, part = int(owners[start]), ids[start:stop].tolist()
        text = run.program.tokenizer.decode(part) if run.program.tokenizer else " ".join(map(str, part))
        segment = {"offset": start, "tokens": stop - start, "text": text, "in_loss": bool(in_loss[start])}
        if owner < 0:
            yield {"kind": "insertion", **segment, **insertions[-1 - owner]}
        elif owner == _PADDING:
            yield {"kind": "padding", **segment}
        else:
            role = {"role_id": int(fields["role_ids"][start])} if "role_ids" in fields else {}
            continues = bool(documents.tags["part"][owner - 1]) or owner in seen
            origin = _origin(run, documents.tags[owner - 1]) | _kept(run, documents, owner - 1)
            yield {"kind": "document", **segment, **role, "document": owner, "continues": continues, **origin}
            seen.add(owner)
