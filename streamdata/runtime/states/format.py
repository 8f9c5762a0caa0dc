"""A state as a JSON-safe dict that proves itself whole.

Each lane is a leaf of its own and every other leaf is the same on all ranks. torch.distributed.checkpoint therefore
stores the union of the ranks' states, and hands each rank the lanes that it asks for. It asks by key, so every format
has the same keys.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import xxhash

from streamdata.runtime.program.fingerprint import differences
from streamdata.support.errors import StateError

FORMAT_VERSION = 3
STATE_FILE = "streamdata_state.json"  # in a Trainer's checkpoint
_HEADER = ("format_version", "epoch", "row", "step", "run")

StateDict = dict[str, Any]
T = TypeVar("T")


def packed(value: object) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(value))).decode()


def unpacked(text: str, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)), type=kind)


def _checksum(*parts: object) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(parts).encode())


def sealed(epoch: int, row: int, step: int | None, facts: dict[str, Any], lanes: Mapping[int, object]) -> StateDict:
    """A state with a checksum of its header, and one for each lane that ties it to that header."""
    values = (FORMAT_VERSION, epoch, row, step, json.dumps(facts))
    checksum, texts = _checksum(*values), {lane: packed(state) for lane, state in lanes.items()}
    leaves = {str(lane): f"{_checksum(checksum, lane, text)} {text}" for lane, text in texts.items()}
    return {**dict(zip(_HEADER, values, strict=True)), "checksum": checksum, "lanes": leaves}


def facts_in(state: StateDict) -> dict[str, Any]:
    """What the state says of its run as a whole, such as the fingerprint."""
    facts: dict[str, Any] = json.loads(state["run"])
    if "obstacle" in facts:
        raise StateError(f"The state is of a stream that could not start. {facts['obstacle']}")
    return facts


def lane_texts(state: StateDict) -> dict[int, str]:
    return {int(lane): leaf.split(" ", 1)[1] for lane, leaf in state["lanes"].items()}


def combine(given: Any) -> StateDict:
    """One state with the lanes of all, after checking that each is whole and that all are from one moment."""
    states: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not states:
        raise StateError("No state was given. Pass a state_dict(), or a list of every rank's.")
    for state in states:
        _check_whole(state)
    first, lanes = states[0], dict[str, str]()
    for state in states:
        if state["checksum"] != first["checksum"]:
            changes = differences(facts_in(first)["fingerprint"], facts_in(state)["fingerprint"])
            cause = "; ".join(changes) or f"rows {first['row']} and {state['row']}"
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
            saved == _checksum(checksum, lane, text) for lane, saved, text in leaves
        )
    except (TypeError, KeyError, ValueError, AttributeError):
        whole = False
    if not whole:
        raise StateError(
            "The state is damaged, or is not a streamdata state: it fails its checksum. "
            "Load another checkpoint, or, if the stream is unchanged, find the place with loader.seek(step)."
        )


def marked_as_ended(state: StateDict) -> StateDict:
    """The state, saying also that its loop has ended, so that a resume begins the next epoch."""
    lanes = {lane: unpacked(text, msgspec.Raw) for lane, text in lane_texts(state).items()}
    return sealed(state["epoch"], state["row"], state["step"], json.loads(state["run"]) | {"ended": True}, lanes)


def has_ended(given: Any) -> bool:
    return "ended" in json.loads(combine(given)["run"])
