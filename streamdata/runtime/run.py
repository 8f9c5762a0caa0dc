"""Everything that decides a run's rows, and nothing of how they are split among ranks and workers."""

import json
import os
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from streamdata.core.chunks import Rows
from streamdata.core.dense import Dense
from streamdata.core.errors import ConfigError
from streamdata.core.keyed import make_key
from streamdata.core.lane import Flag, Lane
from streamdata.core.log import Notices, launched_as, logger, warn
from streamdata.core.ragged import Indices
from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.insertion.experiments import Declared
from streamdata.insertion.overwrite import Written, write_insertions
from streamdata.insertion.plan import Plan
from streamdata.insertion.planner import make_plan
from streamdata.runtime.continuation import Continuation, in_words, warnings_in
from streamdata.runtime.program.compiling import Program, RowShape, clock_of, compile
from streamdata.runtime.program.fingerprint import Facts, facts_of
from streamdata.runtime.program.length import Epochs, Steps
from streamdata.runtime.rehearsal.bookmarks import Bookmarks
from streamdata.runtime.rehearsal.counting import Census, take_census
from streamdata.sources.listing import absolute

DEFAULT_SEED = 42


@dataclass(frozen=True, eq=False)
class Run:
    root: Stage  # as the user wrote it
    given_seed: int | None = None
    length: Steps | Epochs | None = None
    experiments: tuple[Declared, ...] = ()
    continued: Continuation | None = None
    notices: Notices = field(default_factory=Notices, init=False)

    @property
    def seed(self) -> int:
        return DEFAULT_SEED if self.given_seed is None else self.given_seed

    @property
    def lanes(self) -> int:
        return self.length.lanes if self.length else 1

    @cached_property
    def program(self) -> Program:
        return compile(self.root, self.length, self.continued.histories if self.continued else None)

    @cached_property
    def census(self) -> Census:
        assert isinstance(self.length, Epochs)
        return take_census(self, self.length)

    @property
    def timeline(self) -> Timeline:
        """Under `epochs`, asking for it starts the count."""
        return self.census.timeline if isinstance(self.length, Epochs) else self.program.timeline

    @cached_property
    def plan(self) -> Plan:
        padded = self.require_rows("inject").strategy != "concat"
        return make_plan(self.experiments, self.root, self.program.tokenizer, self.timeline, self.seed, padded=padded)

    @cached_property
    def fingerprint(self) -> Facts:
        known = [source.listing.known for source in self.program.sources if source.history]
        continues = {"continue_from": f"{make_key(self.continued.digest, known):016x}"} if self.continued else {}
        length = self.length.deciding() if self.length else {}
        return {"seed": self.seed} | length | continues | facts_of(self.root, self.program)

    @cached_property
    def stream_key(self) -> str:
        """Names all that decides the lanes' rows, which is less than decides the run's."""
        program, facts = self.program, {k: v for k, v in self.fingerprint.items() if k not in {"step_offset", "tail"}}
        weights = program.mix and (program.mix.options.phases(), clock_of(program.mix, program.rows, program.timeline))
        return xxhash.xxh3_64_hexdigest(json.dumps([facts, weights, type(self.length).__name__]).encode())

    @cached_property
    def bookmarks(self) -> Bookmarks:
        given = self.length and self.length.bookmarks
        folder = absolute(os.fspath(given)) if given else None
        # A folder in the bucket of a source is reached as that source is.
        beside = (
            one for one in self.program.sources if str(one.location).split("/")[:3] == (folder or "").split("/")[:3]
        )
        options = next((source.options.storage_options for source in beside), {}) if "://" in (folder or "") else {}
        return Bookmarks(folder, options, self.stream_key, self.lanes)

    @cached_property
    def levels_left_over(self) -> int:
        return max((source.history.depth for source in self.program.sources if source.history), default=0)

    @cached_property
    def carried_over(self) -> dict[str, Any] | None:
        """What the run takes over from the state that it continues. Asking for it says so in the log."""
        if self.continued is None:
            return None
        report = self.continued.report(self.program.sources)
        if launched_as()[0] == 0:
            logger.info(f"Continuing from step {self.program.timeline.first_step}. {'; '.join(in_words(report))}.")
        for warning in warnings_in(report):
            warn(warning)
        return report

    def require_rows(self, purpose: str) -> RowShape:
        if self.program.rows is None:
            raise ConfigError(f"{purpose} works on rows of tokens, and this stream has none. Add pack or pad.")
        return self.program.rows

    def list_files(self) -> None:
        for source in self.program.sources:
            _ = source.location.catalog
        _ = self.carried_over

    def prepare(self) -> None:
        """List, count and plan now, so that it is done once and a mistake shows before any worker starts."""
        self.list_files()
        _ = self.timeline, self.experiments and self.plan

    def lane(self, index: int, epoch: int = 0, stopped: Flag | None = None) -> Lane:
        return Lane(
            seed=self.seed,
            origins=self.program.sources,
            index=index,
            count=self.lanes,
            pass_number=epoch + (self.continued.first_pass if self.continued else 0),
            level=epoch if isinstance(self.length, Epochs) else 0,
            levels_left_over=self.levels_left_over,
            notices=self.notices,
            stopped=stopped or threading.Event(),
        )

    def finish(self, rows: Rows, numbers: Indices) -> tuple[Dense, list[Written]]:
        """The run's rows with these numbers, padded and with their insertions."""
        dense = self.require_rows("inject").padded(rows)
        if not self.experiments:
            return dense, []
        return write_insertions(self.plan, rows, dense, self.timeline.token_of(numbers))
