"""The lanes' counters, arranged by source for people to read."""

from typing import Any

from streamdata.core.cursor import Counts
from streamdata.runtime.run import Run

SourceStats = dict[str, dict[str, Any]]


def kept(source: int, counts: Counts) -> float:
    """How many of the records read so far have been, or will be, delivered."""
    dropped = sum(amount for key, amount in counts.items() if key.startswith(f"{source}:drop:"))
    return counts.get(f"{source}:records", 0) + counts.get(f"{source}:added", 0) - dropped


def by_source(run: Run, counts: Counts, lanes_seen: int) -> SourceStats:
    stats = {}
    for source in run.sources:
        prefix = f"{source.number}:"
        own = {key.removeprefix(prefix): amount for key, amount in counts.items() if key.startswith(prefix)}
        drops, repairs = (
            {key.removeprefix(kind): int(amount) for key, amount in sorted(own.items()) if key.startswith(kind)}
            for kind in ("drop:", "repair:")
        )
        records, delivered = int(own.get("records", 0)), int(own.get("delivered", 0))
        due = kept(source.number, counts)
        # Reading runs ahead of delivery by a shuffle window, which for a small source is whole passes.
        passes = own.get("passes", 0) * run.lanes / lanes_seen * (min(1, delivered / due) if due > 0 else 1)
        stats[source.label] = {
            "records": records,
            "delivered": delivered,
            "tokens": int(own.get("tokens", 0)),
            "passes": float(f"{passes:.4g}"),
            "drops": drops,
            "repairs": repairs,
        }
        if shortfalls := [int(key.partition(":")[2]) for key in own if key.startswith("shortfall:")]:
            stats[source.label]["shortfall"] = max(shortfalls)
    return stats
