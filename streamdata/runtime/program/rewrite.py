"""From the tree that the user wrote to the tree that runs. It goes by what each stage declares of itself."""

import math
from collections.abc import Callable
from dataclasses import replace

from streamdata.core.edition import Edition
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.support.errors import ConfigError
from streamdata.transforms.mixing.budgeted import Branch, Budgeted
from streamdata.transforms.mixing.cycle import Cycle
from streamdata.transforms.mixing.epoch import OneEpoch
from streamdata.transforms.mixing.multiply import Stretch
from streamdata.transforms.mixing.pace import Pace
from streamdata.transforms.mixing.weighted import Weighted, weighted_mix


def outermost_mix(root: Stage) -> Weighted | None:
    """The weighted mix that feeds the rows directly, and so can tell which step it is filling."""
    return weighted_mix(_peel(root.inputs["input"] if root.kind == "rows" else root)[1])


def for_steps(root: Stage, edition: Edition, timeline: Timeline, pace: Pace | None, *, document_rows: bool) -> Stage:
    """Passes are joined before packing. With `document_rows`, each document becomes one row."""

    def feeding_rows(stage: Stage) -> Stage:
        stage = _unstretched(stage)[0]  # nothing is left for it to be in proportion to
        if (mix := weighted_mix(stage)) is None:
            return stage
        if mix.clock and pace and (mix.options.ramp or holds_caps(mix)):
            streams: list[tuple[str, Stage, float]] = []
            tree = _branch_of(mix, "", math.inf, streams)
            names, stages, caps = zip(*streams, strict=True)
            return Budgeted(names, stages, tree, caps, mix.clock, pace, timeline)
        by_rota = edition.staggered_mixes and document_rows and mix.options.by == "documents"
        return replace(mix, tells_passes=False, by_rota=by_rota)

    return _before_rows(root, lambda stage: feeding_rows(_endless(stage, edition)))


def holds_caps(root: Stage) -> bool:
    return any(mix.options.has_caps for mix in map(weighted_mix, root.walk()) if mix)


def _branch_of(mix: Weighted, path: str, outer_cap: float, streams: list[tuple[str, Stage, float]]) -> Branch:
    """Adds the path, the stage and the cap of each input. A mix that has caps of its own is taken apart."""
    inputs: list[Branch | int] = []
    for (name, stage), own_cap in zip(mix.inputs.items(), mix.options.caps(), strict=True):
        (core, passes), cap = _unstretched(stage), min(own_cap, outer_cap)
        if holds_caps(core) and (inner := weighted_mix(core)):
            inputs.append(_branch_of(inner, f"{path}{name}/", cap * passes, streams))
        else:
            inputs.append(len(streams))
            streams.append((path + name, stage if cap == math.inf else stage.rewrite(_paced_by_fastest), cap))
    return Branch(mix, tuple(inputs))


def _paced_by_fastest(stage: Stage) -> Stage:
    """So that a cap on a mix holds for every record in it."""
    mix = weighted_mix(stage)
    return replace(mix, options=mix.options.model_copy(update={"until": None})) if mix else stage


def _unstretched(stage: Stage) -> tuple[Stage, float]:
    """What an endless stage repeats, and how many passes over that make one of its own."""
    passes = 1.0
    while stage.copies or (stage.mixes and len(stage.inputs) == 1 and not weighted_mix(stage) and holds_caps(stage)):
        passes, [stage] = passes * (stage.copies or 1), stage.inputs.values()
    return stage, passes


def for_one_epoch(root: Stage, edition: Edition) -> Stage:
    if _goes_on(root, edition):
        return _before_rows(root, lambda stage: OneEpoch(_endless(stage, edition)))
    return _finite(root, edition)


def goes_on_over_epochs(root: Stage) -> bool:
    return goes_on_over_epochs(root.inputs["input"]) if root.shapes_rows else root.name == OneEpoch.name


def restarts_a_mix(root: Stage) -> bool:
    """A weighted mix that has ended has read only the beginning of most inputs, and would read that again."""
    return any(stage.restarts_input and stage.holds_weighted_mix for stage in root.walk())


def _goes_on(stage: Stage, edition: Edition) -> bool:
    return stage.holds_weighted_mix and not edition.restarts_mixes


def _before_rows(stage: Stage, change: Callable[[Stage], Stage]) -> Stage:
    return stage.with_inputs(_before_rows(stage.inputs["input"], change)) if stage.cuts_documents else change(stage)


def _endless(stage: Stage, edition: Edition, *, may_be_empty: bool = False) -> Stage:
    """Each of the largest subtrees that hold no weighted mix cycles on its own."""
    followers, core = _peel(stage)
    if not ((mix := weighted_mix(core)) or _goes_on(core, edition)):
        return Cycle(_finite(stage, edition), may_be_empty)
    # What follows moves onto the inputs. So no shuffle blends two passes, a mix's shares hold exactly, and a schedule
    # changes them at the very step that it names.
    moved = [follower.shared_among(len(core.inputs)) for follower in followers]
    inputs = [_endless(_stack(moved, inner), edition, may_be_empty=not mix) for inner in core.inputs.values()]
    if core.copies:
        return Stretch(inputs[0], core.copies)
    core = replace(mix, endless=True, tells_passes=not edition.restarts_mixes) if mix else core
    _require_tokens(endless := core.with_inputs(*inputs))
    return endless


def _finite(root: Stage, edition: Edition) -> Stage:
    moved = root.rewrite(lambda stage: _move_down([stage], stage.inputs["input"]) if stage.tokenizes else stage)
    for stage in moved.walk():
        _require_tokens(stage)

    def without_restart(stage: Stage) -> Stage:
        """What a selection chooses from is one epoch of its input."""
        repeating = (inner for inner in stage.walk() if inner.copies or _repeats_inputs(inner))
        if stage.selects and any(_goes_on(inner, edition) for outer in repeating for inner in outer.inputs.values()):
            return stage.with_inputs(OneEpoch(_endless(stage.inputs["input"], edition)))
        return stage

    def with_cycles(stage: Stage) -> Stage:
        return stage.with_inputs(*map(Cycle, stage.inputs.values())) if _repeats_inputs(stage) else stage

    def within_selection(stage: Stage) -> Stage:
        return stage.rewrite(lambda inner: inner.as_selected()) if stage.selects and edition.settles_past else stage

    return moved.rewrite(without_restart).rewrite(with_cycles).rewrite(within_selection)


def _repeats_inputs(stage: Stage) -> bool:
    return (mix := weighted_mix(stage)) is not None and mix.repeats


def without_lone_name(stage: Stage) -> Stage:
    """Naming a lone input changes no row, so it must not change a state."""
    if not stage.mixes or len(stage.inputs) > 1 or stage.state_type is Budgeted.state_type:
        return stage
    return replace(mix, names=("input",)) if (mix := weighted_mix(stage)) else next(iter(stage.inputs.values()))


def _lacks_tokens(stage: Stage) -> bool:
    return stage.counts_tokens and stage.kind == "records"


def _require_tokens(stage: Stage) -> None:
    if _lacks_tokens(stage):
        raise ConfigError("interleave: by='tokens' needs tokens to count. Add tokenize or chat, or mix by documents.")


def _move_down(moving: list[Stage], stage: Stage) -> Stage:
    """Put tokenizing, with the record stages just before it, below every mix that counts tokens.

    Fill in the middle also goes below a mix that repeats its inputs, so that it is drawn anew for each repeat.
    """
    redraws = getattr(moving[-1], "fim", None) is not None
    if not any(_lacks_tokens(inner) or (redraws and _repeats_inputs(inner)) for inner in stage.walk()):
        return _stack(moving, stage)
    if stage.per_item or stage.thins_every_pass:
        return _move_down([stage, *moving], stage.inputs["input"])
    if stage.selects and len(moving) > 1:
        raise ConfigError(
            f"{moving[0].name} cannot follow {stage.name} after a weighted mix. Put it before {stage.name}."
        )
    return stage.with_inputs(*(_move_down(moving, inner) for inner in stage.inputs.values()))


def _peel(stage: Stage) -> tuple[list[Stage], Stage]:
    """The last stages that may move onto the inputs of a mix, and the stage before them."""
    followers: list[Stage] = []
    while stage.moves_onto_inputs:
        followers.insert(0, stage)
        stage = stage.inputs["input"]
    return followers, stage


def _stack(transforms: list[Stage], base: Stage) -> Stage:
    for transform in transforms:
        base = transform.with_inputs(base)
    return base
