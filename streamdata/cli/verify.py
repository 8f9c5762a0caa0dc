from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from streamdata.cli.arguments import AsJson, Config, FromStep, Overrides, State, UntilStep, load_config
from streamdata.cli.output import show, show_json, styled, table
from streamdata.support.log import progress_bar


def verify(
    config: Config,
    ledger: Annotated[Path | None, typer.Option(help="A ledger that `plan --out` wrote earlier.")] = None,
    audit: Annotated[Path | None, typer.Option(help="The folder that a run's loader(audit=...) wrote.")] = None,
    from_step: FromStep = None,
    until_step: UntilStep = None,
    state: State = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Replay a run and check its insertions. Exits with 1 on any difference.

    \b
    Examples:
      streamdata verify run.yaml --ledger ledger.parquet
      streamdata verify run.yaml --audit runs/audit
    """
    from streamdata.inspection import verification

    run = load_config(config, overrides)
    with progress_bar("Verifying") as progress:
        report = verification.verify(run, ledger, audit, until_step, progress, from_step, state)
    if as_json:
        show_json(report)
    else:
        if experiments := report["experiments"]:
            header = ("experiment", "expected", "received" if audit else "in the stream", "per item")
            show(table(header, ((e["name"], e["expected"], e["received"], _per_item(e)) for e in experiments)))
        redone = f", {report['redone_rows']:,} of them redone after a restart" if report["redone_rows"] else ""
        show(f"{report['rows']:,} rows checked{redone}.", *(styled(finding, "red") for finding in report["findings"]))
        failed = styled(f"FAILED: {report['differences']:,} difference(s).", "bold red")
        show(styled("OK: no differences.", "green") if report["ok"] else failed)
    raise typer.Exit(0 if report["ok"] else 1)


def _per_item(experiment: dict[str, list[int]]) -> str:
    return ", ".join(f"{items:,} x {times}" for times, items in sorted(Counter(experiment["received_by_item"]).items()))
