import os
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from streamdata.cli import budget
from streamdata.cli.arguments import AsJson, ConfigOrData, Overrides, load_config_or_data
from streamdata.cli.output import histogram, show, show_json, styled, table
from streamdata.cli.text import percent, uneven_lanes
from streamdata.support.errors import ConfigError
from streamdata.support.log import progress_bar, warn
from streamdata.support.redaction import redact

_MOST_PHASES, _MOST_NAMED = 6, 8


def stats(
    target: ConfigOrData,
    limit: Annotated[int, typer.Option(min=1, help="Estimate the rest after this many documents.")] = 200_000,
    lanes: Annotated[int, typer.Option(min=1, help="Estimate from at most this many of the lanes.")] = 32,
    everything: Annotated[bool, typer.Option("--all", help="Read a whole pass, for exact figures.")] = False,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Count records, drops and tokens for each source, and project the run.

    \b
    Examples:
      streamdata stats run.yaml
      streamdata stats run.yaml --plot mix.png
      streamdata stats data/ --all --json
    """
    from streamdata.inspection.statistics import statistics

    if plot is not None:
        if find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib. Install it, or streamdata's extra 'plot'.")
        from streamdata.inspection import plot as plotting

        plotting.format_of(plot)  # before the measuring, which may take long
    run = load_config_or_data(target, overrides)
    with progress_bar("Measuring") as progress:
        report = statistics(run, None if everything else limit, progress, lanes)
    if as_json:
        show_json(report)
    else:
        _show(report, has_length=run.length is not None)
    for source in report.get("beginnings", ()):
        warn(_only_beginnings(source))
    if largest := report["largest_budget"]:
        warn(budget.too_long(largest, estimated=report["estimated"]))
    if plot is not None:
        plotting.plot(report, os.path.basename(redact(target).rstrip("/")), plot)
        if not as_json:
            show(f"Drew {plot}")


def _show(report: dict[str, Any], *, has_length: bool) -> None:
    if report["estimated"]:
        show(styled(f"Estimated from a sample of {report['sampled_documents']:,} documents; --all is exact.", "yellow"))
    sources, in_run = report["sources"].items(), budget.cells(report["sources"])
    in_tokens, columns = report["lengths"]["unit"] == "tokens", slice(0 if has_length else 1, None)
    header = ["source", "records in", "dropped", "delivered", "tokens", *budget.header(report["sources"])[columns]]
    lines = ([name, *_counts(source, in_tokens=in_tokens), *in_run[name][columns]] for name, source in sources)
    show(table(header, lines))
    if has_length:
        show(styled("The first four counts are for one epoch. The rest is projected over the run.", "dim"))
    show(*(styled(note, "dim") for note in budget.notes(report["sources"])))
    phases = report["phases"] if len(report["phases"]) > 1 else []
    for start in range(0, len(phases), _MOST_PHASES):
        some = phases[start : start + _MOST_PHASES]
        header = ["share in steps", *(f"{phase['first_step']:,} to {phase['last_step']:,}" for phase in some)]
        show("", table(header, ([name, *(percent(phase["shares"][name]) for phase in some)] for name in in_run)))
    show(*[""] * bool(phases))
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


def _counts(source: dict[str, Any], *, in_tokens: bool) -> list[object]:
    tokens = source["tokens"] if in_tokens else "-"
    return [source["records"], sum(source["drops"].values()), source["delivered"], tokens]


def _mixing(mixing: dict[str, Any]) -> str:
    ideal, part = mixing["true_shuffle"], "" if mixing["all_lanes"] else f", in {mixing['lanes']} of its lanes,"
    advice = " Add shuffle to mix it." * (not mixing["shuffled"] and mixing["units"] < ideal["units"])
    return (
        f"Step {mixing['step']:,}{part} draws its {mixing['documents']:,} documents from {mixing['files']:,} file(s) "
        f"and {mixing['units']:,} unit(s). A true shuffle of each source would draw on about {ideal['files']:,} and "
        f"{ideal['units']:,}.{advice}"
    )


def _only_beginnings(source: dict[str, Any]) -> str:
    kind, plain = ("compressed file(s)", "plain JSONL or as ") if source["compressed"] else ("file(s)", "")
    return (
        f"'{source['source']}' is {source['files']} {kind} that can only be read from the start, so the run sees only "
        f"their beginnings, about the first {percent(source['depth'])}, whatever the seed. If they are sorted, it is "
        f"biased. Split them into {source['enough_files']} files or more, or store them as {plain}Parquet "
        f"with many row groups{'' if source['shuffled'] else ', and add shuffle'}."
    )


def _totals(report: dict[str, Any]) -> list[str]:
    lines = []
    if report["padding"] is not None:
        lines += [f"Rows per epoch: {report['rows_per_epoch']:,}", f"Padding: {report['padding']:.2%}"]
    if lasting := {name: s["steps_per_epoch"] for name, s in report["sources"].items() if "steps_per_epoch" in s}:
        soonest = sorted(lasting, key=lasting.__getitem__)[:_MOST_NAMED]
        each = ", ".join(f"{name} {lasting[name]:,}" for name in soonest) + ", …" * (len(lasting) > _MOST_NAMED)
        lines.append(f"Steps until a source starts over, at its mean share: {each}")
    elif "steps_per_epoch" in report:
        lines.append(f"Steps per epoch: {report['steps_per_epoch']:,}")
    if lanes := report.get("lanes"):
        lines.append(uneven_lanes(lanes))
    if mixing := report.get("mixing"):
        lines.append(_mixing(mixing))
    if labels := report.get("labels"):
        lines.append(
            f"Labels: {labels['tool_call']:,} tool_call ({labels['tool_call_ratio']:.1%}), "
            f"{labels['direct_answer']:,} direct_answer"
        )
        lines += [f"  {name}: {count:,}" for name, count in labels["calls_by_tool"].items()]
    return lines
