"""The throughput chart."""

from pathlib import Path

from benchmarks.reporting.results import Results
from benchmarks.settings import BenchmarkError

PANELS = {
    "Raw JSONL to packed batches, GPT-2": (
        "floor-orjson", "jsonl", "jsonl-threads", "dataloader", "datasets-gigatoken", "datasets-tuned",
        "zephon-threads", "zephon-inline", "datasets-usual",
    ),
    "Tokenized beforehand": ("tokens", "tokens-threads", "litdata", "litdata-workers"),
    "SmolLM2, text and chat": ("smollm2-fast", "smollm2-plain", "smollm2-reference", "chat-ours", "chat-datasets"),
}  # fmt: skip
OURS, OTHERS = "#1f6feb", "#9aa4b0"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    measured = {name: figures for name, figures in results.cases.items() if "rate" in figures}
    panels = {title: [measured[name] for name in names if name in measured] for title, names in PANELS.items()}
    panels = {title: cases for title, cases in panels.items() if cases}
    if not panels:
        raise BenchmarkError("There is no throughput to draw. Run the benchmarks first.")
    heights = [len(cases) for cases in panels.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 0.7 * len(heights) + 0.3), layout="constrained")
    plots = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (title, cases) in zip(plots, panels.items(), strict=True):
        cases.sort(key=lambda case: case["rate"])
        colours = [OURS if "digest" in case else OTHERS for case in cases]
        bars = plot.barh([case["title"] for case in cases], [case["rate"] / 1e6 for case in cases], color=colours)
        plot.bar_label(bars, fmt="{:.3g}", padding=3)
        plot.set_title(title, loc="left", fontweight="bold")
        plot.margins(x=0.1)
        plot.spines[["top", "right"]].set_visible(False)
    plots[-1].set_xlabel(f"Million tokens a second on {results.machine['cores']} cores")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
