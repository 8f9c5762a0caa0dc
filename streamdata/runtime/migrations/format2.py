"""Works out what states of format 2, and so also of format 1, do not say outright."""

from typing import Any

import msgspec
from msgspec import structs

from streamdata.continuation.history import History, Listing, Use
from streamdata.continuation.inherited import Inherited
from streamdata.core.counts import Counts, summed
from streamdata.runtime.lanes.spans import SpanState, negative


def applies_to(facts: dict[str, Any]) -> bool:
    """Whether a state's facts are of format 1 or 2."""
    return "inherited" not in facts


def listings_and_inherited(facts: dict[str, Any], sources: msgspec.Raw) -> tuple[dict[str, Listing], Inherited]:
    """The format kept both in the fact `sources`, which is given unpacked."""
    listings, histories = msgspec.msgpack.decode(sources, type=tuple[dict[str, Listing], dict[str, History]])
    return listings, Inherited(facts["first_pass"], histories)


def completed(facts: dict[str, Any], labels: list[str], row: int) -> dict[str, Any]:
    """The facts, with what was withheld and how much was trained on, as far as the fingerprint tells."""
    fingerprint, withheld = facts["fingerprint"], []
    for label in labels:
        fractions, columns = (_branch_facts(fingerprint, label, f"holdout.{key}") for key in ("fraction", "column"))
        withheld.append([next(iter(fractions), 0.0), next(iter(columns), None)])
    facts = facts | {"withheld": withheld, "holdout": "record" if any(fraction for fraction, _ in withheld) else None}
    lengths = [value for key, value in fingerprint.items() if key.endswith(("pack.length", "pad.length"))]
    if not (row and lengths):
        return facts
    scheduled = fingerprint.get("step_offset", 0) * fingerprint.get("global_batch_size", 0)
    rows = row + facts.get("past", {}).get("the first row's number", scheduled)
    return facts | {"trained": (rows, rows * lengths[0])}


def has_had_insertions(facts: dict[str, Any]) -> bool:
    """These formats say how many, but not which."""
    return not facts["insertions"].startswith("0 insertion(s)")


def splits_records(facts: dict[str, Any], label: str) -> bool:
    """Whether the source's records went through a `flat_map`."""
    return any("flat_map" in names for names in _branch_facts(facts["fingerprint"], label, "stages"))


def without_marked_parents(history: History) -> History:
    """These formats marked a record once any of its children had come, and a resume keeps such marks for a while."""

    def unmarked(use: Use) -> Use:
        return Use(use.reach, {key: structs.replace(marks, bits=b"") for key, marks in use.marked.items()})

    stints = [structs.replace(stint, until=unmarked(stint.until)) for stint in history.stints]
    return structs.replace(history, stints=stints)


def counts_at_anchors(span: SpanState) -> Counts:
    """Exact in what was delivered. What was read is known only up to where a resume would start reading again."""
    counts = dict(span.settled)
    for piece, start in zip(span.pieces, span.starts or [None] * len(span.pieces), strict=True):
        start = start or structs.replace(piece, row=0, delivered=())
        share = (piece.row - start.row) / piece.row if piece.row else 0  # of its lane's rows that were this span's
        read = ((key, amount * share) for key, amount in piece.saved.totals().items())
        counts = summed(counts.items(), read, piece.delivered, negative(dict(start.delivered)).items())
    return counts


def _branch_facts(fingerprint: dict[str, Any], label: str, name: str) -> list[Any]:
    """The values with this name on the source's own branch, and then on that of any mix, which it may be part of."""
    named = {
        key.removesuffix(name): value for key, value in fingerprint.items() if key == name or key.endswith(f": {name}")
    }
    on_own_branch = [value for branch, value in named.items() if branch in {"", f"{label}: "}]
    return on_own_branch + [value for branch, value in named.items() if branch.startswith("mix of ")]
