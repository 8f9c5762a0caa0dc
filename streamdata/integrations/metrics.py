"""What a trainer logs about its data."""

from streamdata.runtime.loading.loader import Loader


def data_metrics(loader: Loader) -> dict[str, float]:
    """`data/waiting`, `data/tokens/NAME` and `data/passes/NAME` of the whole job. Every rank must call it."""
    stats, waiting = loader._gather_stats_and_waiting()
    counts = {f"data/{what}/{name}": source[what] for what in ("tokens", "passes") for name, source in stats.items()}
    return {"data/waiting": round(waiting, 4)} | counts
