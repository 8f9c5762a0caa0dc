"""Translates the states of format 1, in which each stage kept a list of its own values and its inputs' states."""

import json
from dataclasses import replace
from typing import Any, cast

from streamdata.core.counts import Count, FrozenCounts, What
from streamdata.core.cursor import Saved
from streamdata.core.stage import Stage, State
from streamdata.core.timeline import Timeline
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.program.fingerprint import Facts
from streamdata.runtime.runner import LaneState
from streamdata.sources.reader import ReaderState
from streamdata.sources.source import Source
from streamdata.transforms.mixing.cycle import Cycle, CycleState
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.multiply import Multiply, MultiplyState
from streamdata.transforms.mixing.shuffle import Shuffle, WindowState
from streamdata.transforms.mixing.take import Take, TakeState
from streamdata.transforms.mixing.weighted import Weighted, WeightedState
from streamdata.transforms.rows.pack import BestFit, Pack, PackState


def applies_to(state: dict[str, Any]) -> bool:
    return bool(state["format_version"] == 1)


def fingerprint(facts: Facts) -> Facts:
    """Without the settings that may now change between a save and a resume."""
    return {key: value for key, value in facts.items() if not key.endswith(("source.on_error", "global_batch_size"))}


def timeline(facts: Facts, present: Timeline) -> Timeline:
    """The steps of the run that saved the state: it had one batch size, and skipped nothing."""
    return replace(present, batch_sizes=((0, facts.get("global_batch_size", 1)),), skips=())


def span_state(lane: int, text: str, root: Stage) -> SpanState:
    """One lane's saved text as a present state of the stages below `root`."""
    row, state, delivered = json.loads(text)
    return SpanState((LaneState(lane, row, _saved(root, state or {}), _counts(delivered), unmarked=True),))


def _counts(counts: dict[str, float]) -> FrozenCounts:
    split = ((key.split(":", 2), amount) for key, amount in counts.items())
    return tuple((Count(int(source), cast(What, what), *reason), amount) for (source, what, *reason), amount in split)


def _saved(stage: Stage | None, state: dict[str, Any]) -> Saved:
    """A stage of None is a source's reader."""
    if stage is not None and (inner := _lone_input(stage, state.get("anchor"))) is not None:
        return _saved(stage, inner).later(state.get("skip", 0))
    anchored, inputs = _anchor(stage, state["anchor"]) if "anchor" in state else (None, {})
    return Saved(anchored, inputs, state.get("skip", 0), _counts(state.get("counts", {})), state.get("ended", False))


def _lone_input(stage: Stage, anchor: Any) -> dict[str, Any] | None:
    """Format 1 had a level for a mix of one input, which passes every item on."""
    weighted = isinstance(anchor, dict) and not isinstance(stage, Weighted)
    inputs = anchor.get("inputs") if weighted else anchor
    if not isinstance(inputs, list) or len(inputs) != 1:
        return None
    below = inputs[0].get("anchor")
    if weighted and isinstance(below, list) and len(below) == 3 and not isinstance(stage, Cycle):
        raise ValueError("the lone input repeats")
    of_a_reader = below is None or (isinstance(below, list) and len(below) == 5 and isinstance(below[0], int))
    return None if isinstance(stage, Source) and of_a_reader and not weighted else dict(inputs[0])


def _anchor(stage: Stage | None, anchor: Any) -> tuple[State | None, dict[str, Saved]]:
    def named(mix: Interleave, states: list[Any]) -> dict[str, Saved]:
        return {name: _saved(inner, state) for (name, inner), state in zip(mix.inputs.items(), states, strict=True)}

    match stage:
        case None:
            return ReaderState(*anchor), {}
        case Source():
            return None, {str(number): _saved(None, state) for number, state in enumerate(anchor)}
        case Weighted():
            given, used_up, reached = (tuple(anchor.get(key, ())) for key in ("given", "used_up", "reached"))
            mixing = WeightedState(given, anchor["since"], anchor["elapsed"], used_up, reached)
            return mixing, named(stage, anchor["inputs"])
        case Interleave():
            return None, named(stage, anchor)
        case Take():
            return TakeState(anchor[1]), {"input": _saved(stage.candidates(), anchor[0])}
        case Pack():
            return PackState(anchor[1]), {"input": _saved(stage.input, anchor[0])}
        case Cycle():
            return CycleState(anchor[0], anchor[2]), {"input": _saved(stage.input, anchor[1])}
        case Multiply():
            return MultiplyState(anchor[0]), {"input": _saved(stage.input, anchor[1])}
        case Shuffle() | BestFit():
            return WindowState(anchor[0]), {"input": _saved(stage.input, anchor[1])}
    return None, {"input": _saved(stage.inputs["input"], anchor)}
