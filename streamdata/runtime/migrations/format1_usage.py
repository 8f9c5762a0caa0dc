"""Works out what a state of format 1 has used, from a stand-in for its stream that is built from its fingerprint."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import xxhash
from msgspec import structs

from streamdata.continuation.accounted_source import KEEP_NUMBERS, AccountedSource
from streamdata.continuation.history import Listing
from streamdata.continuation.marks import Marked, with_marks
from streamdata.core.chunks import Chunk, Tags
from streamdata.core.cursor import START, Cursor, Saved
from streamdata.core.lane import Lane
from streamdata.core.stage import PerItem, Stage
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.migrations.format1 import fingerprint, span_state
from streamdata.runtime.program.fingerprint import Facts, differences
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.runtime.runner import Deliveries
from streamdata.sources.formats.base import Reading
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source
from streamdata.support.errors import StateError, StreamDataError
from streamdata.support.log import warn
from streamdata.transforms.mixing.interleave import Interleave, InterleaveOptions
from streamdata.transforms.mixing.multiply import Multiply
from streamdata.transforms.mixing.shuffle import Shuffle, ShuffleOptions
from streamdata.transforms.mixing.take import Sample, Take
from streamdata.transforms.mixing.weighted import Weighted
from streamdata.transforms.records.holdout import Holdout
from streamdata.transforms.rows.fit import Fit
from streamdata.transforms.rows.pack import BestFit, Pack, PackOptions, Pad
from streamdata.transforms.tokens.tokenize import Tokenize

Files = list[tuple[str, int]]  # names and sizes

_MOST_SEARCHED = 5000  # files; the search takes their number squared
_UNREAD = "files that have changed"
_ONE_OR_NONE = {"holdout", "tokenize", "chat", "tool_calls", "filter", "map", "format", "pad"}  # for each item


class _Split(Holdout):
    name = "flat_map"


class _Scheduled(Weighted):
    """Stands in for a mix whose weights changed at places that the state does not give."""


def usage(
    facts: Facts, weights: list[Any], epoch: int, row: int, texts: dict[int, str], run: Run
) -> tuple[dict[str, Listing | None], dict[int, SpanState]]:
    """The files of each source and how far each lane had come, which later formats hold and `continue_from` needs."""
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
    return {label: _old_listing(label, reading, run.program.sources) for label, reading in settings.items()}, spans


def warn_if_inexact(spans: Iterable[SpanState]) -> None:
    """A state of a later format may hold such lanes too, if it was saved straight after one of format 1 was loaded."""
    if any(piece.unmarked for span in spans for piece in span.pieces):
        warn(
            "continue_from: this state has format 1, which does not say exactly which records were used. Up to a "
            "shuffle window or a block in each lane may come again; so may the present pass over a take or sample, and "
            "the last block of each open file where a source's files have changed. To repeat nothing, load the state "
            "with the old config, take a step, and save it again."
        )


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
        yield from _passed(inner, below, stage.lane_for(name, lane, saved.state_of(stage)))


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
        opening = re.fullmatch(r"(.*: |)(source\.files|interleave(?: #\d+)?\.inputs)", key, re.DOTALL)
        if opening is None:
            continue
        stages = waiting.setdefault(opening[1], _stages_of(opening[1], facts))
        settings = stages.pop(0)[1]
        if opening[2] == "source.files":
            sources[opening[1].removesuffix(": ")] = settings
            options = SourceOptions(format="tokens" if settings.get("format") == "tokens" else None)
            same = (
                source
                for source in present
                if not differences(fingerprint(_prefixed(settings)), _prefixed(source.settings()))
            )
            stage: Stage = Source(next((source.location for source in same), Location(_UNREAD, Reading(options))))
        else:
            stack, inputs = stack[: -len(value)], tuple(stack[-len(value) :])
            stage = Interleave(tuple(value), inputs)
            if "by" in settings:
                phases = settings.get("weights", weights)
                shares = dict(zip(value, phases[0][1], strict=True)) if len(phases) == 1 else dict.fromkeys(value, 1.0)
                mixing = InterleaveOptions.checked(
                    "mix", {"weights": shares, "by": settings["by"], "until": settings.get("until")}
                )
                stage = (Weighted if len(phases) == 1 else _Scheduled)(tuple(value), inputs, mixing)
        while stages and stages[0][0] != "interleave":
            match stages.pop(0):
                case "multiply", settings:
                    stage = Multiply(stage, settings["k"])
                case "take" | "sample" as name, settings:
                    stage = (Take if name == "take" else Sample)(stage, settings["n"])
                case "shuffle", settings:
                    stage = Shuffle(stage, ShuffleOptions(**settings))
                case name, settings if twins := [
                    s for s in per_item if s.name == name and not differences(settings, _as_json(s))
                ]:
                    stage = twins[0].with_inputs(stage)
                case "tokenize" | "chat" | "tool_calls", _:
                    stage = Tokenize(stage, nothing, nothing, ())
                case "fit", _:
                    rows, settings = stages.pop(0)
                    splits = rows == "pack" and not any(key.endswith("chat.tokenizer") for key in facts)
                    fit = Fit(stage, settings["length"], settings.get("overflow", "split" if splits else "drop"))
                    stage = (Pad if rows == "pad" else BestFit)(fit, PackOptions(length=settings["length"]))
                case "pack", settings:
                    stage = Pack(stage, PackOptions(length=settings["length"]))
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


def _old_listing(label: str, settings: dict[str, Any], sources: Sequence[AccountedSource]) -> Listing | None:
    """Finds a source's files again from their number, total size and digest, which is all that the format kept.

    It is None if the source is gone. A lone source has no label.
    """
    reading = {k: v for k, v in settings.items() if not k.startswith(("files", "tokenizer", "on_error", *KEEP_NUMBERS))}
    namesakes = [source for source in sources if source.label == label or (not label and len(sources) == 1)]
    told = re.fullmatch(r"(\d+) file\(s\), (\d+) bytes, names and sizes (\w+)", settings["files"])
    for source in namesakes or sources:
        now = source.listing
        if source.location.identity == settings["files"]:
            return Listing(now.names, now.sizes, reading | ({} if told else {"content": settings["files"]}))
        if told and len(now.names) <= _MOST_SEARCHED:
            for files in _candidates(list(zip(now.names, now.sizes, strict=True)), int(told[1]), int(told[2])):
                if xxhash.xxh64_hexdigest("\n".join(f"{name}\t{size}" for name, size in files).encode()) == told[3]:
                    return Listing([name for name, _ in files], [size for _, size in files], reading)
    if namesakes and label:
        raise StateError(
            f"continue_from: this state has format 1, which does not name its files, and those of '{label}' have "
            "changed too much to tell which were used. With the old config and files, load it and save it again: that "
            "state can be continued. Or give the source another name, to start it anew."
        )
    return None


def _candidates(files: Files, count: int, total: int) -> Iterator[Files]:
    """The listing as it was, if a run of files has been added, one has another size, or a numbered one is gone."""
    added, lost_bytes = len(files) - count, total - sum(size for _, size in files)
    for place, (name, size) in enumerate(files):
        if added > 0:
            yield files[:place] + files[place + added :]
        elif added == 0:
            yield [*files[:place], (name, size + lost_bytes), *files[place + 1 :]]
        elif added == -1:
            for digits in re.finditer(r"\d+", name):
                for step in (-1, 1):
                    gone = f"{name[: digits.start()]}{int(digits[0]) + step:0{len(digits[0])}}{name[digits.end() :]}"
                    yield [*files[: place + (step > 0)], (gone, lost_bytes), *files[place + (step > 0) :]]
