"""Marks a state that was saved after its loop had ended, so that the next loop is the next epoch there too.

The state stays at the end of its epoch, where `continue_from` can tell which files that epoch has had.
"""

import json
from typing import Any

import msgspec

from streamdata.runtime.states.format import StateDict, combine, lane_texts, sealed, unpacked


def marked_as_ended(state: StateDict) -> StateDict:
    lanes = {lane: unpacked(text, msgspec.Raw) for lane, text in lane_texts(state).items()}
    return sealed(state["epoch"], state["row"], state["step"], json.loads(state["run"]) | {"ended": True}, lanes)


def has_ended(given: Any) -> bool:
    return "ended" in json.loads(combine(given)["run"])
