import json
from typing import Annotated

import typer

from streamdata.cli.arguments import AsJson, Config, Overrides, Part, Parts, load_config
from streamdata.cli.output import show, show_json, styled, table
from streamdata.support.log import launched_as, progress_bar

_MOST_SHOWN = 50


def rehearse(
    config: Config,
    bookmarks: Annotated[str | None, typer.Option(help="The folder to write. Default: training.bookmarks.")] = None,
    part: Part = 0,
    parts: Parts = 1,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run every lane without a model: count, find bad data and write bookmarks. Exits with 1 if the run would stop.

    \b
    Examples:
      streamdata rehearse run.yaml --bookmarks s3://bucket/run/bookmarks
      streamdata rehearse run.yaml --part $SLURM_ARRAY_TASK_ID --parts 16
      torchrun --nnodes 4 ... -m streamdata rehearse run.yaml
    """
    from streamdata.inspection.rehearsal import rehearsal

    folder = [f"training.bookmarks={json.dumps(bookmarks, ensure_ascii=False)}"] if bookmarks else []
    run = load_config(config, [*(overrides or ()), *folder])
    with progress_bar("Rehearsing lanes") as progress:
        report = rehearsal(run, part, parts, progress)
    if launched_as()[0]:
        return
    if as_json:
        show_json(report)
        raise typer.Exit(0 if report["ok"] else 1)
    rows = (
        (name, one["records"], sum(one["drops"].values()), one["delivered"], one["tokens"], f"{one['passes']:g}")
        for name, one in report["sources"].items()
    )
    show(table(("source", "records in", "dropped", "delivered", "tokens", "passes"), rows))
    for name, source in report["sources"].items():
        if source["drops"]:
            show(f"{name} dropped: {', '.join(f'{count:,} {reason}' for reason, count in source['drops'].items())}")
    faults = sorted(report["faults"], key=lambda fault: not fault["stops_the_run"])
    show(*(styled(fault["message"], "red" if fault["stops_the_run"] else "yellow") for fault in faults[:_MOST_SHOWN]))
    if len(faults) > _MOST_SHOWN:
        show(f"And {len(faults) - _MOST_SHOWN:,} more, which --json lists.")
    if "steps" in report:
        epochs = f", by epoch {report['steps_per_epoch']}" if "steps_per_epoch" in report else ""
        show(f"The run has {report['rows']:,} rows in {report['steps']:,} steps{epochs}.")
    elif parts > 1:
        show(
            f"These are the figures of part {part} of {parts}. When all are done, run it without --parts for the whole."
        )
    show(f"Bookmarks: {report['bookmarks']}" if report["bookmarks"] else "No bookmarks were kept, as no folder is set.")
    if not report["ok"]:
        show(
            styled("The run would stop. Mend the data above; for bad records, on_error: skip is a way too.", "bold red")
        )
    raise typer.Exit(0 if report["ok"] else 1)
