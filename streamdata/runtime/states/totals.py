"""Counts under the names of their sources, in a form that can be added up over a chain of runs."""

from collections.abc import Iterable, Sequence

from streamdata.continuation.inherited import Totals
from streamdata.core.counts import Counts, kept, summed
from streamdata.runtime.lanes.spans import SpanState
from streamdata.runtime.migrations.format2 import counts_at_anchors

_REPORTED = {"records", "delivered", "tokens", "passes", "drop", "repair", "shortfall"}


def totals_of(labels: Sequence[str], counts: Counts, lanes_per_counted_lane: float = 1) -> Totals:
    """`labels` are the sources' names, in the order of their numbers."""
    by_source: list[Counts] = [{} for _ in labels]
    for key, amount in sorted(counts.items()):
        by_source[key.source][key] = amount
    totals: Totals = {}
    for source, (label, counted) in enumerate(zip(labels, by_source, strict=True)):
        amounts = totals[label] = {(key.what, key.reason): n for key, n in counted.items() if key.what in _REPORTED}
        # Reading runs ahead of delivery, for a small source by whole passes.
        delivered_share = amounts.get(("delivered", ""), 0) / due if (due := kept(source, counted)) > 0 else 1
        amounts["passes", ""] = amounts.get(("passes", ""), 0) * lanes_per_counted_lane * delivered_share
    return totals


def totals_in(labels: Sequence[str], spans: Iterable[SpanState]) -> Totals:
    """The counts of the run that saved these spans."""
    parts = (
        (*span.earlier_epochs, *(counts_at_anchors(span).items() if span.counts is None else span.counts))
        for span in spans
    )
    return totals_of(labels, summed(*parts))
