"""What a state holds of the runs before its own, and what the next run needs beside the lanes."""

from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from streamdata.continuation.history import History, Listing, Withholding
from streamdata.continuation.inherited import Inherited, least_withheld
from streamdata.core.timeline import Timeline
from streamdata.insertion.orders import RunOrders
from streamdata.runtime.run import Run
from streamdata.runtime.states.format import packed, unpacked

_packed_sources: "WeakKeyDictionary[Run, dict[str, Any]]" = WeakKeyDictionary()
_packed_orders: "WeakKeyDictionary[Run, str]" = WeakKeyDictionary()


def lasting_facts(run: Run, row: int) -> dict[str, Any]:
    """All but the last are the same at every row of a run, and are packed once."""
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
    if "inherited" in facts:
        return unpacked(facts["sources"], dict[str, Listing]), unpacked(facts["inherited"], Inherited)
    listings, histories = unpacked(facts["sources"], tuple[dict[str, Listing], dict[str, History]])
    return listings, Inherited(facts["first_pass"], histories)


def described(history: History, facts: dict[str, Any], source: int, withheld_before: Withholding | None) -> History:
    """With the filters that its records met, and what was withheld of them."""
    own = msgspec.convert(facts["withheld"][source], Withholding)
    withheld = least_withheld([one for one in (own if history.has_begun else None, withheld_before) if one])
    filters = tuple(facts["filters"][source]) if "filters" in facts else msgspec.UNSET
    return msgspec.structs.replace(history, filters=filters, withheld=withheld or msgspec.UNSET)


def handed_on(inherited: Inherited, facts: dict[str, Any]) -> Inherited:
    """With what the state's own run has inserted and trained on."""
    inherited = inherited._replace(accounts={}, remembered=(), withheld={}, holdout=facts["holdout"])
    if "trained" not in facts:
        return inherited
    orders = unpacked(facts["orders"], RunOrders) if "orders" in facts else RunOrders(Timeline())
    stop = facts["trained"][0], facts["trained"][1]
    return inherited._replace(orders=[*inherited.orders, RunOrders(orders.timeline, orders.orders, stop)], origin=stop)
