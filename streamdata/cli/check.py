from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamdata.cli import budget
from streamdata.cli.arguments import AsJson, Config, Overrides, load_config
from streamdata.cli.output import show, show_json, styled, table
from streamdata.cli.text import in_bytes, uneven_lanes
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn

if TYPE_CHECKING:
    from rich.tree import Tree


def check(
    config: Config,
    world_size: Annotated[int | None, typer.Option(min=1, help="Show what this many ranks would cost.")] = None,
    read: Annotated[bool, typer.Option(help="Also try the data, and count it under epochs.")] = True,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check a config, and show its pipeline, files, tokenizer and length, and each source's part in the run.

    \b
    Examples:
      streamdata check run.yaml
      streamdata check run.yaml --world-size 6 --set training.lanes=24
    """
    from streamdata.inspection.outline import outline

    report = outline(load_config(config, overrides), world_size, read=read)
    if as_json:
        show_json(report)
    else:
        show(_tree(config, report["pipeline"]), "", *_facts(report))
        if sources := report.get("sources"):
            lines = ([name, *cells] for name, cells in budget.cells(sources).items())
            notes = ["Estimated from a sample of each source."] * report["estimated"] + budget.notes(sources)
            show("", table(["source", *budget.header(sources)], lines), *(styled(n, "dim") for n in notes), "")
    if largest := report.get("largest_budget"):
        message = f"{config}: {budget.too_long(largest, estimated=report['estimated'])}"
        if not largest["barely_fills"]:
            raise ConfigError(message)
        warn(message)
    if not as_json:
        show(styled("The config is valid.", "green"))


def _facts(report: dict[str, Any]) -> list[str]:
    from streamdata.continuation.report import in_words

    lines = [f"Seed: {report['seed']}"]
    if tokenizer := report.get("tokenizer"):
        lines.append(f"Tokenizer: {tokenizer['name']}, {tokenizer['vocab_size']:,} ids. Engine: {tokenizer['engine']}")
    if run := report.get("run"):
        lines.append(_length(run))
    else:
        lines.append("Run: one pass over the data, in one lane")
    lines += [f"Estimated from a sample: {uneven_lanes(report['lanes'])}"] if "lanes" in report else []
    if continued := report.get("continues"):
        lines += [
            f"Continues from step {report['run']['step_offset']}:",
            *(f"  {clause}" for clause in in_words(continued)),
        ]
    lines += [
        f"Experiment {e['name']}: {e['insertions']:,} insertions, {e['mode']}" for e in report.get("experiments", ())
    ]
    if layout := report.get("layout"):
        lines += _costs(layout, has_length=bool(run))
    return lines


def _costs(layout: dict[str, Any], *, has_length: bool) -> list[str]:
    repeats, advice = layout["times_read"] > 1, layout["recommended"]
    remedy = f" (lanes={layout['lanes_without_repeats']} would not)" * has_length
    cost = f"the data is read and tokenized {layout['times_read']} times over{remedy}, or once with relay"

    def both(key: str, shown: Callable[[int], str]) -> str:
        return shown(layout[key]) + (f" ({shown(layout[f'{key}_with_relay'])} with relay)" if repeats else "")

    lines = [
        f"On {layout['world_size']} ranks: each runs {layout['lanes_per_rank']} lane(s), "
        f"and {cost if repeats else 'no work is done twice'}",
        f"  Memory: roughly {both('memory_bytes', in_bytes)} on a rank, beside Python and torch",
    ]
    if layout["listing_requests"]:
        requests = both("requests_per_pass", "{:,}".format)
        lines.append(f"  Requests: about {requests} for one pass, and {layout['listing_requests']:,} to list the files")
    settings = [f"lanes={advice['lanes']}"] * has_length + ["loader(relay=True)"] * advice["relay"]
    return lines + [f"  For a new run of this size, use {' and '.join(settings)}"] * bool(settings)


def _length(run: dict[str, Any]) -> str:
    sizes = run["global_batch_size"]
    size = " then ".join(f"{n:,}" for n in (sizes.values() if isinstance(sizes, dict) else [sizes]))
    epochs = f"{run['epochs']:g} epoch(s), " if "epochs" in run else ""
    steps = f"{run['num_steps']:,} steps" if "num_steps" in run else "steps"
    tokens = f", {run['tokens']:,} tokens" if "tokens" in run else ""
    return f"Run: {epochs}{steps} of {size} rows{tokens}, from step {run['step_offset']}, in {run['lanes']} lanes"


def _tree(name: str, branch: dict[str, Any]) -> "Tree":
    from rich.tree import Tree

    size = f"  {branch['files']:,} file(s), {in_bytes(branch['bytes'])}" if "files" in branch else ""
    commits = "".join(f", at commit {commit:.10}" for commit in branch.get("commits", {}).values())
    tree = Tree(styled(name, "bold"))
    start = tree.add(styled(branch["stage"]) + styled(size + commits, "cyan"))
    start.children += [_tree(*named) for named in branch.get("inputs", {}).items()]
    for transform in branch["transforms"]:
        tree.add(styled(transform))
    return tree
