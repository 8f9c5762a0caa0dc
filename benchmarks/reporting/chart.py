"""The throughput chart: a panel for each kind of data, and a bar for each contender."""

from pathlib import Path

from benchmarks.reporting.results import Results
from benchmarks.reporting.tables import CONTENDERS, CONTESTS, MISSING, millions
from benchmarks.settings import CORES

COLOURS = {"streamdata": "#1f6feb", "floor": "#d8dde3"}
PEERS = "#8b96a3"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [1 + len(peers) for _, peers in CONTESTS.values()]
    figure = Figure(figsize=(7, 0.22 * sum(heights) + 0.42 * len(heights) + 0.4), layout="constrained")
    plots = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for plot, (case, (title, peers)) in zip(plots, CONTESTS.items(), strict=True):
        names = "streamdata", *peers
        rates = [results.median(case, name) if results.runs(case, name) else 0 for name in names]
        labels, colours = [CONTENDERS[name].strip("`") for name in names], [COLOURS.get(name, PEERS) for name in names]
        bars = plot.barh(labels, rates, color=colours)
        plot.bar_label(bars, [millions(rate) if rate else MISSING for rate in rates], padding=3)
        plot.set_title(title, loc="left", fontweight="bold", fontsize=10)
        plot.set_xticks([])
        plot.margins(x=0.1)
        plot.invert_yaxis()
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    plots[-1].set_xlim(left=0)
    plots[-1].set_xlabel(f"Million tokens a second on {CORES} cores")
    figure.savefig(path, dpi=130)
