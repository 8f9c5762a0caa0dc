"""Everything that decides a run's rows, and nothing of how they are split among ranks and workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from streamdata.core.chunks import Rows
from streamdata.core.dense import Dense
from streamdata.core.ragged import Indices
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.insertion.orders import RunOrders
from streamdata.insertion.overwrite import Written, write_insertions
from streamdata.insertion.plan import Plan
from streamdata.insertion.planner import make_plan
from streamdata.runtime.program.length import Epochs
from streamdata.runtime.rehearsal.census import Census, take_census
from streamdata.runtime.setup import Setup
from streamdata.support.errors import ConfigError, DataError


@dataclass(frozen=True, eq=False)
class Run(Setup):
    """A setup with what follows from running its lanes: the length of its epochs, and its insertions' places."""

    def of_tree(self, root: Stage) -> "Run":
        """Other stages, with nothing of this run but its seed and its edition."""
        return Run(root, self.given_seed, given_edition=self.edition.number, holdout_rule=self.edition.holdout)

    @cached_property
    def census(self) -> Census:
        assert isinstance(self.length, Epochs)
        return take_census(self, self.length)

    @property
    def timeline(self) -> Timeline:
        """Under `epochs`, asking for it starts the count."""
        return self.census.timeline if isinstance(self.length, Epochs) else self.program.timeline

    @property
    def earlier_orders(self) -> Sequence[RunOrders]:
        return self.continued.inherited.orders if self.continued and self.edition.settles_past else ()

    @cached_property
    def plan(self) -> Plan:
        self._require_no_obstacle()
        padded, tokenizer = self.require_rows("inject").strategy != "concat", self.program.tokenizer
        return make_plan(
            self.experiments, self.root, tokenizer, self.timeline, self.seed, self.earlier_orders, padded=padded
        )

    def prepare(self) -> None:
        """List, count and plan now, so that it is done once and a mistake shows before any worker starts."""
        self.list_files()
        _ = self.timeline, self.experiments and self.plan

    def prepare_unless_resumed(self) -> None:
        """Leaves for the first batch what a state that is loaded may make needless, with its edition and its past."""
        if self.obstacle:
            return
        self.list_files()
        unnamed = self.given_edition is None
        if unnamed and isinstance(self.length, Epochs) and self.length.bookmarks:
            return  # they may hold the count of another edition
        doubtful = self.continued or self.root.holds_weighted_mix or self.root.has("holdout") or self.root.has("chat")
        with suppress(*(ConfigError, DataError) if unnamed and doubtful else ()):  # which may be this edition's alone
            self.prepare()

    def finish(self, rows: Rows, numbers: Indices) -> tuple[Dense, list[Written]]:
        """The run's rows with these numbers, padded and with their insertions."""
        dense = self.require_rows("inject").padded(rows)
        if not self.experiments:
            return dense, []
        return write_insertions(self.plan, rows, dense, self.timeline.token_of(numbers))
