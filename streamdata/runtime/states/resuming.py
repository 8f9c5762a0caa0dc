"""Saves a position, and checks that a saved one belongs to this run."""

import json
from dataclasses import replace
from typing import Any

from streamdata.core.errors import StateError
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.lanes.runner import LaneState
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.program.fingerprint import differences
from streamdata.runtime.program.variants import at_commits
from streamdata.runtime.run import Run
from streamdata.runtime.states import format1
from streamdata.runtime.states.format import StateDict, combine, lane_texts, sealed, unpacked

_NO_INSERTIONS = f"0 insertion(s), {0:016x}"


def _insertions_before(run: Run, row: int) -> str:
    return run.plan.digest_before(run.timeline.token_of(row)) if run.experiments else _NO_INSERTIONS


def _weights_before(run: Run, row: int) -> list[Any]:
    """The phases of the schedule that have had a say in the rows so far."""
    if run.program.mix is None or row == 0:
        return []
    return [[step, weights] for step, weights in run.program.mix.options.phases() if step < _first_open_step(run, row)]


def _first_open_step(run: Run, row: int) -> int:
    """The first step for which no lane has drawn a document yet."""
    lane_rows = -(-row // run.lanes) + (run.program.rows.rows_ahead if run.program.rows else 0)
    return run.timeline.step_of(lane_rows * run.lanes - 1) + 1


def _commits(run: Run) -> dict[str, dict[str, str]]:
    return {source.label: source.location.commits for source in run.program.sources if source.location.commits}


def save(run: Run, shard: Shard, position: Position) -> StateDict:
    row = position.row
    facts = {
        "fingerprint": run.fingerprint,
        "commits": _commits(run),
        "insertions": _insertions_before(run, row),
        "weights": _weights_before(run, row),
    }
    lanes = dict.fromkeys(shard.lanes(run.lanes), LaneState()) | position.states(run.timeline)
    return sealed(position.epoch, row, run.timeline.step_of(row) if run.length else None, facts, lanes)


def load(run: Run, shard: Shard, batch_size: int, given: Any) -> tuple[Run, Position]:
    """The position, and the run at the Hub commits that the state was saved with."""
    state = combine(given)
    facts, row, step, old = json.loads(state["run"]), state["row"], state["step"], state["format_version"] == 1
    if facts["commits"] != _commits(run):
        commits = [facts["commits"].get(source.label, {}) for source in run.program.sources]
        run = replace(run, root=at_commits(run.root, commits))
    run.prepare()
    saved = format1.fingerprint(facts["fingerprint"]) if old else facts["fingerprint"]
    if found := differences(saved, json.loads(json.dumps(run.fingerprint))):
        listed = "".join(f"\n  {line}" for line in found[:12])
        raise StateError(
            f"The state was saved from another stream:{listed}\n"
            "Restore what changed. To go on with the new stream instead, use loader.seek(step)."
        )
    _check_past(run, facts, row, step)
    if run.length and row % (shard.world_size * batch_size):
        raise StateError(
            f"The state was saved in the middle of step {step}, where {shard.world_size} rank(s) with batches of "
            f"{batch_size} cannot go on. Resume with the layout that saved it, or use loader.seek({step})."
        )
    texts = lane_texts(state).items()
    lanes = {n: format1.lane_state(text, run.program.root) if old else unpacked(text, LaneState) for n, text in texts}
    if row and (missing := [lane for lane in shard.lanes(run.lanes) if lane not in lanes]):
        raise StateError(
            f"The state lacks lane(s) {missing[:8]}, which another rank ran. Save loader.gather_state(), "
            f"or pass a list of every rank's state_dict(), or replay with loader.seek({step})."
        )
    return run, Position(state["epoch"], row, lanes)


def _check_past(run: Run, facts: dict[str, Any], row: int, step: int | None) -> None:
    if run.timeline.rows is not None and row > run.timeline.rows:
        raise StateError(f"The state is at step {step}, beyond this run's end. Raise num_steps.")
    if facts["insertions"] != (present := _insertions_before(run, row)):
        raise StateError(
            f"The insertions behind the cursor differ: {facts['insertions']} in the state, {present} now. "
            "The past cannot be rewritten. Restore the earlier experiments, and add new ones with mode random-range "
            f"and start_step {step} or later. Mode random spreads over the whole run, so before raising num_steps "
            "turn it into random-range with the old run's bounds. A new explicit insertion can also displace a random "
            "one into the past: then move it off that one's span."
        )
    if facts["weights"] != (weights := _weights_before(run, row)):
        raise StateError(
            f"The mix's weights behind the cursor (step {step}) differ: {facts['weights']} in the state, {weights} "
            f"now. Keep the earlier weights, and schedule new ones from step {_first_open_step(run, row)} on."
        )
