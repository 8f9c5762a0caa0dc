"""Everything that decides a run's rows, and nothing of how they are split among ranks and workers."""

import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import Field

from streamdata.core.chunks import Rows
from streamdata.core.cursor import Cursor
from streamdata.core.dense import Dense
from streamdata.core.errors import ConfigError
from streamdata.core.lane import Lane
from streamdata.core.log import Notices
from streamdata.core.options import Options
from streamdata.core.ragged import Indices
from streamdata.core.stage import Stage, State
from streamdata.insertion.contents import Declared
from streamdata.insertion.overwrite import Written, write_insertions
from streamdata.insertion.plan import Geometry, Plan
from streamdata.insertion.planner import make_plan
from streamdata.runtime import rewriting
from streamdata.sources.source import Source
from streamdata.tokenization.base import Tokenizer
from streamdata.transforms.interleave import Interleave
from streamdata.transforms.mixes import tokenizers_in
from streamdata.transforms.pack import MakeRows, Pad
from streamdata.transforms.weighted import Clock, Weighted

DEFAULT_SEED = 42


class Steps(Options):
    num_steps: int = Field(ge=1)
    global_batch_size: int = Field(ge=1, description="Rows in a step, over all ranks and accumulation.")
    lanes: int = Field(8, ge=1, le=65536, description="Independent copies of the pipeline. It decides the row order.")
    step_offset: int = Field(0, ge=0, description="The number of the first step. It skips no data.")

    @property
    def rows(self) -> int:
        return self.num_steps * self.global_batch_size


@dataclass(frozen=True, eq=False)
class Run:
    root: Stage
    given_seed: int | None = None
    steps: Steps | None = None
    experiments: tuple[Declared, ...] = ()
    notices: Notices = field(default_factory=Notices, init=False)

    @property
    def seed(self) -> int:
        return DEFAULT_SEED if self.given_seed is None else self.given_seed

    @property
    def lanes(self) -> int:
        return self.steps.lanes if self.steps else 1

    @property
    def first_row(self) -> int:
        """The absolute number of the run's row 0."""
        return self.steps.step_offset * self.steps.global_batch_size if self.steps else 0

    @property
    def packing(self) -> MakeRows | None:
        return self.root if isinstance(self.root, MakeRows) else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return next(iter(tokenizers_in(self.root)), None)

    @property
    def padding_id(self) -> int:
        return self.tokenizer.padding_id if self.tokenizer else 0

    @cached_property
    def described(self) -> Stage:
        """The user's tree, with its sources numbered and its outermost mix told how to count steps."""
        root = rewriting.number_sources(self.root)
        mix = rewriting.outermost_mix(root) if self.steps else None
        for stage in root.walk():
            if isinstance(stage, Weighted) and stage is not mix and len(stage.options.phases()) > 1:
                raise ConfigError(
                    "interleave: a weight schedule needs steps (in YAML, training), and belongs on the outermost "
                    "mix, with no take, sample or multiply after it."
                )
        if mix is None or self.steps is None:
            return root
        clock = Clock("documents", self.steps.global_batch_size, self.steps.step_offset)
        if self.packing and not isinstance(self.packing, Pad):
            clock = Clock("tokens", clock.per_step * self.packing.length, clock.first_step)
        return _with_clock(root, mix, clock)

    @cached_property
    def executable(self) -> Stage:
        return rewriting.endless(self.described) if self.steps else rewriting.finite(self.described)

    @cached_property
    def sources(self) -> list[Source]:
        return [stage for stage in self.described.walk() if isinstance(stage, Source)]

    @cached_property
    def geometry(self) -> Geometry:
        if self.packing is None:
            raise ConfigError("inject places tokens in rows, and this stream has none. Add pack or pad.")
        length = self.packing.length
        if self.steps is None:
            return Geometry(length)
        start = self.first_row * length
        return Geometry(length, self.steps.global_batch_size * length, start, start + self.steps.rows * length)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.experiments, self.tokenizer, self.geometry, self.seed)

    def prepare(self) -> None:
        """List, check and plan now, so that it is done once and a mistake shows before any worker starts."""
        for source in self.sources:
            _ = source.location.catalog
        _ = self.executable, self.experiments and self.plan

    def open(self, lane: int, epoch: int, state: State = None, stopped: threading.Event | None = None) -> Cursor:
        surroundings = Lane(
            seed=self.seed,
            origins=self.sources,
            index=lane,
            count=self.lanes,
            lap=epoch,
            notices=self.notices,
            stopped=stopped or threading.Event(),
        )
        return Cursor(self.executable, surroundings, state)

    def padded(self, rows: Rows) -> Dense:
        assert self.packing is not None
        return Dense.of(rows, self.packing.length, self.padding_id, isolate=self.packing.isolate)

    def warn_of_insertions_from(self, rows: int) -> None:
        """A stream without steps learns its length only at its end."""
        if lost := self.plan.count_reaching_past(end := rows * self.geometry.row_length):
            self.notices.warn(f"The stream ends at token {end}, so {lost} insertion(s) will never be trained on whole.")

    def finish(self, rows: Rows, numbers: Indices) -> tuple[Dense, list[Written]]:
        """The run's rows with these numbers, padded and with their insertions."""
        if not self.experiments:
            return self.padded(rows), []
        starts = (self.first_row + numbers) * self.geometry.row_length
        return write_insertions(self.plan, rows, self.padded(rows), starts)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What a saved state must share with this run, under names that can be shown where it does not."""
        facts: dict[str, Any] = {"seed": self.seed}
        if self.steps:
            facts |= self.steps.model_dump(include={"global_batch_size", "lanes", "step_offset"})

        def describe(stage: Stage) -> str:
            """Adds the stage's facts, and returns the name of the branch that it is on."""
            branches = [describe(inner) for inner in stage.inputs]
            branch = stage.label if isinstance(stage, Source) and len(self.sources) > 1 else "".join(branches[:1])
            if isinstance(stage, Interleave):
                if len(branches) == 1:
                    return branch
                branch = f"mix of {', '.join(stage.names)}"
            prefix = f"{branch}: " if branch else ""
            seen[prefix, stage.name] += 1
            name = stage.name + (f" #{seen[prefix, stage.name]}" if seen[prefix, stage.name] > 1 else "")
            facts[f"{prefix}stages"] = f"{facts.get(f'{prefix}stages', '')} {stage.name}".strip()
            facts.update({f"{prefix}{name}.{key}": value for key, value in stage.settings().items()})
            return branch

        seen: Counter[tuple[str, str]] = Counter()
        describe(self.described)
        return facts

    def at_commits(self, commits: dict[str, dict[str, str]]) -> "Run":
        """This run with each Hub source at the commits given under its label."""
        moved = {id(s.location): s.location.at_commits(commits.get(s.label, {})) for s in self.sources}
        if all(moved[id(source.location)] is source.location for source in self.sources):
            return self
        root = self.root.rewrite(lambda s: replace(s, location=moved[id(s.location)]) if isinstance(s, Source) else s)
        return replace(self, root=root)


def _with_clock(stage: Stage, mix: Weighted, clock: Clock) -> Stage:
    return replace(mix, clock=clock) if stage is mix else stage.with_inputs((_with_clock(stage.inputs[0], mix, clock),))
