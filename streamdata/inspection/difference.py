"""`diff`: where two runs differ, and whether that is only at their insertions."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from streamdata.inspection.replay import Stretch, replay_all, rows_until, start_at, with_state
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError, StateError
from streamdata.support.log import Progress

_MOST_LISTED = 20


def _with_state(control: Run, treatment: Run, state: str | None) -> tuple[Run, Run, Run, Position]:
    """Both runs in the state's edition, then the one that the state is of, and its place."""
    if state is None:
        return control, treatment, treatment, Position()
    try:
        owner, known = with_state(treatment, state)
        return replace(control, adopted_edition=owner.adopted_edition, paced=owner.paced), owner, owner, known
    except StateError:
        owner, known = with_state(control, state)
        return owner, replace(treatment, adopted_edition=owner.adopted_edition, paced=owner.paced), owner, known


def _starts(runs: list[Run], owner: Run, known: Position, step: int | None, until: int | None) -> list[Position]:
    """Where the other run has the same lanes as the state's, the state serves for that one too."""
    step = owner.timeline.step_of(known.row) if step is None and known.row and owner.length else step
    alike = ((run.stream_key, run.timeline) == (owner.stream_key, owner.timeline) for run in runs)
    return [
        start_at(run, known if same else Position(known.epoch, known.row), step, until)
        for run, same in zip(runs, alike, strict=True)
    ]


def difference(
    control: Run,
    treatment: Run,
    until: int | None,
    progress: Progress,
    step: int | None = None,
    state: str | None = None,
) -> dict[str, Any]:
    control, treatment, owner, known = _with_state(control, treatment, state)
    shapes = [(run.require_rows("diff"), run.timeline.first_row) for run in (control, treatment)]
    if len({(shape.length, shape.isolate, first_row) for shape, first_row in shapes}) > 1:
        raise ConfigError(
            "diff: the runs differ in row length, isolate or first position, so in every row. Match them."
        )
    totals = dict.fromkeys(("rows", "unmatched_rows", "differing_rows", "differing_tokens", "tokens_elsewhere"), 0)
    listed: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    starts = _starts([control, treatment], owner, known, step, until)
    pairs = zip_longest(
        replay_all(control, lambda *_: None, starts[0], rows_until(control, until)),
        replay_all(treatment, progress, starts[1], rows_until(treatment, until)),
    )
    for one, other in pairs:
        counts = [len(stretch.content) if stretch else 0 for stretch in (one, other)]
        totals["unmatched_rows"] += max(counts) - (shared := min(counts))
        if not shared:
            continue
        a, b = one.content.slice(0, shared), other.content.slice(0, shared)
        differs = (a.fields["input_ids"] != b.fields["input_ids"]) | (a.labels != b.labels)
        elsewhere = differs & ~(_spans(control, one)[:shared] | _spans(treatment, other)[:shared])
        rows = np.flatnonzero(differs.any(axis=1))
        totals["rows"] += shared
        totals["differing_rows"] += len(rows)
        totals["differing_tokens"] += int(differs.sum())
        totals["tokens_elsewhere"] += int(elsewhere.sum())
        for row in rows.tolist():
            explained = not elsewhere[row].any()
            if len(listed[explained]) < _MOST_LISTED:
                offsets = np.flatnonzero((differs if explained else elsewhere)[row])
                listed[explained].append(_place(treatment, one.first + row, offsets))
    changed = control.fingerprint.keys() | treatment.fingerprint.keys()
    return {
        "identical": not totals["differing_tokens"] and not totals["unmatched_rows"],
        "only_at_insertions": not totals["tokens_elsewhere"] and not totals["unmatched_rows"],
        **totals,
        "at_insertions": listed[True],
        "elsewhere": listed[False],
        "settings_that_differ": sorted(
            k for k in changed if control.fingerprint.get(k) != treatment.fingerprint.get(k)
        ),
    }


def _spans(run: Run, stretch: Stretch) -> np.ndarray:
    """The tokens that the ledger accounts for. An insertion at a boundary also moves what follows it in its row."""
    length = run.timeline.row_length
    marked = np.zeros((len(stretch.content), length), dtype=bool)
    for one in stretch.written:
        item = run.plan.items[one.insertion]
        pushes = run.plan.at_boundary[item]
        offset = run.timeline.offset_in(one.row, one.position if pushes else int(run.plan.positions[one.insertion]))
        marked[one.row - stretch.first, max(0, offset) : length if pushes else offset + run.plan.lengths[item]] = True
    return marked


def _place(run: Run, row: int, offsets: np.ndarray) -> dict[str, Any]:
    start = run.timeline.token_of(own := row - run.timeline.first_row)
    step = run.timeline.step_of(own) if run.length else None
    first, last = start + int(offsets[0]), start + int(offsets[-1])
    return {"row": row, "step": step, "first_position": first, "last_position": last, "tokens": len(offsets)}
