import re
from pathlib import Path
from typing import Annotated, Any

import typer

from streamdata.cli.arguments import AsJson, ConfigOrData, Overrides, Part, Parts, as_options, load_config_or_data
from streamdata.cli.output import show, show_json, styled, table
from streamdata.support.log import launched_as, progress_bar

_FIGURES = ("items_found", "items_over_half", "records", "matches", "first_step")


def overlap(
    config: ConfigOrData,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Benchmarks: anything that a source reads.")],
    columns: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Of the items. Default: all.")] = None,
    out: Annotated[Path | None, typer.Option(help="A Parquet file for every match.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Words in a row that make a match. Default: 13.")] = None,
    min_words: Annotated[
        int | None, typer.Option(help="A shorter item matches whole, down to this. Default: 5.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="Of the records, if they are not tokenized.")] = None,
    file_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A source's option for the benchmarks, as split=test.")
    ] = None,
    part: Part = 0,
    parts: Parts = 1,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Find the records that match a benchmark's items, and the steps that train on them.

    \b
    Examples:
      streamdata overlap run.yaml bench.jsonl --columns question --out hits.parquet
      streamdata overlap data/web bench.jsonl other.csv
      streamdata overlap run.yaml bench.jsonl --out hits.parquet --part $SLURM_ARRAY_TASK_ID --parts 8
    """
    from streamdata.contamination.options import DecontaminateOptions
    from streamdata.contamination.overlap import find as finding

    names = columns and [name.strip() for listed in columns for name in listed.split(",")]
    given: dict[str, Any] = {"file": files if len(files) > 1 else files[0], "columns": names, "column": column}
    given = {key: value for key, value in {**given, "n": n, "min_words": min_words}.items() if value is not None}
    options = DecontaminateOptions.checked("overlap", as_options(file_option) | given)
    run = load_config_or_data(config, overrides)
    with progress_bar("Searching lanes") as progress:
        report = finding.overlap(run, options, out, part, parts, progress)
    if launched_as()[0]:
        return
    if as_json:
        show_json(report)
        return
    for benchmark in report["benchmarks"]:
        _show_benchmark(benchmark)
    show(f"Records searched: {', '.join(f'{count:,} of {name}' for name, count in report['searched'].items())}.")
    if parts > 1:
        show(f"This is part {part} of {parts}. When all are done, run it without --parts to write {out}.")
    elif out:
        show(f"Matches: {out}")


def _show_benchmark(benchmark: dict[str, Any]) -> None:
    short = f" ({benchmark['too_short']:,} are too short to look for)" if benchmark["too_short"] else ""
    show(
        styled(
            f"{benchmark['name']}: {benchmark['items_found']:,} of {benchmark['items']:,} items found{short}.", "bold"
        )
    )
    if sources := benchmark["sources"]:
        header = ("source", "items", "over half covered", "records", "matches", "first step")
        show(table(header, ((name, *(source[key] for key in _FIGURES)) for name, source in sources.items())))
    for example in (example for source in sources.values() for example in source["examples"]):
        before, match, after = (re.sub(r"\s+", " ", example[part]) for part in ("before", "match", "after"))
        step = "" if example["step"] is None else f", step {example['step']:,}"
        show("", f"Item {example['item']}, {example['coverage']:.0%}: {example['file']}, line {example['line']}{step}")
        show(styled(f"  {before}") + styled(f"«{match}»", "yellow") + styled(after))
    show("")
