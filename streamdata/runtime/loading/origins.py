"""Where the tokens of some rows come from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from streamdata.core.chunks import Documents, Rows, Values
from streamdata.core.dense import Dense
from streamdata.core.ragged import Ids, Indices, offsets_of
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Block
from streamdata.runtime.run import Run

PADDING = -1


def source_names(run: Run) -> list[str]:
    return [source.label for source in run.program.sources] + [experiment.name for experiment in run.experiments]


def _rows_of(block: Block, values: Indices) -> Rows:
    """The block's rows, in which every token of a piece is that piece's value."""
    pieces = block.pieces
    filled = np.repeat(values.astype(np.int32), pieces.tokens)
    bounds = np.searchsorted(pieces.rows, np.arange(len(block.numbers) + 1))
    return Rows(Documents(pieces.tags, offsets_of(pieces.tokens), {"input_ids": filled}), bounds)


def with_owners(run: Run, rows: Rows, numbers: Indices, values: Ids) -> tuple[Dense, list[Written]]:
    """The finished rows with the field `owners`: `values` (from 1), 0 for padding, and `-1 - i` for insertion `i`.

    As a field, the owners move along with their tokens when an insertion pushes those aside.
    """
    pieces = replace(rows.pieces, tokens=rows.pieces.tokens | {"owners": values})
    dense, written = run.finish(replace(rows, pieces=pieces), numbers)
    places = {number: place for place, number in enumerate((numbers + run.timeline.first_row).tolist())}
    for index, placed in enumerate(written):
        start = run.timeline.offset_in(placed.row, placed.position)
        stop = start + len(run.plan.content(placed.insertion))
        dense.fields["owners"][places[placed.row], max(0, start) : stop] = -1 - index
    return dense, written


def _owners_in(run: Run, block: Block, values: Indices) -> tuple[Ids, list[Written]]:
    rows = _rows_of(block, values)
    # A finite stream's filler, which is a block's last row, has no insertions.
    numbers = block.numbers[block.numbers < block.trail.rows.stop] if not run.length else block.numbers
    dense, written = with_owners(run, rows, numbers, rows.pieces.tokens["input_ids"].copy())
    return dense.fields["owners"], written


def with_source_ids(run: Run, block: Block) -> Block:
    if not isinstance(block.content, Dense):
        return block
    sources, shape = block.pieces.tags["source"], run.require_rows("source_ids")
    if block.written:
        owners, written = _owners_in(run, block, sources + 1)
        experiments = run.plan.experiment_of[run.plan.items[[placed.insertion for placed in written]]]
        id_of_owner = [np.arange(-1, len(run.program.sources)), len(run.program.sources) + experiments[::-1]]
        ids = np.concatenate(id_of_owner)[owners]
    else:
        ids = Dense.of(_rows_of(block, sources), shape.length, PADDING, isolate=False).fields["input_ids"]
    fields = block.content.fields | {"source_ids": ids.astype(np.int32, copy=False)}
    return block._replace(content=replace(block.content, fields=fields))


def documents_in(run: Run, block: Block, rows: range) -> Iterator[dict[str, Any]]:
    """The pieces of those of the block's rows that are in `rows`, whose places in it are their rows in a batch."""
    pieces = block.pieces
    wanted = [(place, rows.index(number)) for place, number in enumerate(block.numbers.tolist()) if number in rows]
    if not run.program.rows:
        for place, row in wanted:
            if pieces.tags["source"][place] != PADDING:
                yield {"row": row, "start": 0, "stop": int(pieces.tokens[place]), **_origin(run, block, place)}
        return
    owners, written = _owners_in(run, block, np.arange(1, len(pieces.rows) + 1)) if wanted else (pieces.tokens, [])
    for place, row in wanted:
        edges = [0, *(np.flatnonzero(np.diff(owners[place])) + 1).tolist(), len(owners[place])]
        for start, stop in pairwise(edges):
            if owner := int(owners[place, start]):
                origin = _origin(run, block, owner - 1) if owner > 0 else _inserted(run, written[-1 - owner])
                yield {"row": row, "start": start, "stop": stop, **origin}


def _origin(run: Run, block: Block, piece: int) -> dict[str, Any]:
    tag = block.pieces.tags[piece]
    source = run.program.sources[int(tag["source"])]
    file, line = source.file_and_line(tag)
    return {"source": source.label, "file": file, "line": line} | _columns(run, block.columns, piece)


def _columns(run: Run, kept: Values, piece: int) -> dict[str, Any]:
    columns = {name: kept[name][piece] if name in kept else None for name in run.program.kept_columns}
    return {"columns": columns} if columns else {}


def _inserted(run: Run, written: Written) -> dict[str, Any]:
    item = int(run.plan.items[written.insertion])
    experiment = run.experiments[int(run.plan.experiment_of[item])]
    origin = {"source": experiment.name, "file": str(experiment.location), "line": int(run.plan.lines[item])}
    return origin | _columns(run, {}, 0)
