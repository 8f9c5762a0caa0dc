"""`plan`: the insertions by experiment and over the run."""

from pathlib import Path
from typing import Any

import numpy as np

from streamdata.insertion.plan import Plan
from streamdata.support.errors import ConfigError
from streamdata.support.whole_files import whole_file

_BINS = 20


def summarize(plan: Plan) -> dict[str, Any]:
    timeline, (start, stop) = plan.timeline, plan.timeline.tokens
    lengths, owners = plan.lengths[plan.items], plan.experiment_of[plan.items]
    inside = (plan.positions >= start) & (plan.positions + lengths <= (stop or np.inf))
    steps = timeline.steps_at(plan.positions)
    first, last = timeline.first_step, timeline.end_step or int(steps.max(initial=0)) + 1
    width = -(-(last - first) // _BINS)
    edges = [*range(first, last, width), last]
    experiments = []
    for index, declared in enumerate(plan.experiments):
        own = owners == index
        item_lengths = plan.lengths[plan.first_items[index] : plan.first_items[index + 1]]
        times = steps[own]
        experiments.append(
            {
                "name": declared.name,
                "type": declared.options.type,
                "mode": declared.options.mode,
                "items": len(item_lengths) - plan.filtered[index],
                "filtered": plan.filtered[index],
                "dropped": int((item_lengths == 0).sum()) - plan.filtered[index],
                "truncated": plan.truncated[index],
                "insertions": int(own.sum()),
                "outside_run": int((own & ~inside).sum()),
                "overlapping": int((own & plan.overlapping).sum()),
                "tokens": int(lengths[own].sum()),
                "first": int(times[0]) if len(times) else None,
                "last": int(times[-1]) if len(times) else None,
                "histogram": np.diff(np.searchsorted(times, edges)).tolist(),
            }
        )
    return {
        "insertions": len(plan),
        "share_of_tokens": int(lengths[inside].sum()) / (stop - start) if stop else None,
        "unit": "step" if stop else "row",
        "bin_edges": edges,
        "experiments": experiments,
    }


def plot(summary: dict[str, Any], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("--plot needs matplotlib. Install it with: pip install matplotlib") from None
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, edges = figure.subplots(), np.array(summary["bin_edges"])
    bottom, bars = np.zeros(len(edges) - 1), []
    for experiment in summary["experiments"]:
        bars.append(axes.bar(edges[:-1], experiment["histogram"], np.diff(edges), bottom, align="edge"))
        bottom += experiment["histogram"]
    axes.set(xlabel=summary["unit"], ylabel="insertions")
    for text in axes.legend(bars, [experiment["name"] for experiment in summary["experiments"]]).get_texts():
        text.set_parse_math(False)
    try:
        with whole_file(path if path.suffix else path.with_suffix(".png")) as file:
            figure.savefig(file, format=path.suffix[1:] or "png", dpi=120)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"--plot {path} cannot be written: {error}. Use a .png, .svg or .pdf file.") from None
