"""What a state holds of the runs before its own, and what the next run needs beside the lanes."""

from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from streamdata.continuation.history import History, Listing, Withholding
from streamdata.continuation.inherited import Inherited, least_withheld
from streamdata.core.timeline import Timeline
from streamdata.insertion.orders import RunOrders
from streamdata.runtime.migrations import format2
from streamdata.runtime.run import Run
from streamdata.runtime.states.format import packed, unpacked

_packed_sources: "WeakKeyDictionary[Run, dict[str, Any]]" = WeakKeyDictionary()
_packed_orders: "WeakKeyDictionary[Run, str]" = WeakKeyDictionary()


def lasting_facts(run: Run, row: int) -> dict[str, Any]:
    """The facts that a later run continues from. All but `trained` are the same at every row, and are packed once."""
    if run not in _packed_sources:
        sources = run.program.sources
        inherited = run.continued.to_save(run.edition, sources) if run.continued else Inherited(0, {})
        _packed_sources[run] = {
            "sources": packed({source.label: source.listing for source in sources}),
            "filters": [source.route.filters for source in sources],
            "withheld": [source.route.withholding for source in sources],
            "holdout": run.edition.holdout if run.root.has("holdout") else inherited.holdout,
            "inherited": packed(inherited),
        }
    if not (row and run.program.rows):
        return _packed_sources[run]
    if run not in _packed_orders:
        _packed_orders[run] = packed(run.plan.orders if run.experiments else RunOrders(run.timeline))
    trained = run.timeline.first_row + row, run.timeline.token_of(row)
    return _packed_sources[run] | {"orders": _packed_orders[run], "trained": trained}


def listings_and_inherited(facts: dict[str, Any]) -> tuple[dict[str, Listing], Inherited]:
    """The files of the state's own run, and what that had inherited."""
    if format2.applies_to(facts):
        return format2.listings_and_inherited(facts, unpacked(facts["sources"], msgspec.Raw))
    return unpacked(facts["sources"], dict[str, Listing]), unpacked(facts["inherited"], Inherited)


def described(history: History, facts: dict[str, Any], source: int, withheld_before: Withholding | None) -> History:
    """A source's history, with the filters that its records met, and what was withheld of them."""
    in_this_run = msgspec.convert(facts["withheld"][source], Withholding) if history.has_begun else None
    withheld = least_withheld([withholding for withholding in (in_this_run, withheld_before) if withholding])
    filters = tuple(facts["filters"][source]) if "filters" in facts else msgspec.UNSET
    return msgspec.structs.replace(history, filters=filters, withheld=withheld or msgspec.UNSET)


def handed_on(inherited: Inherited, facts: dict[str, Any]) -> Inherited:
    """What the next run inherits: all that the state's run had, and what that has inserted and trained on."""
    inherited = inherited._replace(accounts={}, remembered=(), withheld={}, holdout=facts["holdout"])
    if "trained" not in facts:
        return inherited
    orders = unpacked(facts["orders"], RunOrders) if "orders" in facts else RunOrders(Timeline())
    stop = facts["trained"][0], facts["trained"][1]
    return inherited._replace(orders=[*inherited.orders, RunOrders(orders.timeline, orders.orders, stop)], origin=stop)
