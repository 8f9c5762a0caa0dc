"""Works out what a state of format 1 has used, from a stand-in for its stream that is built from its fingerprint."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce
from typing import Any

from msgspec import structs

from streamdata.continuation.history import Listing
from streamdata.continuation.marks import Marked, with_marks
from streamdata.core.chunks import Chunk, Tags
from streamdata.core.cursor import START, Cursor, Saved
from streamdata.core.lane import Lane
from streamdata.core.stage import PerItem, Stage
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.migrations.format1 import fingerprint, span_state
from streamdata.runtime.migrations.format1_listing import old_listing
from streamdata.runtime.program.fingerprint import Facts, differences
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.runtime.runner import Deliveries
from streamdata.sources.formats.base import Reading
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source
from streamdata.support.errors import StateError, StreamDataError
from streamdata.transforms.mixing.interleave import Interleave, InterleaveOptions
from streamdata.transforms.mixing.multiply import Multiply
from streamdata.transforms.mixing.shuffle import Shuffle, ShuffleOptions
from streamdata.transforms.mixing.take import Sample, Take
from streamdata.transforms.mixing.weighted import Weighted
from streamdata.transforms.records.holdout import Holdout
from streamdata.transforms.rows.fit import Fit
from streamdata.transforms.rows.pack import BestFit, Pack, PackOptions, Pad
from streamdata.transforms.tokens.tokenize import Tokenize

_UNREAD = "files that have changed"
_ONE_OR_NONE = {"holdout", "tokenize", "chat", "tool_calls", "filter", "map", "format", "pad"}  # for each item


class _Split(Holdout):
    name = "flat_map"


class _Scheduled(Weighted):
    """Stands in for a mix whose weights changed at places that the state does not give."""


def usage(
    facts: Facts, weights: list[Any], epoch: int, row: int, texts: dict[int, str], run: Run
) -> tuple[dict[str, Listing | None], dict[int, SpanState]]:
    """What `continue_from` needs, and format 2 holds: the files of each source, and how far each lane had come."""
    root, settings = _tree_of(facts, weights, run)
    length = Steps(num_steps=1, global_batch_size=1, lanes=facts["lanes"]) if "lanes" in facts else None
    old, spans = Run(root, facts["seed"], length, given_edition=1), {}
    for number, text in texts.items():
        try:
            (piece,), lane = span_state(number, text, old.program.root).pieces, old.lane(number, epoch)
        except (TypeError, KeyError, ValueError, AttributeError, IndexError):
            raise StateError(
                "continue_from: this state has format 1, which does not describe its weighted mix of one input. "
                "Load it with the old config, take a step, and save it again: that state can be continued."
            ) from None
        # The format kept a lane as it was at the start of a block, and left the rows since then to be discarded.
        saved = piece.saved.later(len(range(number, row, old.lanes)) - piece.row)
        marked = reduce(with_marks, _passed(old.program.root, saved, lane), Marked())
        spans[number] = SpanState((structs.replace(piece, marked=marked).tidied(old.program.root, lane),))
    return {label: old_listing(label, own, run.program.sources) for label, own in settings.items()}, spans


def _passed(stage: Stage, saved: Saved, lane: Lane) -> Iterator[Tags]:
    """What a resume would discard, as far as the stand-ins are the real stages."""
    if saved.ended or saved == START or stage.name in {"take", "sample"}:
        return
    if all(map(_is_real, stage.walk())):
        discarded: list[Chunk] = []
        with suppress(StreamDataError), closing(Cursor(stage, replace(lane, discarded=discarded), saved)) as cursor:
            cursor.peek()
        yield from (Deliveries.of(chunk).tags for chunk in discarded)
        return
    for name, inner in stage.inputs.items():
        # Such a stage has taken at least as many items as it has given.
        below = saved.input(name).later(saved.skip if stage.name in _ONE_OR_NONE else 0)
        yield from _passed(inner, below, stage.lane_for(name, lane, saved.own_of(stage)))


def _is_real(stage: Stage) -> bool:
    if isinstance(stage, Source):
        return _UNREAD not in stage.summary()
    return getattr(stage, "options", True) is not None and not isinstance(stage, _Scheduled)


def _tree_of(facts: Facts, weights: list[Any], run: Run) -> tuple[Stage, dict[str, Facts]]:
    """The old run's stages, or stand-ins that read as those did; and the settings of each source."""
    nothing: Any = None
    present = run.program.sources
    per_item = [stage for stage in run.root.walk() if isinstance(stage, PerItem) and not isinstance(stage, Fit)]
    stack: list[Stage] = []
    sources: dict[str, Facts] = {}
    waiting: dict[str, list[tuple[str, Facts]]] = {}
    for key, value in facts.items():  # a branch's facts follow those of its inputs
        found = re.fullmatch(r"(.*: |)(source\.files|interleave(?: #\d+)?\.inputs)", key, re.DOTALL)
        if found is None:
            continue
        stages = waiting.setdefault(found[1], _stages_of(found[1], facts))
        own = stages.pop(0)[1]
        if found[2] == "source.files":
            sources[found[1].removesuffix(": ")] = own
            options = SourceOptions(format="tokens" if own.get("format") == "tokens" else None)
            same = (one for one in present if not differences(fingerprint(_prefixed(own)), _prefixed(one.settings())))
            stage: Stage = Source(next((one.location for one in same), Location(_UNREAD, Reading(options))))
        else:
            stack, inputs = stack[: -len(value)], tuple(stack[-len(value) :])
            stage = Interleave(tuple(value), inputs)
            if "by" in own:
                phases = own.get("weights", weights)
                shares = dict(zip(value, phases[0][1], strict=True)) if len(phases) == 1 else dict.fromkeys(value, 1.0)
                mixing = InterleaveOptions.checked(
                    "mix", {"weights": shares, "by": own["by"], "until": own.get("until")}
                )
                stage = (Weighted if len(phases) == 1 else _Scheduled)(tuple(value), inputs, mixing)
        while stages and stages[0][0] != "interleave":
            match stages.pop(0):
                case "multiply", own:
                    stage = Multiply(stage, own["k"])
                case "take" | "sample" as name, own:
                    stage = (Take if name == "take" else Sample)(stage, own["n"])
                case "shuffle", own:
                    stage = Shuffle(stage, ShuffleOptions(**own))
                case name, own if twins := [
                    s for s in per_item if s.name == name and not differences(own, _as_json(s))
                ]:
                    stage = twins[0].with_inputs(stage)
                case "tokenize" | "chat" | "tool_calls", _:
                    stage = Tokenize(stage, nothing, nothing, ())
                case "fit", _:
                    rows, own = stages.pop(0)
                    splits = rows == "pack" and not any(key.endswith("chat.tokenizer") for key in facts)
                    fit = Fit(stage, own["length"], own.get("overflow", "split" if splits else "drop"))
                    stage = (Pad if rows == "pad" else BestFit)(fit, PackOptions(length=own["length"]))
                case "pack", own:
                    stage = Pack(stage, PackOptions(length=own["length"]))
                case "flat_map", _:
                    stage = _Split(stage, nothing)
                case _:
                    stage = Holdout(stage, nothing)
        stack.append(stage)
    return stack[0], sources


def _as_json(stage: Stage) -> Facts:
    return dict(json.loads(json.dumps(stage.settings())))


def _prefixed(settings: Facts) -> Facts:
    return {f"source.{key}": value for key, value in settings.items()}


def _stages_of(prefix: str, facts: Facts) -> list[tuple[str, Facts]]:
    """Each stage of a branch, with its settings."""
    names, stages = facts[f"{prefix}stages"].split(), []
    for place, name in enumerate(names):
        start = f"{prefix}{name}" + (f" #{n}." if (n := names[: place + 1].count(name)) > 1 else ".")
        stages.append((name, {key.removeprefix(start): value for key, value in facts.items() if key.startswith(start)}))
    return stages
