"""A position as a JSON-safe dict, and the checks that a saved one belongs to this run.

Each lane is a leaf of its own and every other leaf is the same on all ranks. torch.distributed.checkpoint therefore
stores the union of the ranks' states, and hands each rank the lanes that it asks for.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from streamdata.core.errors import StateError
from streamdata.runtime import rewriting
from streamdata.runtime.lanes import LaneState, Position
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard
from streamdata.transforms.pack import BEST_FIT_WINDOW_ROWS, BestFit

FORMAT_VERSION = 1
_HEADER = ("format_version", "epoch", "row", "step", "run")
_NO_INSERTIONS = f"0 insertion(s), {0:016x}"

StateDict = dict[str, Any]


def _checksum(*parts: object) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(parts).encode())


def step_of(run: Run, row: int) -> int | None:
    return run.steps.step_offset + row // run.steps.global_batch_size if run.steps else None


def _insertions_before(run: Run, row: int) -> str:
    if not run.experiments:
        return _NO_INSERTIONS
    return run.plan.digest_before(run.geometry.start + row * run.geometry.row_length)


def _weights_before(run: Run, row: int) -> list[Any]:
    """The phases of the schedule that have had a say in the rows so far."""
    mix = rewriting.outermost_mix(run.root)
    if run.steps is None or mix is None or row == 0:
        return []
    return [[step, weights] for step, weights in mix.options.phases() if step < _first_open_step(run, row)]


def _first_open_step(run: Run, row: int) -> int:
    """The first step for which no lane has drawn a document yet."""
    assert run.steps is not None
    lane_rows = -(-row // run.lanes) + BEST_FIT_WINDOW_ROWS * isinstance(run.root, BestFit)
    return run.steps.step_offset + -(-lane_rows * run.lanes // run.steps.global_batch_size)


def save(run: Run, shard: Shard, position: Position) -> StateDict:
    facts = {
        "fingerprint": run.fingerprint,
        "commits": {source.label: source.location.commits for source in run.sources if source.location.commits},
        "insertions": _insertions_before(run, position.row),
        "weights": _weights_before(run, position.row),
    }
    values = (FORMAT_VERSION, position.epoch, position.row, step_of(run, position.row), json.dumps(facts))
    checksum = _checksum(*values)
    lanes = dict.fromkeys(shard.lanes(run.lanes), LaneState()) | position.lanes
    texts = {lane: msgspec.json.encode([s.row, s.state, s.delivered]).decode() for lane, s in lanes.items()}
    leaves = {str(lane): f"{_checksum(checksum, lane, text)} {text}" for lane, text in texts.items()}
    return {**dict(zip(_HEADER, values, strict=True)), "checksum": checksum, "lanes": leaves}


def combine(states: Sequence[Any]) -> StateDict:
    """One state with the lanes of all, after checking that each is whole and that all are from one moment."""
    if not states:
        raise StateError("No state was given. Pass a state_dict(), or a list of every rank's.")
    for state in states:
        _check_whole(state)
    first, lanes = states[0], dict[str, str]()
    for state in states:
        if state["checksum"] != first["checksum"]:
            differences = _differences(*(json.loads(one["run"])["fingerprint"] for one in (first, state)))
            cause = "; ".join(differences) or f"rows {first['row']} and {state['row']}"
            raise StateError(
                f"The ranks' states are not from the same run and moment ({cause}). "
                "Every rank must use the same config and files, and save after the same batch."
            )
        lanes |= state["lanes"]
    return {**first, "lanes": dict(sorted(lanes.items(), key=lambda leaf: int(leaf[0])))}


def _check_whole(state: Any) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StateError(
            f"The state has format version {version}, newer than this streamdata's {FORMAT_VERSION}. Upgrade it."
        )
    try:
        checksum = _checksum(*(state[key] for key in _HEADER))
        leaves = [(int(lane), *leaf.split(" ", 1)) for lane, leaf in state["lanes"].items()]
        whole = checksum == state["checksum"] and all(
            own == _checksum(checksum, lane, text) for lane, own, text in leaves
        )
    except (TypeError, KeyError, ValueError, AttributeError):
        whole = False
    if not whole:
        raise StateError(
            "The state is damaged, or is not a streamdata state: it fails its checksum. "
            "Load another checkpoint, or replay to the place with loader.seek(step)."
        )


def _differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    def shown(facts: dict[str, Any], key: str) -> str:
        return f"{facts[key]!r:.200}" if key in facts else "not set"

    return [
        f"{key.partition('@')[0]}: {shown(saved, key)} in the state, {shown(present, key)} now"
        for key in saved | present
        if shown(saved, key) != shown(present, key) or saved.get(key) != present.get(key)
        if "@" not in key.rpartition(": ")[2] or (key in saved and key in present)
    ]


def load(run: Run, shard: Shard, batch_size: int, given: Any) -> tuple[Run, Position]:
    """The position, and the run at the Hub commits that the state was saved with."""
    state = combine(given if isinstance(given, list | tuple) else [given])
    facts, row, step = json.loads(state["run"]), state["row"], state["step"]
    run = run.at_commits(facts["commits"])
    if differences := _differences(facts["fingerprint"], json.loads(json.dumps(run.fingerprint))):
        listed = "".join(f"\n  {line}" for line in differences[:12])
        raise StateError(
            f"The state was saved from another stream:{listed}\n"
            "Restore what changed. To go on with the new stream instead, use loader.seek(step)."
        )
    if run.steps and row > run.steps.rows:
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
    lanes = {int(lane): LaneState(*json.loads(leaf.split(" ", 1)[1])) for lane, leaf in state["lanes"].items()}
    if run.steps and row % (shard.world_size * batch_size):
        raise StateError(
            f"The state was saved in the middle of step {step}, where {shard.world_size} rank(s) with batches of "
            f"{batch_size} cannot go on. Resume with the layout that saved it, or use loader.seek({step})."
        )
    if row and (missing := [lane for lane in shard.lanes(run.lanes) if lane not in lanes]):
        raise StateError(
            f"The state lacks lane(s) {missing[:8]}, which another rank ran. Save loader.gather_state(), "
            f"or pass a list of every rank's state_dict(), or replay with loader.seek({step})."
        )
    return run, Position(state["epoch"], row, lanes)
