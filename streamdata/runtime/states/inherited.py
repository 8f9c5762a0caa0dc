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

_NO_INSERTIONS = "0 insertion(s)"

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


def completed(facts: dict[str, Any], labels: list[str], row: int) -> dict[str, Any]:
    """With what can be worked out of that which the older formats did not state."""
    return facts if "inherited" in facts else facts | _from_fingerprint(facts, labels, row)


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


def has_uncounted_insertions(facts: dict[str, Any]) -> bool:
    return "inherited" not in facts and not facts["insertions"].startswith(_NO_INSERTIONS)


def branch_facts(fingerprint: dict[str, Any], label: str, name: str) -> list[Any]:
    """The values with this name on the source's own branch, and then on that of any mix, which it may be part of."""
    named = {
        key.removesuffix(name): value for key, value in fingerprint.items() if key == name or key.endswith(f": {name}")
    }
    own = [value for branch, value in named.items() if branch in {"", f"{label}: "}]
    return own + [value for branch, value in named.items() if branch.startswith("mix of ")]


def _from_fingerprint(facts: dict[str, Any], labels: list[str], row: int) -> dict[str, Any]:
    """What formats 1 and 2 did not state."""
    fingerprint = facts["fingerprint"]
    withheld = []
    for label in labels:
        fractions, columns = (branch_facts(fingerprint, label, f"holdout.{key}") for key in ("fraction", "column"))
        withheld.append([next(iter(fractions), 0.0), next(iter(columns), None)])
    found = {"withheld": withheld, "holdout": "record" if any(fraction for fraction, _ in withheld) else None}
    lengths = [value for key, value in fingerprint.items() if key.endswith(("pack.length", "pad.length"))]
    if not (row and lengths):
        return found
    scheduled = fingerprint.get("step_offset", 0) * fingerprint.get("global_batch_size", 0)
    rows = row + facts.get("past", {}).get("the first row's number", scheduled)
    return found | {"trained": (rows, rows * lengths[0])}
