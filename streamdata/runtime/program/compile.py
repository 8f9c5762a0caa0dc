"""`compile`: the tree that runs, and all that later code needs to know about it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from streamdata.continuation.accounted_source import AccountedSource, Past
from streamdata.continuation.routes import with_routes
from streamdata.core.chunks import Rows
from streamdata.core.dense import Dense
from streamdata.core.edition import Edition
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.runtime.program import rewrite as rewriting
from streamdata.runtime.program.length import Epochs, Steps, timeline_of
from streamdata.sources.source import Source
from streamdata.support.errors import ConfigError
from streamdata.tokenization.base import Tokenizer
from streamdata.transforms.mixing.mix import tokenizers_in
from streamdata.transforms.mixing.pace import Pace, Paced
from streamdata.transforms.mixing.weighted import Clock, Weighted, weighted_mix
from streamdata.transforms.rows.pack import BEST_FIT_WINDOW_ROWS, MakeRows


class RowShape(NamedTuple):
    length: int
    strategy: Literal["concat", "best_fit", "pad"]
    isolate: bool
    padding_id: int

    @property
    def rows_ahead(self) -> int:
        """How many rows' documents a lane may have drawn beyond those that it has given."""
        return BEST_FIT_WINDOW_ROWS if self.strategy == "best_fit" else 0

    @property
    def clock_units(self) -> int:
        """What a row adds to a mix's clock, which counts tokens, or documents where each is a row."""
        return 1 if self.strategy == "pad" else self.length

    def padded(self, rows: Rows) -> Dense:
        dense = Dense.of(rows, self.length, self.padding_id, isolate=self.isolate)
        if self.strategy != "pad" or not (columns := rows.pieces.columns):
            return dense
        values = {name: np.full(len(rows), None) for name in columns}
        for name, array in columns.items():
            values[name][np.diff(rows.bounds) > 0] = array  # a blank row has no record
        return replace(dense, values=values)


@dataclass(frozen=True, eq=False)
class Program:
    root: Stage
    sources: list[AccountedSource]  # by their numbers, in the order in which the user's tree has them
    tokenizer: Tokenizer | None
    rows: RowShape | None
    timeline: Timeline
    mix: Weighted | None  # in the user's tree, the one that feeds the rows directly, and so can follow a schedule
    pace: Pace | None  # at which caps are used, if there are any

    @property
    def epochs_go_on(self) -> bool:
        """Whether each epoch begins where the one before it ended."""
        return rewriting.goes_on_over_epochs(self.root)

    @cached_property
    def kept_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for stage in self.root.walk() for name in stage.keeps))

    @property
    def padding_id(self) -> int:
        return self.tokenizer.padding_id if self.tokenizer else 0


def compile(
    root: Stage,
    length: Steps | Epochs | None,
    edition: Edition,
    past_of: Callable[[str], Past],
    origin: tuple[int, int] | None,
    paced: Paced | None,
) -> Program:
    """Under `epochs` the timeline has no end yet, as that takes a count."""
    tokenizer = next(iter(tokenizers_in(root)), None)
    rows = _shape_of(root, tokenizer.padding_id if tokenizer else 0)
    timeline = timeline_of(length, rows.length if rows else 1, origin)
    mix = rewriting.outermost_mix(root) if isinstance(length, Steps) else None
    _require_steps_for_schedules(root, mix, edition)
    pace, has_caps = None, rewriting.holds_caps(root)
    if mix:
        root = _with_clock(root, mix, clock_of(mix, rows, timeline))
        end = timeline.lane_share(timeline.end_step or 0, rows.clock_units if rows else 1)
        pace = paced.pace.bent_at(paced.done, end) if paced else Pace.up_to(end)
    root = _numbered(root, past_of)
    if isinstance(length, Steps):
        root = rewriting.for_steps(root, edition, timeline, pace, document_rows=rows is None or rows.strategy == "pad")
    else:
        root = rewriting.for_one_epoch(root, edition)
    _require_nothing_left_undone(root, edition)
    root = with_routes(root.rewrite(rewriting.without_lone_name))
    sources = [stage for stage in root.walk() if isinstance(stage, AccountedSource)]
    return Program(root, sources, tokenizer, rows, timeline, mix, pace if has_caps else None)


def _require_steps_for_schedules(root: Stage, outermost: Weighted | None, edition: Edition) -> None:
    for mix in filter(None, map(weighted_mix, root.walk())):
        if mix is not outermost and len(mix.options.phases()) > 1:
            raise ConfigError(
                "interleave: a weight schedule needs steps (in YAML, training.num_steps), and belongs on the outermost "
                "mix, with no take, sample or multiply after it."
            )
        if edition.restarts_mixes and (mix.options.has_caps or mix.options.ramp):
            raise ConfigError(
                f"interleave: edition {edition.number} has no max_passes or ramp. Remove the stream's edition, and go "
                "on from a state of that edition with continue_from."
            )


def _require_nothing_left_undone(rewritten: Stage, edition: Edition) -> None:
    if rewriting.restarts_a_mix(rewritten) and not edition.restarts_mixes:
        raise ConfigError(
            "A weighted mix would start over, and repeat its first records. Put take or multiply on its inputs."
        )
    if rewriting.holds_caps(rewritten):
        raise ConfigError(
            "interleave: max_passes spreads an input over the length of the run, so it needs steps (in YAML, "
            "training.num_steps or num_tokens). Every mix around it needs weights, and no take or sample may follow "
            "it, nor multiply the outermost mix. To have each record a fixed number of times, use multiply and epochs."
        )


def sources_in(root: Stage) -> list[Source]:
    return [stage for stage in _numbered(root, lambda _: Past()).walk() if isinstance(stage, Source)]


def _shape_of(root: Stage, padding_id: int) -> RowShape | None:
    if not isinstance(root, MakeRows):
        return None
    return RowShape(root.length, root.strategy, getattr(root.options, "isolate", False), padding_id)


def clock_of(mix: Weighted, rows: RowShape | None, timeline: Timeline) -> Clock:
    in_tokens = rows is not None and rows.strategy != "pad"
    starts = [timeline.lane_share(step, rows.clock_units if rows else 1) for step, _ in mix.options.phases()]
    return Clock("tokens" if in_tokens else "documents", starts)


def _with_clock(stage: Stage, mix: Weighted, clock: Clock) -> Stage:
    if stage is mix:
        return replace(mix, clock=clock)
    return stage.with_inputs(_with_clock(stage.inputs["input"], mix, clock))


def _numbered(root: Stage, past_of: Callable[[str], Past]) -> Stage:
    """Give each source its number, and its name in the mix; the whole path of names where two would be alike."""

    def paths(stage: Stage, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if isinstance(stage, Source):
            yield above or (stage.label,)
        for name, inner in stage.inputs.items():
            yield from paths(inner, (*above, name) if stage.mixes else above)

    all_paths, numbers = list(paths(root, ())), count()
    uses = Counter(path[-1] for path in all_paths)
    labels = [path[-1] if uses[path[-1]] == 1 else "/".join(path) for path in all_paths]

    def accounted(stage: Stage) -> Stage:
        if not isinstance(stage, Source):
            return stage
        label = labels[number := next(numbers)]
        return AccountedSource.of(stage, number, label, past_of(label)._replace(names=tuple(labels)))

    return root.rewrite(accounted)
