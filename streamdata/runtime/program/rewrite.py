"""From the tree that the user wrote to the tree that runs."""

from collections.abc import Callable
from dataclasses import replace

from streamdata.core.edition import Edition
from streamdata.core.stage import PerItem, Stage, Transform
from streamdata.support.errors import ConfigError
from streamdata.transforms.mixing.cycle import Cycle
from streamdata.transforms.mixing.epoch import OneEpoch
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.multiply import Multiply, Stretch
from streamdata.transforms.mixing.shuffle import Shuffle
from streamdata.transforms.mixing.take import Take
from streamdata.transforms.mixing.weighted import Weighted
from streamdata.transforms.rows.fit import Fit
from streamdata.transforms.rows.pack import MakeRows
from streamdata.transforms.tokens.tokenize import Encode


def outermost_mix(root: Stage) -> Weighted | None:
    """The weighted mix that feeds the rows directly, and so can tell which step it is filling."""
    core = _peel(root.input if isinstance(root, MakeRows) else root)[1]
    return core if isinstance(core, Weighted) else None


def for_steps(root: Stage, edition: Edition, *, document_rows: bool) -> Stage:
    """Passes are joined before packing. With `document_rows`, each document becomes one row."""

    def feeding_rows(stage: Stage) -> Stage:
        if isinstance(stage, Stretch):  # nothing is left for it to be in proportion to
            return feeding_rows(stage.input)
        if not isinstance(stage, Weighted):
            return stage
        by_rota = edition.staggered_mixes and document_rows and stage.options.by == "documents"
        return replace(stage, tells_passes=False, by_rota=by_rota)

    return _before_rows(root, lambda stage: feeding_rows(_endless(stage, edition)))


def for_one_epoch(root: Stage, edition: Edition) -> Stage:
    if _goes_on(root, edition):
        return _before_rows(root, lambda stage: OneEpoch(_endless(stage, edition)))
    return _finite(root, edition)


def goes_on_over_epochs(root: Stage) -> bool:
    return goes_on_over_epochs(root.input) if isinstance(root, MakeRows | Fit) else isinstance(root, OneEpoch)


def check_no_restart(root: Stage, edition: Edition) -> None:
    """A weighted mix that has ended has read only the beginning of most inputs, and would read that again."""
    if any(isinstance(stage, Cycle | Multiply) and _goes_on(stage.input, edition) for stage in root.walk()):
        raise ConfigError(
            "A weighted mix would start over, and repeat its first records. Put take or multiply on its inputs."
        )


def _goes_on(stage: Stage, edition: Edition) -> bool:
    return stage.holds_weighted_mix and not edition.restarts_mixes


def _before_rows(stage: Stage, change: Callable[[Stage], Stage]) -> Stage:
    if isinstance(stage, MakeRows) or (isinstance(stage, Fit) and stage.overflow == "split"):
        return stage.with_inputs(_before_rows(stage.input, change))
    return change(stage)


def _endless(stage: Stage, edition: Edition, *, may_be_empty: bool = False) -> Stage:
    """Each of the largest subtrees that hold no weighted mix cycles on its own."""
    followers, core = _peel(stage)
    if not (isinstance(core, Weighted) or _goes_on(core, edition)):
        return Cycle(_finite(stage, edition), may_be_empty)
    # What follows moves onto the inputs. So no shuffle blends two passes, a mix's shares hold exactly, and a schedule
    # changes them at the very step that it names.
    moved = [replace(s, parts=s.parts * len(core.inputs)) if isinstance(s, Shuffle) else s for s in followers]
    optional = not isinstance(core, Weighted)
    inputs = [_endless(_stack(moved, inner), edition, may_be_empty=optional) for inner in core.inputs.values()]
    if isinstance(core, Multiply):
        return Stretch(inputs[0], core.k)
    if isinstance(core, Weighted):
        core = replace(core, endless=True, tells_passes=not edition.restarts_mixes)
    _require_tokens(mix := core.with_inputs(*inputs))
    return mix


def _finite(root: Stage, edition: Edition) -> Stage:
    moved = root.rewrite(lambda stage: _move_down([stage], stage.input) if isinstance(stage, Encode) else stage)
    for stage in moved.walk():
        _require_tokens(stage)

    def without_restart(stage: Stage) -> Stage:
        """What a selection chooses from is one epoch of its input."""
        repeating = (s for s in stage.walk() if isinstance(s, Multiply) or (isinstance(s, Weighted) and s.repeats))
        if isinstance(stage, Take) and any(_goes_on(inner, edition) for s in repeating for inner in s.inputs.values()):
            return stage.with_inputs(OneEpoch(_endless(stage.input, edition)))
        return stage

    def within_selection(stage: Stage) -> Stage:
        if not isinstance(stage, Take) or not edition.settles_past:
            return stage
        return stage.rewrite(lambda s: replace(s, in_selection=True) if isinstance(s, Cycle) else s)

    cycling = moved.rewrite(without_restart).rewrite(
        lambda s: s.with_inputs(*map(Cycle, s.streams)) if isinstance(s, Weighted) and s.repeats else s
    )
    return cycling.rewrite(within_selection)


def without_lone_name(stage: Stage) -> Stage:
    """Naming a lone input changes no row, so it must not change a state."""
    if not isinstance(stage, Interleave) or len(stage.names) > 1:
        return stage
    return replace(stage, names=("input",)) if isinstance(stage, Weighted) else stage.streams[0]


def mixes_text_by_tokens(stage: Stage) -> bool:
    return isinstance(stage, Weighted) and stage.options.by == "tokens" and stage.kind == "records"


def _require_tokens(stage: Stage) -> None:
    if mixes_text_by_tokens(stage):
        raise ConfigError("interleave: by='tokens' needs tokens to count. Add tokenize or chat, or mix by documents.")


def _move_down(moving: list[Transform], stage: Stage) -> Stage:
    """Put tokenizing, with the record stages just before it, below every mix that counts tokens.

    Fill in the middle also goes below a mix that repeats its inputs, so that it is drawn anew for each repeat.
    """
    redraws = getattr(moving[-1], "fim", None) is not None
    if not any(mixes_text_by_tokens(s) or (redraws and isinstance(s, Weighted) and s.repeats) for s in stage.walk()):
        return _stack(moving, stage)
    if isinstance(stage, PerItem):
        return _move_down([stage, *moving], stage.input)
    if isinstance(stage, Take) and len(moving) > 1:
        raise ConfigError(
            f"{moving[0].name} cannot follow {stage.name} after a weighted mix. Put it before {stage.name}."
        )
    return stage.with_inputs(*(_move_down(moving, inner) for inner in stage.inputs.values()))


def _peel(stage: Stage) -> tuple[list[Transform], Stage]:
    followers: list[Transform] = []
    while isinstance(stage, PerItem | Shuffle):
        followers.insert(0, stage)
        stage = stage.input
    return followers, stage


def _stack(transforms: list[Transform], base: Stage) -> Stage:
    for transform in transforms:
        base = transform.with_inputs(base)
    return base
