import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamdata.cli.arguments import AsJson, ConfigOrData, Overrides, State, load_config_or_data
from streamdata.cli.output import show, show_json, styled
from streamdata.cli.text import shortened
from streamdata.support.errors import ConfigError

if TYPE_CHECKING:
    from rich.text import Text

_SHOWN_CHARACTERS = 360
_ROLES = (("user", "cyan"), ("assistant", "green"), ("tool call", "yellow"), ("tool response", "magenta"))


def preview(
    target: ConfigOrData,
    rows: Annotated[int, typer.Option("--rows", "-n", min=1, help="How many records, rows or insertions.")] = 4,
    step: Annotated[int | None, typer.Option(min=0, help="Show the first rows of this step.")] = None,
    position: Annotated[int | None, typer.Option(min=0, help="Show the row that holds this token.")] = None,
    insertion: Annotated[str | None, typer.Option(metavar="NAME", help="Show this experiment's insertions.")] = None,
    state: State = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long text.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show records, or decoded rows with their documents and insertions.

    \b
    Examples:
      streamdata preview 'data/*.jsonl.zst'
      streamdata preview books.zip --set records=paragraphs
      streamdata preview run.yaml --step 100
      streamdata preview run.yaml --state runs/checkpoint-900
      streamdata preview run.yaml --insertion probes
    """
    from streamdata.inspection import preview as previewing
    from streamdata.inspection.replay import with_state

    if sum(place is not None for place in (step, position, insertion)) > 1:
        raise ConfigError("Give only one of --step, --position and --insertion.")
    run, known = with_state(load_config_or_data(target, overrides), state)
    numbers = list(range(known.row, known.row + rows))
    if step is not None:
        numbers = previewing.rows_at_step(run, step, rows)
    elif position is not None:
        numbers = previewing.row_at_position(run, position)
    elif insertion is not None:
        numbers = previewing.rows_with_insertions(run, insertion, rows)
    found = previewing.preview(run, numbers, known)
    if position is not None and not found:
        raise ConfigError(f"Position {position} lies beyond the end of the stream. Choose an earlier one.")
    tokenizer = run.program.tokenizer and {"name": run.program.tokenizer.name, "engine": run.program.tokenizer.engine()}
    if as_json:
        show_json({"tokenizer": tokenizer, "rows": found})
        return
    if tokenizer:
        show(styled(f"Tokenizer {tokenizer['name']}: {tokenizer['engine']}\n", "dim"))
    if not found:
        show("The stream is empty. `streamdata stats` shows what was dropped, and why.")
    limit = None if full else _SHOWN_CHARACTERS
    for row in found:
        show(*(_record(row, limit) if "record" in row else _tokens(row, limit, position)), "")
    if len(found) == 1 < rows and not run.program.sources[0].options.records and (key := _list_of_records(found[0])):
        show(styled(f"To read each entry of '{key}' as a record, set the source's records to {key}.", "yellow"))


def _list_of_records(row: dict[str, Any]) -> str | None:
    lists = ((key, value) for key, value in row.get("record", {}).items() if isinstance(value, list) and value)
    return next((key for key, value in lists if isinstance(value[0], dict) and "role" not in value[0]), None)


def _origin(found: dict[str, Any]) -> str:
    return f"{found['source']}: {found['origin'].removeprefix(os.getcwd() + os.sep)}"


def _record(row: dict[str, Any], limit: int | None) -> list["Text"]:
    lines = [styled(f"record {row['row']}", "bold") + styled(f"  {_origin(row)}", "dim")]
    for key, value in row["record"].items():
        lines.append(styled(f"  {key}: ", "cyan") + styled(shortened(str(value), limit).replace("\n", "\n    ")))
    return lines


def _tokens(row: dict[str, Any], limit: int | None, position: int | None) -> list["Text"]:
    facts = [f"step {row['step']}"] * (row["step"] is not None)
    if "position" in row:
        facts.append(f"tokens {row['position']:,} to {row['position'] + len(row['input_ids']) - 1:,}")
    facts += [f"{key} {value:g}" for key, value in row.items() if key.endswith("_label")]
    lines, document = [styled(f"row {row['row']}", "bold") + styled("".join(f"  {fact}" for fact in facts))], None
    masked = any(not part["in_loss"] for part in row["segments"] if part["kind"] == "document")
    for part in row["segments"]:
        if part["kind"] == "padding":
            lines.append(styled(f"  · {part['tokens']} tokens of padding", "dim"))
            continue
        if part["kind"] == "insertion":
            what = f"{part['experiment']}, item {part['item']}, position {part['position']:,}"
            lines.append(styled(f"  ◆ insertion: {what}", "bold magenta"))
        elif part["document"] != document:
            lines.append(styled(f"  {'…' if part['continues'] else '▸'} {_origin(part)}", "blue"))
        document = part.get("document")
        offset = -1 if position is None else position - row["position"] - part["offset"]
        if wanted := 0 <= offset < part["tokens"]:
            lines.append(styled(f"    position {position:,} is token {offset} of the following", "bold yellow"))
        label, style = _appearance(part, masked)
        text = shortened(part["text"], None if wanted else limit).replace("\n", "↵")
        lines.append(styled(f"    {label}", "dim") + styled(text, style))
    return lines


def _appearance(part: dict[str, Any], masked: bool) -> tuple[str, str]:
    """A word as well as a colour, for where there is none."""
    if part["kind"] == "insertion":
        return "", "magenta"
    if "role_id" in part:
        role, colour = _ROLES[part["role_id"]]
        return f"{role:<14}", colour
    if masked:
        return ("in loss  ", "green") if part["in_loss"] else ("masked   ", "dim")
    return "", ""
