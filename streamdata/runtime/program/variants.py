"""Other streams that are made from a user's tree: to validate on, to measure, to export and to resume."""

import math
from dataclasses import dataclass, replace

from streamdata.core.chunks import Records, Values, objects
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.sources.source import Source
from streamdata.support.log import warn
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.shuffle import Shuffle
from streamdata.transforms.mixing.take import Take
from streamdata.transforms.mixing.weighted import weighted_mix
from streamdata.transforms.records.holdout import Holdout
from streamdata.transforms.tokens.tokenize import Encode


def withheld(root: Stage, wanted: list[bool]) -> Stage | None:
    """The tree of the records that `holdout` keeps back of the wanted sources, each once; None if there are none."""
    answers = iter(wanted)

    def pruned(stage: Stage, below_holdout: bool) -> Stage | None:
        if not stage.inputs:
            return stage if next(answers) and below_holdout else None
        below_holdout |= isinstance(stage, Holdout)
        kept = {name: rest for name, inner in stage.inputs.items() if (rest := pruned(inner, below_holdout))}
        if not kept or stage.copies:
            return kept.get("input")
        if stage.mixes:
            return Interleave(tuple(kept), tuple(kept.values()))
        return (replace(stage, withheld=True) if isinstance(stage, Holdout) else stage).with_inputs(*kept.values())

    return pruned(root, False)


def capped(stage: Stage, limit: int) -> Stage:
    """Of its first records alone, taken before they are tokenized where that can be done."""
    if stage.shapes_rows or stage.tokenizes:
        return stage.with_inputs(capped(stage.inputs["input"], limit))
    return Take(stage.rewrite(_narrowed), limit)


@dataclass(frozen=True, eq=False)
class _ShuffleOfWithheld(Shuffle):
    """Its window is what a usual one would hold of withheld records. A full one could take the whole corpus to fill."""

    fraction: float = 1.0

    def window(self, lane: Lane) -> tuple[int, int]:
        items, nbytes = super().window(lane)
        part = self.fraction if self.edition.limit_stops_reading else 1
        return math.ceil(items * part), math.ceil(nbytes * part)


def _narrowed(stage: Stage) -> Stage:
    if not isinstance(stage, Shuffle):
        return stage
    fractions = [inner.options.fraction for inner in stage.walk() if isinstance(inner, Holdout)]
    return _ShuffleOfWithheld(stage.input, stage.options, fraction=max(fractions)) if fractions else stage


def _whole_records(chunk: Records) -> Values:
    return {"record": objects(chunk.records)}


def cut_before(root: Stage, before: str) -> Stage:
    """The stream as it stands before `pack`, or before tokenizing."""
    counts_tokens = any(stage.counts_tokens for stage in root.walk())

    def cut(stage: Stage) -> Stage:
        if (mix := weighted_mix(stage)) and (len(mix.options.phases()) > 1 or mix.options.has_caps):
            warn("export: before packing there are no steps, so the mix keeps the weights of step 0, and has no caps.")
            weights = dict(zip(mix.names, mix.options.weights_at(0), strict=True))
            steady = mix.options.model_copy(update={"weights": weights, "max_passes": None, "ramp": False})
            return replace(mix, options=steady)
        if isinstance(stage, Encode) and before != "pack" and counts_tokens:
            return replace(stage, values_from=_whole_records)
        cut_off = stage.shapes_rows or (stage.tokenizes and before != "pack")
        return stage.inputs["input"] if cut_off else stage

    return root.rewrite(cut)


def at_commits(root: Stage, commits: list[dict[str, str]]) -> Stage:
    """Each Hub source at the commits given for it, in the order of the sources."""
    wanted = iter(commits)
    return root.rewrite(
        lambda s: replace(s, location=s.location.at_commits(next(wanted))) if isinstance(s, Source) else s
    )
