"""The lanes' counters, arranged by source for people to read."""

from collections import defaultdict
from typing import Any

from streamdata.core.counts import Counts, What, kept
from streamdata.runtime.run import Run

SourceStats = dict[str, dict[str, Any]]
_TOTALS: tuple[What, ...] = ("records", "delivered", "tokens", "passes")


def by_source(run: Run, counts: Counts, lanes_seen: int) -> SourceStats:
    grouped: dict[tuple[int, What], dict[str, float]] = defaultdict(dict)
    for key, amount in sorted(counts.items()):
        grouped[key.source, key.what][key.reason] = amount
    stats = {}
    for source in run.program.sources:
        records, delivered, tokens, passes = (sum(grouped[source.number, what].values()) for what in _TOTALS)
        # Reading runs ahead of delivery, for a small source by whole passes.
        passes *= run.lanes / lanes_seen * (delivered / due if (due := kept(source.number, counts)) > 0 else 1)
        stats[source.label] = {
            "records": round(records),
            "delivered": round(delivered),
            "tokens": round(tokens),
            "passes": float(f"{passes:.4g}"),
            "drops": {reason: round(amount) for reason, amount in grouped[source.number, "drop"].items()},
            "repairs": {reason: round(amount) for reason, amount in grouped[source.number, "repair"].items()},
        }
        if shortfalls := grouped[source.number, "shortfall"]:
            stats[source.label]["shortfall"] = max(map(int, shortfalls))
    return stats
