"""`stats --plot`: one page with each source's share, passes, lengths and drops."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from streamdata.support.errors import ConfigError
from streamdata.support.whole_files import whole_file

Sources = dict[str, dict[str, Any]]

_COLOURS = [colour for number, colour in enumerate(colormaps["tab10"](range(10))) if number != 7]  # which is grey
_REASON_COLOURS = colormaps["tab20b"]([0, 11, 12, 7, 19, 3, 8])  # unlike those of the sources
_OTHERS, _OTHERS_IN_TURN = "0.72", "0.84"
_THINNEST_BAND = 0.01  # thinner ones would only shimmer
_MOST_REPEATED = 2  # are named beside the largest, however small they are
_MOST_BARS, _MOST_REASONS, _LONGEST_NAME = 12, 6, 28
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
}


def format_of(path: str) -> str:
    if (ending := Path(path).suffix[1:].lower()) not in {"png", "svg", "pdf"}:
        raise ConfigError(f"--plot {path}: the name must tell the format. End it in .png, .svg or .pdf.")
    return ending


def plot(report: dict[str, Any], title: str, path: str) -> None:
    """`report` is that of `statistics`. A few sources have a colour and a name, and the rest are grey."""
    sources, steps = report["sources"], np.array(report["projection"]["steps"])
    colours = dict(zip(_named(sources), _COLOURS, strict=False))
    # matplotlib's own font has no Chinese, Japanese or Korean.
    fonts = ["DejaVu Sans", *sorted(name for name in font_manager.get_font_names() if "CJK" in name)[:1]]
    with style.context(["default", _STYLE | {"font.family": fonts}]):
        figure = Figure(figsize=(11, 7), dpi=100, layout="constrained")
        (shares, passes), (lengths, drops) = figure.subplots(2, 2)
        _draw_shares(shares, steps, report["projection"]["shares"], colours, report["projection"]["unit"])
        _draw_passes(passes, steps, report["projection"]["passes"], sources, colours)
        _draw_lengths(lengths, sources, colours, report["lengths"]["unit"])
        _draw_drops(drops, sources)
        for axes in (shares, passes):
            axes.set(xlabel="step" if "steps_per_epoch" in report else "row", xlim=(steps[0], steps[-1]))
            axes.xaxis.set(major_locator=MaxNLocator(6, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))
        keys = [(colour, f"{_label(name)}  {sources[name]['share']:.1%}") for name, colour in colours.items()]
        if others := [source["share"] for name, source in sources.items() if name not in colours]:
            keys.append((_OTHERS, f"{len(others)} other(s)  {sum(others):.1%}"))
        handles = [Patch(color=colour) for colour, _ in keys]
        figure.legend(handles, [label for _, label in keys], loc="outside lower center", ncols=min(5, len(keys)))
        figure.suptitle(_label(title, 90) + ", estimated from a sample" * report["estimated"], fontsize=12)
        with whole_file(Path(path)) as file:
            figure.savefig(file, format=format_of(path))


def _named(sources: Sources) -> list[str]:
    by_share = sorted(sources, key=lambda name: -sources[name]["share"])
    repeated = sorted(by_share, key=lambda name: -(sources[name]["passes"] or 0))[:_MOST_REPEATED]
    named = list(dict.fromkeys([*repeated, *by_share]))[: len(_COLOURS)]
    return [name for name in by_share if name in named]


def _label(name: str, longest: int = _LONGEST_NAME) -> str:
    """One short line. Legends leave out what begins with an underscore, so that gets a space before it."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    name = name if len(name) <= longest else f"{name[: longest // 2]}…{name[1 - longest // 2 :]}"
    return " " * name.startswith("_") + name


def _draw_shares(
    axes: Axes, steps: np.ndarray, shares: dict[str, list[float]], colours: dict[str, Any], unit: str
) -> None:
    others = sorted((name for name in shares if name not in colours), key=lambda name: -sum(shares[name]))
    banded = [name for name in others if np.mean(shares[name]) >= _THINNEST_BAND]
    rest = sum((np.array(shares[name]) for name in others[len(banded) :]), np.zeros(len(steps) - 1))
    layers = [np.append(layer, layer[-1]) for layer in (*(shares[name] for name in (*colours, *banded)), rest)]
    greys = [_OTHERS_IN_TURN if before_rest % 2 else _OTHERS for before_rest in range(len(banded), -1, -1)]
    axes.stackplot(steps, layers, colors=[*colours.values(), *greys], step="post", linewidth=0)
    axes.set(title=f"Share of the {unit}", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _line_style(name: str, colours: dict[str, Any]) -> dict[str, Any]:
    if name in colours:
        return {"color": colours[name], "linewidth": 1.8, "zorder": 3}
    return {"color": _OTHERS, "linewidth": 0.5, "alpha": 0.6, "zorder": 1}


def _draw_passes(
    axes: Axes, steps: np.ndarray, passes: dict[str, list[float]], sources: Sources, colours: dict[str, Any]
) -> None:
    for name, curve in passes.items():
        axes.plot(steps, curve, **_line_style(name, colours))
    ends = [curve[-1] for curve in passes.values() if curve[-1] > 0]
    caps = {name: source["cap"] for name, source in sources.items() if source["cap"] is not None}
    for cap, count in Counter(caps.values()).items():
        owner = next(name for name in caps if caps[name] == cap)
        look: dict[str, Any] = _line_style(owner, colours) | (
            {"color": "0.2", "alpha": 1, "zorder": 2} if count > 1 else {}
        )
        look |= {"linewidth": 1, "linestyle": "--"}
        axes.axhline(cap, **look)
    if caps:
        axes.legend([Line2D([], [], color="0.2", linestyle="--", linewidth=1)], ["cap"], loc="upper left")
    highest = max([*ends, *caps.values()], default=1)
    if ends and highest > 30 * np.median(ends):  # or one line would flatten all the others
        axes.set_yscale("log")
        axes.set_ylim(max(min(ends), highest / 1e5) / 4, highest * 3)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, highest * 1.15)
    axes.set_title("Passes over each source")


def _draw_lengths(axes: Axes, sources: Sources, colours: dict[str, Any], unit: str) -> None:
    axes.set_title("Document lengths")
    if not any(source["lengths"] for source in sources.values()):
        _say(axes, "The records have no text.")
        return
    for name, source in sources.items():
        if bins := source["lengths"]:
            middles = [max(0.5, group["from"]) * 2**0.5 for group in bins]
            counts = np.array([0, *(group["documents"] for group in bins), 0])
            axes.plot([middles[0] / 2, *middles, middles[-1] * 2], counts / counts.sum(), **_line_style(name, colours))
    axes.set(xscale="log", xlabel=unit, ylabel="of its documents, in each doubling", ylim=(0, None))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter="")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_drops(axes: Axes, sources: Sources) -> None:
    lost = {
        name: {reason: count / (source["delivered"] + dropped) for reason, count in source["drops"].items()}
        for name, source in sources.items()
        if (dropped := sum(source["drops"].values()))
    }
    names = sorted(lost, key=lambda name: -sum(lost[name].values()))[:_MOST_BARS]
    axes.set_title("Dropped, and why" + f" (the highest {len(names)} of {len(lost)})" * (len(names) < len(lost)))
    if not names:
        _say(axes, "Nothing is dropped.")
        return
    reasons = [reason for reason, _ in sum((Counter(lost[name]) for name in names), Counter[str]()).most_common()]
    groups = {_label(reason): [reason] for reason in reasons[:_MOST_REASONS]}
    groups |= {"other reasons": reasons[_MOST_REASONS:]} if reasons[_MOST_REASONS:] else {}
    left, bars = np.zeros(len(names)), []
    for number, group in enumerate(groups.values()):
        widths = [sum(lost[name].get(reason, 0) for reason in group) for name in names]
        bars.append(axes.barh(range(len(names)), widths, 0.7, left, color=_REASON_COLOURS[number]))
        left = left + widths
    axes.bar_label(bars[-1], [f"{share:.1%}" for share in left], padding=3)
    axes.set_yticks(range(len(names)), list(map(_label, names)))
    axes.set(xlabel="of the records read", xlim=(0, left.max() * 1.6), ylim=(max(len(names), 4) - 0.5, -0.5))
    axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(1, left.max() * 1.6)])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(bars, list(groups), loc="lower right")


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", color="0.4")
    axes.set_axis_off()
