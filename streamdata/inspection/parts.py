"""A run taken apart at its mixes, so that a small source can be looked at without reading the large ones."""

from collections.abc import Iterator
from typing import NamedTuple

from streamdata.core.stage import Stage
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.sources.source import Source
from streamdata.transforms.mixing.interleave import Interleave
from streamdata.transforms.mixing.shuffle import Shuffle
from streamdata.transforms.mixing.weighted import Weighted


class Part(NamedTuple):
    """A source, or some that only make sense together, with every later stage but `shuffle`."""

    tree: Stage
    sources: range  # their numbers in the run


def is_indivisible(stage: Stage, run: Run) -> bool:
    """What a selection holds of one source, or a weighted mix that ends, depends on the other sources."""
    return not stage.inputs or stage.selects or (isinstance(stage, Weighted) and not isinstance(run.length, Steps))


def count_sources(tree: Stage) -> int:
    return sum(isinstance(stage, Source) for stage in tree.walk())


def parts_of(run: Run, tree: Stage) -> Iterator[Part]:
    """`tree` is the run's, or that without its last stages."""

    def split(stage: Stage) -> Iterator[Stage]:
        if is_indivisible(stage, run):
            yield stage
            return
        for inner in stage.inputs.values():
            for part in split(inner):
                yield part if isinstance(stage, Interleave | Shuffle) else stage.with_inputs(part)

    stop = 0
    for part in split(tree):
        yield Part(part, range(stop, stop := stop + count_sources(part)))
