from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from streamdata.cli.arguments import AsJson, Config, Overrides, load_config
from streamdata.cli.output import histogram, show, show_json, table

_COLUMNS = ("name", "mode", "items", "insertions", "tokens", "first", "last")
_MISHAPS = {
    "filtered": "further item(s) left out by its filter",
    "dropped": "item(s) dropped as too long",
    "truncated": "item(s) truncated",
    "outside_run": "insertion(s) outside the run",
    "overlapping": "insertion(s) overlap another",
}


def plan(
    config: Config,
    out: Annotated[Path | None, typer.Option(help="Write the ledger here: .parquet, .csv or .jsonl.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the histogram here: .png, .svg or .pdf.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show where the insertions go, and write their ledger. Reads no corpus data.

    \b
    Examples:
      streamdata plan run.yaml
      streamdata plan run.yaml --out ledger.parquet --plot insertions.png
    """
    from streamdata.insertion.ledger import Ledger
    from streamdata.inspection import plan as planning

    run = load_config(config, overrides, listed=False)
    summary = planning.summarize(run.plan)
    if out is not None:
        Ledger(run.plan).save(out)
    if plot is not None:
        planning.plot(summary, plot)
    if as_json:
        show_json(summary)
        return
    experiments, unit = summary["experiments"], summary["unit"]
    if not experiments:
        show("The config has no experiments.")
        return
    header = ("experiment", *_COLUMNS[1:-2], f"first {unit}", f"last {unit}")
    show(table(header, ([one[key] for key in _COLUMNS] for one in experiments)))
    show(*(f"{one['name']}: {one[key]:,} {what}" for one in experiments for key, what in _MISHAPS.items() if one[key]))
    totals = map(sum, zip(*(one["histogram"] for one in experiments), strict=True))
    labels = (f"{start:,}" + f" to {stop - 1:,}" * (stop - start > 1) for start, stop in pairwise(summary["bin_edges"]))
    show("", histogram(f"{unit}s", list(zip(labels, totals, strict=True))), "")
    share = "" if summary["share_of_tokens"] is None else f", {summary['share_of_tokens']:.3%} of the run's tokens"
    show(f"{summary['insertions']:,} insertions{share}" + (f". Ledger: {out}" if out else ""))
