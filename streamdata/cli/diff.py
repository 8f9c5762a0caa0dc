from typing import Annotated

import typer

from streamdata.cli.arguments import AsJson, FromStep, Overrides, State, UntilStep, load_config
from streamdata.cli.output import show, show_json, styled, table
from streamdata.support.log import progress_bar

_COLUMNS = ("row", "step", "first_position", "last_position", "tokens")


def diff(
    control: Annotated[str, typer.Argument(help="The config of the control run.")],
    treatment: Annotated[str, typer.Argument(help="The config of the run to compare with it.")],
    from_step: FromStep = None,
    until_step: UntilStep = None,
    state: State = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show where two runs differ. Exits with 1 unless that is only at their insertions.

    \b
    Examples:
      streamdata diff control.yaml treatment.yaml
      streamdata diff control.yaml treatment.yaml --until-step 100
    """
    from streamdata.inspection.difference import difference

    runs = [load_config(config, overrides) for config in (control, treatment)]
    with progress_bar("Comparing") as progress:
        report = difference(runs[0], runs[1], until_step, progress, from_step, state)
    if as_json:
        show_json(report)
    else:
        for title, key in (("At insertions", "at_insertions"), ("Elsewhere", "elsewhere")):
            if places := report[key]:
                header = [column.replace("_", " ") for column in _COLUMNS]
                show(
                    f"{title} (the first {len(places)} rows):",
                    table(header, ([p[c] for c in _COLUMNS] for p in places)),
                    "",
                )
        show(
            f"{report['differing_tokens']:,} tokens differ, in {report['differing_rows']:,} of {report['rows']:,} rows."
        )
        if report["unmatched_rows"]:
            show(f"One run is longer by {report['unmatched_rows']:,} rows.")
        if report["settings_that_differ"]:
            show(f"Settings that differ: {', '.join(report['settings_that_differ'])}")
        if report["only_at_insertions"]:
            verdict = "are identical" if report["identical"] else "differ only at the ledger's spans"
            show(styled(f"The runs {verdict}.", "green"))
        else:
            show(styled(f"The runs differ outside the ledger's spans: {report['tokens_elsewhere']:,} tokens.", "red"))
    raise typer.Exit(0 if report["only_at_insertions"] else 1)
