"""Saves a position, and checks that a saved one belongs to this run."""

import json
from typing import Any

from msgspec import structs

from streamdata.continuation.matching import home_of
from streamdata.core.keyed import make_key
from streamdata.core.timeline import Timeline
from streamdata.runtime.lanes.blocks import Position, frozen
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.migrations import format1
from streamdata.runtime.program.compile import clock_of
from streamdata.runtime.program.fingerprint import differences
from streamdata.runtime.rehearsal.rehearse import first_state
from streamdata.runtime.run import Run
from streamdata.runtime.states.adopt import announce, as_saved, commits_of
from streamdata.runtime.states.format import StateDict, combine, facts_in, lane_texts, sealed, unpacked
from streamdata.runtime.states.inherited import lasting_facts
from streamdata.support.errors import StateError
from streamdata.transforms.mixing.pace import Paced

_WAY_ON = (
    "Or go on with the changed stream, on just the data that the old run has not had: "
    "use stream.continue_from(state) (in YAML, training.continue_from) in place of loading the state, "
    "which must be that of all ranks."
)
_NO_INSERTIONS = f"0 insertion(s), {0:016x}"


def _insertions_before(run: Run, row: int) -> str:
    return run.plan.digest_before(run.timeline.token_of(row)) if run.experiments and row else _NO_INSERTIONS


def _past(run: Run, timeline: Timeline, row: int) -> dict[str, Any]:
    """What may change ahead of a state, as far as it has had a say in the rows before this one."""
    if not run.length or row == 0:
        return {}
    first, step = timeline.first_step, timeline.step_of(row - 1)
    later_sizes = {start: size for start, size in timeline.batch_sizes if first < start <= step}
    past: dict[str, Any] = {
        "global_batch_size": {first: timeline.batch_size(first)} | later_sizes,
        "the first row's number": timeline.first_row,
        "skip (rows a lane)": {
            timeline.step_of(before): n for before, n in timeline.lane_skips.items() if before < row
        },
        "the epochs' first steps": [start for start in timeline.epoch_starts if timeline.row_of(start) <= row],
    }
    if (mix := run.program.mix) is not None:
        drawn = clock_of(mix, run.program.rows, timeline).changes_at[: len(_phases_before(run, row))]
        past["where the weights change"] = f"{make_key(drawn):016x}" if mix.options.ramp else drawn
    return dict(json.loads(json.dumps(past)))


def _weights_before(run: Run, row: int) -> list[Any]:
    """Those of a ramp are too many to list."""
    phases = _phases_before(run, row)
    return [*phases[:1], f"a ramp, {make_key(phases):016x}"] if len(phases) > 1 and _ramps(run) else phases


def _ramps(run: Run) -> bool:
    return run.program.mix is not None and run.program.mix.options.ramp


def _pace_so_far(run: Run, row: int) -> dict[str, Any]:
    """What lets a resume with another length keep the rows so far, and spread the rest of each cap anew."""
    if (pace := run.program.pace) is None or not row:
        return {}
    units = run.program.rows.clock_units if run.program.rows else 1
    return {"paced": Paced(pace, run.timeline.lane_share(_first_open_step(run, row), units))}


def _phases_before(run: Run, row: int) -> list[Any]:
    if run.program.mix is None or row == 0:
        return []
    open_step = _first_open_step(run, row)
    return [[step, weights] for step, weights in run.program.mix.options.phases() if step < open_step]


def _first_open_step(run: Run, row: int) -> int:
    """The first step for which no lane has drawn a document yet."""
    lane_rows = -(-row // run.lanes) + (run.program.rows.rows_ahead if run.program.rows else 0)
    return run.timeline.step_of(lane_rows * run.lanes - 1) + 1


def save(run: Run, shard: Shard, position: Position) -> StateDict:
    """The state of a position: its lanes, and the facts by which `load` knows the run again."""
    row, states = position.row, position.states()
    lanes = states if row else dict.fromkeys(shard.lanes(run.lanes), SpanState()) | states
    if run.obstacle:  # torch.distributed.checkpoint asks for a state, to learn its keys, before it loads one
        return sealed(0, 0, None, {"obstacle": str(run.obstacle)}, lanes)
    timeline = run.timeline if row or run.levels_left_over else run.program.timeline  # which needs no count
    laps = run.census.first + timeline.epoch_of(row) if timeline.epoch_starts else 0
    facts = {
        "fingerprint": run.saved_fingerprint,
        "commits": commits_of(run),
        "insertions": _insertions_before(run, row),
        "weights": _weights_before(run, row),
        "past": _past(run, timeline, row),
        "laps": laps,
        "epochs_go_on": run.program.epochs_go_on,
        "open_step": timeline.step_of(row - 1) + 1 if row else timeline.first_step,
        **_pace_so_far(run, row),
        **lasting_facts(run, row),
    }
    counts = {lane: frozen(counted) for lane, counted in position.counts_by_lane().items() if row}
    for lane, span in (lanes := dict(lanes)).items():
        pieces = span.pieces or (() if span.idle else [first_state(run, position.epoch + laps, lane)])
        tidied = (piece.tidied(run.program.root, run.lane(piece.index, position.epoch + laps)) for piece in pieces)
        homes = (
            home_of(source.location.catalog, 0, source.listing.names[0]) for source in run.program.sources if lane == 0
        )
        lanes[lane] = structs.replace(
            span,
            pieces=tuple(tidied),
            homes=tuple(homes),
            counts=counts.get(lane),
            earlier_epochs=position.earlier_epochs,
        )
    return sealed(position.epoch, row, timeline.step_of(row) if run.length else None, facts, lanes)


def load(run: Run, given: Any, needed_lanes: list[int], rows_at_once: int = 1) -> tuple[Run, Position]:
    """The position, and the run with the edition, the past and the Hub commits that the state was saved with."""
    state = combine(given)
    facts, row, step, is_format1 = facts_in(state), state["row"], state["step"], format1.applies_to(state)
    run = as_saved(run, facts)
    saved = {"edition": 1} | (format1.fingerprint(facts["fingerprint"]) if is_format1 else facts["fingerprint"])
    if changes := differences(saved, json.loads(json.dumps(run.fingerprint))):
        listed = "".join(f"\n  {line}" for line in changes[:12])
        raise StateError(f"The state was saved from another stream:{listed}\nRestore what changed. {_WAY_ON}")
    run.prepare()
    if is_format1:
        then = format1.timeline(facts["fingerprint"], run.timeline)
        facts |= {"past": _past(run, then, row), "open_step": then.step_of(max(0, row - 1)) + 1}
    _check_past(run, facts, row, step)
    if run.length and (row - run.timeline.row_of(step)) % rows_at_once:
        raise StateError(
            f"The state was saved in the middle of step {step}, where this world size and batch_size cannot go on. "
            f"Resume with the layout that saved it, and change it after a whole step. {_WAY_ON}"
        )
    texts = lane_texts(state).items()
    lanes = {
        n: format1.span_state(n, text, run.program.root) if is_format1 else unpacked(text, SpanState)
        for n, text in texts
    }
    if row and (missing := [lane for lane in needed_lanes if lane not in lanes]):
        raise StateError(
            f"The state lacks lane(s) {missing[:8]}, which another rank ran. Save loader.gather_state(), "
            f"or pass a list of every rank's state_dict(), or replay with loader.seek({step}), which repeats nothing."
        )
    announce(run)
    return run, Position(state["epoch"], row, lanes, earlier_epochs=lanes[0].earlier_epochs if 0 in lanes else ())


def _check_past(run: Run, facts: dict[str, Any], row: int, step: int | None) -> None:
    if facts["weights"] != (weights := _weights_before(run, row)):
        raise StateError(
            f"The mix's weights behind the cursor (step {step}) differ: {facts['weights']} in the state, {weights} "
            f"now. Keep the earlier weights, and schedule new ones from step {_first_open_step(run, row)} on. {_WAY_ON}"
        )
    if run.timeline.end_step is not None and (step or 0) > run.timeline.end_step:
        raise StateError(f"The state is at step {step}, beyond this run's end. Make the run longer. {_WAY_ON}")
    if changes := differences(facts["past"], _past(run, run.timeline, row)):
        raise StateError(
            f"The steps behind the cursor differ: {'; '.join(changes)}. The past cannot be rewritten. Keep it as it "
            f"was, and put a new batch size or a skip at step {facts['open_step']} or later. {_WAY_ON}"
        )
    if facts["insertions"] != (present := _insertions_before(run, row)):
        raise StateError(
            f"The insertions behind the cursor differ: {facts['insertions']} in the state, {present} now. "
            "The past cannot be rewritten. Restore the earlier experiments, and add new ones with mode random-range "
            f"and start_step {step} or later. Mode random spreads over the whole run, so before raising num_steps "
            "or changing the batch size, turn it into random-range with the old run's bounds in tokens. A new explicit "
            f"insertion can also displace a random one into the past: then move it off that one's span. {_WAY_ON}"
        )
