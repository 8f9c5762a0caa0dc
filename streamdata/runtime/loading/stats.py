"""The lanes' counts, arranged by source for people to read."""

from typing import Any

from streamdata.continuation.inherited import Totals, added_up
from streamdata.core.counts import Counts
from streamdata.runtime.run import Run
from streamdata.runtime.states.totals import totals_of

SourceStats = dict[str, dict[str, Any]]


def by_source(run: Run, counts: Counts, lanes_seen: int) -> SourceStats:
    """The stats of one run, from the counts of `lanes_seen` of its lanes."""
    return _readable(totals_of([source.label for source in run.program.sources], counts, run.lanes / lanes_seen))


def of_chain(run: Run, counts: Counts) -> SourceStats:
    """The stats of a run and of all that it continues, from the counts of all its lanes."""
    sources = run.program.sources
    earlier = run.continued.totals_for(sources) if run.continued else {}
    return _readable(added_up(totals_of([source.label for source in sources], counts), earlier))


def as_metrics(stats: SourceStats, waiting: float) -> dict[str, float]:
    """As the trainers log them: `data/waiting`, `data/tokens/NAME` and `data/passes/NAME`."""
    counts = {f"data/{what}/{name}": source[what] for what in ("tokens", "passes") for name, source in stats.items()}
    return {"data/waiting": round(waiting, 4)} | counts


def _readable(totals: Totals) -> SourceStats:
    stats: SourceStats = {}
    for label, amounts in totals.items():
        stats[label] = {what: round(amounts.get((what, ""), 0)) for what in ("records", "delivered", "tokens")}
        stats[label]["passes"] = float(f"{amounts['passes', '']:.4g}")
        for kind in ("drop", "repair"):
            stats[label][f"{kind}s"] = {reason: round(n) for (what, reason), n in amounts.items() if what == kind}
        if shortfalls := [int(size) for what, size in amounts if what == "shortfall"]:
            stats[label]["shortfall"] = max(shortfalls)
    return stats
