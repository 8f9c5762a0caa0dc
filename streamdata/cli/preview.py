import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamdata.cli.arguments import AsJson, ConfigOrData, Overrides, State, as_options, is_config
from streamdata.cli.output import show, show_json, styled, table
from streamdata.cli.text import in_bytes, percent, shortened
from streamdata.support.errors import ConfigError

if TYPE_CHECKING:
    from rich.text import Text

    from streamdata.runtime.run import Run

_SHOWN_CHARACTERS, _SHOWN_TOKENS, _SHOWN_PHASES = 360, 64, 4
_ROLES = (("user", "cyan"), ("assistant", "green"), ("tool call", "yellow"), ("tool response", "magenta"))


def preview(
    target: ConfigOrData,
    rows: Annotated[int, typer.Option("--rows", "-n", min=1, help="How many records, rows or insertions.")] = 4,
    step: Annotated[int | None, typer.Option(min=0, help="Show the first rows of this step.")] = None,
    position: Annotated[int | None, typer.Option(min=0, help="Show the row that holds this token.")] = None,
    insertion: Annotated[str | None, typer.Option(metavar="NAME", help="Show this experiment's insertions.")] = None,
    state: State = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="Show bare data as this one's tokens.")] = None,
    column: Annotated[str | None, typer.Option(help="What --tokenizer reads. Default: found from the records.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long text.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show what a config or a folder holds, then records, or decoded rows with their documents and insertions.

    \b
    Examples:
      streamdata preview 'data/*.jsonl.zst'
      streamdata preview s3://bucket/corpus --tokenizer openai-community/gpt2
      streamdata preview books.zip --set records=paragraphs
      streamdata preview run.yaml --step 100
      streamdata preview run.yaml --state runs/checkpoint-900
      streamdata preview run.yaml --insertion probes
    """
    from streamdata.inspection import preview as previewing
    from streamdata.inspection.replay import with_state

    if sum(place is not None for place in (step, position, insertion)) > 1:
        raise ConfigError("Give only one of --step, --position and --insertion.")
    if column is not None and tokenizer is None:
        raise ConfigError("--column says what --tokenizer reads. Give that too, or remove it.")
    if is_config(target) and tokenizer is not None:
        raise ConfigError("--tokenizer is for bare data. For a config, use --set transforms.tokenize.tokenizer=NAME.")
    at_start = all(place is None for place in (step, position, insertion, state))
    if is_config(target):
        summary, run = _open_config(target, overrides, quiet=as_json)
    else:
        summary, run = _open_data(target, overrides, tokenizer, column, quiet=as_json)
    run, known = with_state(run, state)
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
    if tokenizer is not None:
        found = [previewing.with_token_texts(run, row) for row in found]
    others = previewing.first_documents(run, found) if at_start and found else {}
    loaded = run.program.tokenizer and {"name": run.program.tokenizer.name, "engine": run.program.tokenizer.engine()}
    if as_json:
        show_json(summary | {"tokenizer": loaded, "rows": found, "other_sources": others})
        return
    if loaded:
        show(styled(f"Tokenizer {loaded['name']}: {loaded['engine']}\n", "dim"))
    if not found:
        show("The stream is empty. `streamdata stats` shows what was dropped, and why.")
    limit = None if full else _SHOWN_CHARACTERS
    for row in found:
        show(*_item(_title(row), row, limit, position), "")
    for name, document in others.items():
        title = styled(f"also from {name}", "bold")
        show(*(_item(title, document, limit, None) if document else [title + styled("  nothing came", "yellow")]), "")
    if len(found) == 1 < rows and not run.program.sources[0].options.records and (key := _list_of_records(found[0])):
        show(styled(f"To read each entry of '{key}' as a record, set the source's records to {key}.", "yellow"))


def _open_config(path: str, overrides: list[str] | None, *, quiet: bool) -> tuple[dict[str, Any], "Run"]:
    from streamdata.config.listed_sources import ListedConfig

    config = ListedConfig(path, overrides or ())
    sources = config.sources()
    if not quiet:
        lines = (
            (name, source["files"], source["bytes"] and in_bytes(source["bytes"]), _shares(source))
            for name, source in sources.items()
        )
        note = "Shares are by weight or size, before filters and caps. `streamdata check` estimates the run's own."
        show(table(("source", "files", "size", "share"), lines, left={0, 3}))
        show(*[styled(note, "dim")] * (len(sources) > 1), "")
    return {"sources": sources}, config.run()


def _shares(source: dict[str, Any]) -> str:
    first, *later = source["shares"]
    later = later if any(phase["share"] != first["share"] for phase in later) else []
    changes = [f"{percent(phase['share'])} at step {phase['step']:,}" for phase in later]
    changes = ["…", changes[-1]] if len(changes) >= _SHOWN_PHASES else changes
    return ", ".join([f"{percent(first['share'])} of {source['share_of']}", *changes])


def _open_data(
    path: str, overrides: list[str] | None, tokenizer: str | None, column: str | None, *, quiet: bool
) -> tuple[dict[str, Any], "Run"]:
    from streamdata.inspection.contents import contents_of
    from streamdata.inspection.tokenized import tokenized
    from streamdata.pipeline import Pipeline

    options = as_options(overrides)
    records = Pipeline._from_source(path, options)
    contents = contents_of(path, records._run.program.sources[0].location)
    if contents and not quiet:
        lines = [
            (group["folder"], group["format"], group["files"], in_bytes(group["bytes"]), ", ".join(group["columns"]))
            for group in contents
            if group["columns"] is not None
        ]
        if rest := [group for group in contents if group["columns"] is None]:
            files, size = (sum(group[key] for group in rest) for key in ("files", "bytes"))
            lines.append((f"{len(rest):,} smaller", "", files, in_bytes(size), ""))
        show(table(("folder", "format", "files", "size", "columns"), lines, left={0, 1, 4}), "")
    pipeline = records if tokenizer is None else tokenized(records, path, options, tokenizer, column)
    return {"contents": contents}, pipeline._run


def _list_of_records(row: dict[str, Any]) -> str | None:
    lists = ((key, value) for key, value in row.get("record", {}).items() if isinstance(value, list) and value)
    return next((key for key, value in lists if isinstance(value[0], dict) and "role" not in value[0]), None)


def _origin(found: dict[str, Any]) -> str:
    return f"{found['source']}: {found['origin'].removeprefix(os.getcwd() + os.sep)}"


def _title(row: dict[str, Any]) -> "Text":
    if "record" in row:
        return styled(f"record {row['row']}", "bold")
    facts = [f"step {row['step']}"] * (row["step"] is not None)
    if "position" in row:
        facts.append(f"tokens {row['position']:,} to {row['position'] + len(row['input_ids']) - 1:,}")
    facts += [f"{len(row['tokens']):,} tokens"] if "tokens" in row else []
    facts += [f"{key} {value:g}" for key, value in row.items() if key.endswith("_label")]
    return styled(f"row {row['row']}", "bold") + styled("".join(f"  {fact}" for fact in facts))


def _item(title: "Text", row: dict[str, Any], limit: int | None, position: int | None) -> list["Text"]:
    if "record" in row:
        return [title + styled(f"  {_origin(row)}", "dim"), *_columns(row["record"], limit, "  ")]
    return [title, *_segments(row, limit, position), *(_token_by_token(row, limit) if "tokens" in row else ())]


def _columns(values: dict[str, Any], limit: int | None, indent: str) -> list["Text"]:
    return [
        styled(f"{indent}{key}: ", "cyan") + styled(shortened(str(value), limit).replace("\n", f"\n{indent}  "))
        for key, value in values.items()
    ]


def _token_by_token(row: dict[str, Any], limit: int | None) -> list["Text"]:
    shown = slice(limit and _SHOWN_TOKENS)
    more = " …" * (len(row["tokens"][shown]) < len(row["tokens"]))
    texts = styled("│", "dim").join(styled(text.replace("\n", "↵")) for text in row["tokens"][shown])
    ids = " ".join(map(str, row["input_ids"][shown]))
    return [styled("  tokens: ", "cyan") + texts + styled(more), styled("  ids: ", "cyan") + styled(ids + more)]


def _segments(row: dict[str, Any], limit: int | None, position: int | None) -> list["Text"]:
    lines, document = [], None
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
            kept = {name: value for name, value in part.get("columns", {}).items() if value is not None}
            lines += _columns(kept, limit, "    ")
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
