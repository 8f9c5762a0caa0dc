"""From the tree that the user wrote to the tree that runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from streamdata.core.errors import ConfigError
from streamdata.core.stage import PerItem, Stage, Transform
from streamdata.sources.source import Source
from streamdata.transforms.cycle import Cycle
from streamdata.transforms.fit import Fit
from streamdata.transforms.holdout import Holdout
from streamdata.transforms.interleave import Interleave
from streamdata.transforms.multiply import Multiply
from streamdata.transforms.pack import MakeRows
from streamdata.transforms.shuffle import Shuffle
from streamdata.transforms.take import Take
from streamdata.transforms.tokenize import Encode
from streamdata.transforms.weighted import Weighted


def number_sources(root: Stage) -> Stage:
    """Give each source its number, and its name in the mix; the whole path of names where two would be alike."""

    def paths(stage: Stage, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if isinstance(stage, Source):
            yield above or (stage.label,)
        for index, inner in enumerate(stage.inputs):
            yield from paths(inner, (*above, stage.names[index]) if isinstance(stage, Interleave) else above)

    found, numbers = list(paths(root, ())), count()
    uses = Counter(path[-1] for path in found)
    labels = [path[-1] if uses[path[-1]] == 1 else "/".join(path) for path in found]
    return root.rewrite(
        lambda stage: (
            replace(stage, number=(n := next(numbers)), label=labels[n]) if isinstance(stage, Source) else stage
        )
    )


def outermost_mix(root: Stage) -> Weighted | None:
    """The weighted mix that feeds the rows directly, and so can tell which step it is filling."""
    core = _peel(root.input if isinstance(root, MakeRows) else root)[1]
    return core if isinstance(core, Weighted) else None


def endless(stage: Stage) -> Stage:
    """Join epochs before packing. In a weighted mix each input cycles on its own."""
    if isinstance(stage, MakeRows) or (isinstance(stage, Fit) and stage.overflow == "split"):
        return stage.with_inputs((endless(stage.input),))
    followers, core = _peel(stage)
    if not isinstance(core, Weighted):
        return Cycle(finite(stage))
    # What follows the mix moves onto its inputs. The mix then feeds the rows with nothing in between, so its shares
    # hold exactly, and a schedule changes them at the very step that it names.
    moved = [replace(s, parts=s.parts * len(core.inputs)) if isinstance(s, Shuffle) else s for s in followers]
    mix = replace(core, streams=tuple(endless(_stack(moved, inner)) for inner in core.inputs), endless=True)
    _require_tokens(mix)
    return mix


def finite(root: Stage) -> Stage:
    moved = root.rewrite(lambda stage: _move_down([stage], stage.input) if isinstance(stage, Encode) else stage)
    for stage in moved.walk():
        _require_tokens(stage)
    return moved


def mixes_text_by_tokens(stage: Stage) -> bool:
    return isinstance(stage, Weighted) and stage.options.by == "tokens" and stage.kind == "records"


def _require_tokens(stage: Stage) -> None:
    if mixes_text_by_tokens(stage):
        raise ConfigError("interleave: by='tokens' needs tokens to count. Add tokenize or chat, or mix by documents.")


def _move_down(moving: list[Transform], stage: Stage) -> Stage:
    """Put tokenizing, with the record stages just before it, below every mix that counts tokens."""
    if not any(map(mixes_text_by_tokens, stage.walk())):
        return _stack(moving, stage)
    if isinstance(stage, PerItem):
        return _move_down([stage, *moving], stage.input)
    if isinstance(stage, Take) and len(moving) > 1:
        raise ConfigError(
            f"{moving[0].name} cannot follow {stage.name} after a mix by tokens. Put it before {stage.name}."
        )
    return stage.with_inputs(tuple(_move_down(moving, inner) for inner in stage.inputs))


def _peel(stage: Stage) -> tuple[list[Transform], Stage]:
    followers: list[Transform] = []
    while isinstance(stage, PerItem | Shuffle):
        followers.insert(0, stage)
        stage = stage.input
    return followers, stage


def _stack(transforms: list[Transform], base: Stage) -> Stage:
    for transform in transforms:
        base = transform.with_inputs((base,))
    return base


def withheld(stage: Stage, below_holdout: bool = False) -> Stage | None:
    """The tree of the records that `holdout` keeps back, each once; None if nothing here is withheld."""
    if isinstance(stage, Source):
        return stage if below_holdout else None
    inputs = [withheld(inner, below_holdout or isinstance(stage, Holdout)) for inner in stage.inputs]
    kept = tuple(inner for inner in inputs if inner is not None)
    if not kept or isinstance(stage, Multiply):
        return kept[0] if kept else None
    if isinstance(stage, Interleave):
        return Interleave(tuple(name for name, inner in zip(stage.names, inputs, strict=True) if inner), kept)
    return (replace(stage, withheld=True) if isinstance(stage, Holdout) else stage).with_inputs(kept)
