"""What the user has asked for, compiled: enough to run any lane, before anything is counted or planned."""

import os
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from streamdata.continuation.accounted_source import Past
from streamdata.continuation.inherited import Continuation
from streamdata.continuation.report import in_words, report_on, warnings_in
from streamdata.core.edition import EDITIONS, FIRST, PRESENT, Edition, HoldoutRule
from streamdata.core.keyed import make_key
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.insertion.experiments import Declared
from streamdata.runtime.bookmarks import Bookmarks
from streamdata.runtime.program.compile import Program, RowShape, compile
from streamdata.runtime.program.fingerprint import Facts, as_in_format_2, facts_of
from streamdata.runtime.program.keys import settings_key, stamped_key
from streamdata.runtime.program.length import Epochs, Steps
from streamdata.sources.listing import absolute
from streamdata.support.errors import ConfigError, StreamDataError
from streamdata.support.log import Notices, launched_as, logger, warn
from streamdata.support.threads import Flag
from streamdata.transforms.mixing.pace import Paced
from streamdata.transforms.records.function_identity import OLD_CODE_KEY
from streamdata.transforms.records.holdout import leak_in

DEFAULT_SEED = 42

RulesResumed = list[HoldoutRule]  # of the states that were loaded into a stream, or into one that was made from it


@dataclass(frozen=True, eq=False)
class Setup:
    root: Stage  # as the user wrote it
    given_seed: int | None = None
    length: Steps | Epochs | None = None
    experiments: tuple[Declared, ...] = ()
    continued: Continuation | None = None
    unread: StreamDataError | None = None  # why the state that it is to continue could not be read
    given_edition: int | None = None
    adopted_edition: int | None = None  # from a state or an audit
    paced: Paced | None = None  # from a state
    holdout_rule: HoldoutRule | None = None  # where that is another run's
    rules_resumed: tuple[RulesResumed, ...] = field(default_factory=lambda: ([],))  # its own last, after its makers'
    judges: RulesResumed | None = None  # those of the stream whose withheld records it gives
    notices: Notices = field(default_factory=Notices, init=False)

    @property
    def seed(self) -> int:
        return DEFAULT_SEED if self.given_seed is None else self.given_seed

    @property
    def lanes(self) -> int:
        return self.length.lanes if self.length else 1

    @cached_property
    def edition(self) -> Edition:
        edition = EDITIONS[self.given_edition or self.adopted_edition or PRESENT.number]
        inherited = self.continued.inherited.holdout if self.continued and edition.settles_past else None
        return edition._replace(holdout=self.holdout_rule or inherited or edition.holdout)

    @cached_property
    def tree(self) -> Stage:
        """The user's, with the edition's values filled in."""
        return self.root.rewrite(lambda stage: stage.in_edition(self.edition))

    @property
    def validates(self) -> bool:
        return self.judges is not None

    def up_to_date(self) -> Self:
        """A validation stream withholds by the rule of a state that its training stream has since been given."""
        stale = self.judges and self.judges[-1] != self.edition.holdout
        return replace(self, holdout_rule=self.judges[-1]) if self.judges and stale else self

    @cached_property
    def program(self) -> Program:
        continued, edition = self.continued, self.edition
        past_of = partial(continued.past_of, edition) if continued else lambda _: Past()
        origin = continued.inherited.origin if continued and edition.settles_past and self.root.kind == "rows" else None
        return compile(self.tree, self.length, edition, past_of, origin, self.paced)

    @cached_property
    def obstacle(self) -> StreamDataError | None:
        """Why the run cannot start from its beginning. A loaded state, with its edition and its past, may clear it."""
        if self.unread or not self.continued:
            return self.unread or leak_in(self.tree)
        inserts = bool(self.experiments)
        return leak_in(self.tree) or self.continued.obstacle(self.edition, self.program.sources, inserts=inserts)

    @cached_property
    def fingerprint(self) -> Facts:
        facts: Facts = {"seed": self.seed} | (self.length.deciding() if self.length else {})
        if continued := self.continued:
            known = [bequest.known.tolist() for source in self.program.sources for bequest in source.bequests]
            facts["continue_from"] = (
                continued.digest if continued.adopted else f"{make_key(continued.digest, known):016x}"
            )
        if self.edition.holdout != EDITIONS[self.edition.number].holdout and self.root.has("holdout"):
            facts["holdout's rule"] = self.edition.holdout
        return {"edition": self.edition.number} | facts | facts_of(self.tree, self.program)

    @property
    def saved_fingerprint(self) -> Facts:
        return {key: value for key, value in self.fingerprint.items() if not key.endswith(OLD_CODE_KEY)}

    @cached_property
    def stream_key(self) -> str:
        """Names all that decides the lanes' rows, which is less than decides the run's."""
        return settings_key(self.program, self.saved_fingerprint, self.length)

    @cached_property
    def bookmarks(self) -> Bookmarks:
        if not (given := self.length and self.length.bookmarks):
            return Bookmarks(None, {}, [""], self.lanes)
        folder = absolute(os.fspath(given))
        # A folder in the bucket of a source is reached as that source is.
        beside = (
            source for source in self.program.sources if str(source.location).split("/")[:3] == folder.split("/")[:3]
        )
        options = next((source.options.storage_options for source in beside), {}) if "://" in folder else {}
        names = [stamped_key(self.program, self.stream_key)]
        if self.edition == FIRST:
            names.append(settings_key(self.program, as_in_format_2(self.fingerprint), self.length))
        return Bookmarks(folder, options, names, self.lanes)

    @cached_property
    def levels_left_over(self) -> int:
        return max((source.leftovers.depth for source in self.program.sources if source.leftovers), default=0)

    @cached_property
    def carried_over(self) -> dict[str, Any] | None:
        """What the run takes over from the state that it continues. Asking for it says so in the log."""
        if self.continued is None or self.continued.adopted:
            return None
        report = report_on(self.continued, self.program.sources)
        if launched_as()[0] == 0:
            logger.info(f"Continuing from step {self.program.timeline.first_step}. {'; '.join(in_words(report))}.")
        for warning in warnings_in(report):
            warn(warning)
        return report

    def _require_no_obstacle(self) -> None:
        if self.obstacle is not None:
            raise type(self.obstacle)(*self.obstacle.args)

    def require_rows(self, purpose: str) -> RowShape:
        if self.program.rows is None:
            raise ConfigError(f"{purpose} works on rows of tokens, and this stream has none. Add pack or pad.")
        return self.program.rows

    def list_files(self) -> None:
        self._require_no_obstacle()
        for source in self.program.sources:
            _ = source.location.catalog, source.deal(self.lanes)
        _ = self.carried_over, self.levels_left_over, self.bookmarks

    def lane(self, index: int, epoch: int = 0, stopped: Flag | None = None) -> Lane:
        epoch = 0 if self.program.epochs_go_on else epoch  # its state then says where it is
        return Lane(
            seed=self.seed,
            origins=self.program.sources,
            index=index,
            count=self.lanes,
            pass_number=epoch + (self.continued.inherited.first_pass if self.continued else 0),
            level=epoch if isinstance(self.length, Epochs) else 0,
            levels_left_over=self.levels_left_over,
            notices=self.notices,
            stopped=stopped or threading.Event(),
        )
