"""The throughput chart: a panel for each kind of data, and a bar for each contender."""

from contextlib import suppress
from pathlib import Path

from benchmarks.reporting.results import NotMeasuredError, Results
from benchmarks.reporting.tables import CONTENDERS, WORKLOADS, millions

COLOURS = {"streamdata": "#1f6feb", "The floor": "#d8dde3"}
PEERS = "#8b96a3"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {title: rates for name, title in WORKLOADS.items() if (rates := _rates(results, name))}
    if not panels:
        return
    heights = [len(rates) for rates in panels.values()]
    figure = Figure(figsize=(7, 0.22 * sum(heights) + 0.5 * len(heights) + 0.4), layout="constrained")
    plots = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (title, rates) in zip(plots, panels.items(), strict=True):
        bars = plot.barh(list(rates), list(rates.values()), color=[COLOURS.get(name, PEERS) for name in rates])
        plot.bar_label(bars, [millions(rate) for rate in rates.values()], padding=3)
        plot.set_title(title, loc="left", fontweight="bold", fontsize=10)
        plot.set_xticks([])
        plot.margins(x=0.1)
        plot.invert_yaxis()
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    plots[-1].set_xlabel(f"Million tokens a second on {results.machine['cores']} cores; each panel has its own scale")
    figure.savefig(path, dpi=130)


def _rates(results: Results, workload: str) -> dict[str, float]:
    rates = {}
    for contender, cases in CONTENDERS.items():
        with suppress(KeyError, NotMeasuredError):
            rates[contender.strip("`")] = results.rate(*cases[workload])
    return rates
