"""Everything that decides a run's rows, and nothing of how they are split among ranks and workers."""

import threading
from dataclasses import dataclass, field
from functools import cached_property

from streamdata.core.chunks import Rows
from streamdata.core.dense import Dense
from streamdata.core.errors import ConfigError
from streamdata.core.lane import Lane
from streamdata.core.log import Notices
from streamdata.core.ragged import Indices
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.insertion.experiments import Declared
from streamdata.insertion.overwrite import Written, write_insertions
from streamdata.insertion.plan import Plan
from streamdata.insertion.planner import make_plan
from streamdata.runtime.program.compiling import Program, RowShape, compile
from streamdata.runtime.program.fingerprint import Facts, facts_of
from streamdata.runtime.program.length import Steps

DEFAULT_SEED = 42


@dataclass(frozen=True, eq=False)
class Run:
    root: Stage  # as the user wrote it
    given_seed: int | None = None
    length: Steps | None = None
    experiments: tuple[Declared, ...] = ()
    notices: Notices = field(default_factory=Notices, init=False)

    @property
    def seed(self) -> int:
        return DEFAULT_SEED if self.given_seed is None else self.given_seed

    @property
    def lanes(self) -> int:
        return self.length.lanes if self.length else 1

    @cached_property
    def program(self) -> Program:
        return compile(self.root, self.length)

    @property
    def timeline(self) -> Timeline:
        return self.program.timeline

    @cached_property
    def plan(self) -> Plan:
        padded = self.require_rows("inject").strategy != "concat"
        return make_plan(self.experiments, self.root, self.program.tokenizer, self.timeline, self.seed, padded=padded)

    @cached_property
    def fingerprint(self) -> Facts:
        length = self.length.model_dump(exclude={"num_steps"}) if self.length else {}
        return {"seed": self.seed} | length | facts_of(self.root, self.program)

    def require_rows(self, purpose: str) -> RowShape:
        if self.program.rows is None:
            raise ConfigError(f"{purpose} works on rows of tokens, and this stream has none. Add pack or pad.")
        return self.program.rows

    def prepare(self) -> None:
        """List, check and plan now, so that it is done once and a mistake shows before any worker starts."""
        for source in self.program.sources:
            _ = source.location.catalog
        _ = self.experiments and self.plan

    def lane(self, index: int, epoch: int = 0, stopped: threading.Event | None = None) -> Lane:
        return Lane(
            seed=self.seed,
            origins=self.program.sources,
            index=index,
            count=self.lanes,
            pass_number=epoch,
            notices=self.notices,
            stopped=stopped or threading.Event(),
        )

    def finish(self, rows: Rows, numbers: Indices) -> tuple[Dense, list[Written]]:
        """The run's rows with these numbers, padded and with their insertions."""
        dense = self.require_rows("inject").padded(rows)
        if not self.experiments:
            return dense, []
        return write_insertions(self.plan, rows, dense, self.timeline.token_of(numbers))
