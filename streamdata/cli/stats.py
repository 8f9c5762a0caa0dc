from typing import Annotated, Any

import typer

from streamdata.cli.arguments import AsJson, ConfigOrData, Overrides, load_config_or_data
from streamdata.cli.output import histogram, show, show_json, styled, table
from streamdata.cli.text import uneven_lanes
from streamdata.support.log import progress_bar


def stats(
    target: ConfigOrData,
    limit: Annotated[int, typer.Option(min=1, help="Estimate the rest after this many documents.")] = 200_000,
    lanes: Annotated[int, typer.Option(min=1, help="Estimate from at most this many of the lanes.")] = 32,
    everything: Annotated[bool, typer.Option("--all", help="Read a whole pass, for exact figures.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Count records, drops and tokens for each source, and project the run.

    \b
    Examples:
      streamdata stats run.yaml
      streamdata stats data/ --all --json
    """
    from streamdata.inspection.statistics import statistics

    run = load_config_or_data(target, overrides)
    with progress_bar("Measuring") as progress:
        report = statistics(run, None if everything else limit, progress, lanes)
    if as_json:
        show_json(report)
        return
    if report["estimated"]:
        show(styled(f"Estimated from a sample of {report['sampled_documents']:,} documents; --all is exact.", "yellow"))
    sources = report["sources"].items()
    show(
        table(
            ("source", "records in", "dropped", "delivered", "tokens", "share", "passes"),
            (
                (
                    name,
                    s["records"],
                    sum(s["drops"].values()),
                    s["delivered"],
                    s["tokens"] if report["lengths"]["unit"] == "tokens" else "-",
                    f"{s['share']:.1%}",
                    f"{s['passes']:g}",
                )
                for name, s in sources
            ),
        )
    )
    if run.length:
        show(styled("Counts are for one epoch. Share and passes are projected over the run.", "dim"))
    for name, source in sources:
        for verb, counts in (("dropped", source["drops"]), ("repaired", source["repairs"])):
            if counts:
                show(f"{name} {verb}: {', '.join(f'{count:,} {reason}' for reason, count in counts.items())}")
        if "shortfall" in source:
            show(f"{name} is {source['shortfall']:,} records short of what take or sample asks for")
    if bins := report["lengths"]["histogram"]:
        bars = [(f"{one['from']:,} to {one['to']:,}", one["documents"]) for one in bins]
        show("", histogram(f"length in {report['lengths']['unit']}", bars))
    show("", *_totals(report))


def _totals(report: dict[str, Any]) -> list[str]:
    lines = []
    if report["padding"] is not None:
        lines += [f"Rows per epoch: {report['rows_per_epoch']:,}", f"Padding: {report['padding']:.2%}"]
    if lasting := {name: s["steps_per_epoch"] for name, s in report["sources"].items() if "steps_per_epoch" in s}:
        each = ", ".join(f"{name} {steps:,}" for name, steps in lasting.items())
        lines.append(f"Steps until a source starts over, at its mean share: {each}")
    elif "steps_per_epoch" in report:
        lines.append(f"Steps per epoch: {report['steps_per_epoch']:,}")
    if lanes := report.get("lanes"):
        lines.append(uneven_lanes(lanes))
    if labels := report.get("labels"):
        lines.append(
            f"Labels: {labels['tool_call']:,} tool_call ({labels['tool_call_ratio']:.1%}), "
            f"{labels['direct_answer']:,} direct_answer"
        )
        lines += [f"  {name}: {count:,}" for name, count in labels["calls_by_tool"].items()]
    return lines
