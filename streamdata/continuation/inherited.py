"""What a run takes over from the state that it continues."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from streamdata.continuation.account import Account
from streamdata.continuation.accounted_source import AccountedSource, Past
from streamdata.continuation.bequests import Generation, unclaimed
from streamdata.continuation.history import History, Withholding
from streamdata.core.edition import Edition, HoldoutRule
from streamdata.insertion.orders import RunOrders
from streamdata.support.errors import StateError

_UNNAMED = ("source", "")

Totals = dict[str, dict[tuple[str, str], float]]  # by the source's name, and then by what is counted and its reason


class Inherited(NamedTuple):
    """The part that each state of the run holds, so that it needs no older state."""

    first_pass: int  # keys the run's shuffles, so that it does not repeat the old one's orders
    histories: dict[str, History]  # by the name of the source, for edition 1
    accounts: dict[str, Account] = {}  # noqa: RUF012 - never changed
    remembered: Sequence[Generation] = ()  # of files that the run does not have
    withheld: dict[str, Withholding] = {}  # noqa: RUF012 - by source, the least that earlier runs kept back
    holdout: HoldoutRule | None = None
    orders: Sequence[RunOrders] = ()  # of each earlier run
    origin: tuple[int, int] | None = None  # the rows and tokens that they have trained on
    totals: Totals = {}  # noqa: RUF012 - the counts of all earlier runs together


class Continuation(NamedTuple):
    """Either read from the state that the run continues, or taken over from a state of the run itself."""

    inherited: Inherited
    digest: str
    adopted: bool = False  # from a state of the run itself, whose fingerprint has `digest`
    step: int | None = None
    generations: tuple[Generation, ...] = ()  # the old run's own sources, and then those that it remembered
    names: Sequence[str] = ()  # of the old run's own sources
    edition: int = 1
    old_format: bool = False  # of a release whose runs may have continued it under edition 1
    uncounted_insertions: bool = False  # it has had some, but does not say which

    def starts_at(self, state: Any) -> bool:
        """Whether a checkpoint's state is the one that is continued."""
        return isinstance(state, dict) and state.get("step", -1) == self.step

    def past_of(self, edition: Edition, label: str) -> Past:
        if not edition.settles_past:
            return Past(history=self.inherited.histories.get(label))
        return Past(generations=self.generations, account=self.inherited.accounts.get(label))

    def to_save(self, edition: Edition, sources: Sequence[AccountedSource]) -> Inherited:
        if self.adopted:
            return self.inherited
        if not edition.settles_past:
            return Inherited(self.inherited.first_pass, self.inherited.histories, totals=self.totals_for(sources))
        claimed = [bequest for source in sources for bequest in source.bequests]
        return self.inherited._replace(
            histories={},
            totals=self.totals_for(sources),
            accounts={source.label: source.account for source in sources if source.account},
            remembered=unclaimed(self.generations, claimed),
            withheld={source.label: least for source in sources if (least := _withheld_before(source))},
        )

    def totals_for(self, sources: Sequence[AccountedSource]) -> Totals:
        """The earlier runs' counts. A source that was only renamed keeps them; one that was split cannot share them."""
        totals, labels = dict(self.inherited.totals), {source.label for source in sources}
        for gone in [name for name in totals if name not in labels and not self.adopted]:
            heirs = [s.label for s in sources if any(b.name == gone and b.taken.any() for b in s.bequests)]
            if len(heirs) == 1 and heirs[0] not in self.inherited.totals:
                totals = added_up(totals, {heirs[0]: totals.pop(gone)})
        return totals

    def named_for(self, sources: Sequence[AccountedSource]) -> "Continuation":
        """A lone source that had no name is the one that now has its files."""
        if (
            len(self.names) != 1
            or (old := self.names[0]) not in _UNNAMED
            or old in (source.label for source in sources)
        ):
            return self
        histories = self.inherited.histories
        heirs = [
            source.label for source in sources if len(sources) == 1 or source.shares_files_with(histories.get(old))
        ]
        if len(heirs) != 1:
            return self
        histories = {heirs[0] if name == old else name: history for name, history in histories.items()}
        totals = added_up(*({heirs[0] if name == old else name: t} for name, t in self.inherited.totals.items()))
        return self._replace(inherited=self.inherited._replace(histories=histories, totals=totals), names=heirs)

    def obstacle(self, edition: Edition, sources: Sequence[AccountedSource], *, inserts: bool) -> StateError | None:
        """Why this stream cannot continue the state, if it cannot."""
        if self.adopted:
            return None
        if self.edition > edition.number:
            return StateError(
                f"continue_from: the state is of edition {self.edition}, and a run cannot go back to edition "
                f"{edition.number}. Remove the stream's edition."
            )
        if not edition.settles_past:
            return None
        if inserts and self.uncounted_insertions:
            return StateError(
                "continue_from: this state is from version 1.1.0 or older, and does not say which insertions its run "
                "has had, so they would come again. Load it with the old config and save it again: that state can be "
                "continued."
            )
        for source in sources:
            if (old := _withheld_before(source)) and not _is_within(new := source.route.withholding, old):
                return StateError(
                    f"continue_from: holdout would now withhold records of '{source.label}' that were trained on, as "
                    f"{_change(old, new)}. Keep holdout and the stages before it as they were, or lower its fraction. "
                    "New stages can go after it."
                )
        return None


def added_up(*parts: Totals) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, amounts in part.items():
            so_far = totals.get(name, {})
            totals[name] = so_far | {key: so_far.get(key, 0) + amount for key, amount in amounts.items()}
    return totals


def _withheld_before(source: AccountedSource) -> Withholding | None:
    """None if no earlier run has trained on its files."""
    histories = (bequest.history for bequest in source.bequests if (bequest.known >= 0).any())
    return least_withheld([history.withheld for history in histories if history.withheld])


def least_withheld(all_runs: Sequence[Withholding]) -> Withholding | None:
    """What none of these runs has trained on."""
    least = min(all_runs, key=lambda withholding: withholding.fraction, default=None)
    return least if least is None or all(_is_within(least, other) for other in all_runs) else Withholding()


def _is_within(new: Withholding, old: Withholding) -> bool:
    alike = new.column == old.column and (new.changes == old.changes or None in (new.changes, old.changes))
    alike &= not (new.code and old.code) or new.code[0] != old.code[0] or new.code == old.code
    return not new.fraction or (alike and new.fraction <= old.fraction)


def _change(old: Withholding, new: Withholding) -> str:
    if new.fraction > old.fraction:
        return f"its fraction is {new.fraction}, and an earlier run withheld {old.fraction or 'nothing'}"
    if new.column != old.column:
        return f"it hashes {new.column or 'the content'} in place of {old.column or 'the content'}"
    return "the map, flat_map or format stages before it have changed"
