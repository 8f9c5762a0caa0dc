"""The figures as tables, for the terminal and in Markdown."""

from typing import NamedTuple

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from benchmarks.reporting.results import Results
from benchmarks.reporting.targets import judged
from benchmarks.settings import Figures

_BOOKKEEPING = {"title", "runs", "commit", "date", "first_digest"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def summary(figures: Figures) -> str:
    if "error" in figures:
        return f"not measured: {figures['error']}"
    shown = {key: value for key, value in figures.items() if key not in _BOOKKEEPING}
    return ", ".join(f"{key} {_plain(value)}" for key, value in shown.items())


def _plain(value: object) -> str:
    if isinstance(value, int | float) and value >= 1e5:
        return f"{value / 1e6:.3g} M"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _throughput_row(figures: Figures) -> list[str]:
    def cell(key: str, unit: float = 1) -> str:
        return f"{figures[key] / unit:.2f}" if key in figures else ""

    rates = [run["rate"] / 1e6 for run in figures["runs"]]
    converted = f" (after {figures['conversion_s']:.1f} s of conversion)" if "conversion_s" in figures else ""
    spread = f"{min(rates):.2f} to {max(rates):.2f} ({len(rates)})" if len(rates) > 1 else "one run"
    times = [cell(key) for key in ("setup_s", "first_batch_s", "total_s")]
    title = figures["title"] + converted
    return [title, cell("rate", 1e6), spread, cell("rate_after_first", 1e6), *times, cell("tokens", 1e6)]


def tables(results: Results) -> list[Table]:
    cases = results.cases.values()
    header = ["Case", "M tokens/s", "Range (runs)", "After first batch", "Set-up s", "First batch s", "Total s"]
    throughput = [_throughput_row(case) for case in cases if "rate" in case]
    others = [[case["title"], summary(case)] for case in cases if "rate" not in case]
    return [
        Table("Throughput", [*header, "M tokens"], throughput),
        Table("Other figures", ["Case", "Figures"], others),
        Table("Targets", ["What", "Target", "Measured", "Met"], list(judged(results.cases))),
    ]


def show(results: Results) -> None:
    console = Console()
    if not console.is_terminal:
        console = Console(width=170)
    for table in tables(results):
        if table.rows:
            drawn = RichTable(*table.header, title=table.title)
            for row in table.rows:
                drawn.add_row(*map(Text, row))
            console.print(drawn)


def markdown(results: Results) -> str:
    machine, corpus = results.machine, results.corpus
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    servers = {f" S3 is {case['server']} on the same cores." for case in results.cases.values() if "server" in case}
    lines = [
        f"{machine['cores']} cores of {machine['cpu']}, {machine['memory_gb']} GB; {versions}.",
        f"The corpus is {corpus['mb']} MB of JSONL in {corpus['files']} files.{''.join(sorted(servers))}",
    ]
    for table in tables(results):
        lines += ["", f"## {table.title}", ""]
        for row in (table.header, ["---"] * len(table.header), *table.rows):
            lines.append("| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in row) + " |")
    return "\n".join(lines) + "\n"
