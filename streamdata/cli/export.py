import re
from typing import Annotated, Literal

import typer

from streamdata.cli.arguments import AsJson, Config, Overrides, as_options, load_config
from streamdata.cli.output import show, show_json
from streamdata.support.errors import ConfigError
from streamdata.support.log import progress_bar
from streamdata.support.redaction import remember_secrets

_WHERE = "A .jsonl, .parquet or .npy file, or a folder for shards; on disk or S3."


def export(
    config: Config,
    destination: Annotated[str | None, typer.Argument(help=_WHERE)] = None,
    out: Annotated[str | None, typer.Option(help="The destination, spelled as `plan` has it.")] = None,
    before: Annotated[
        Literal["tokenize", "chat", "pack"] | None, typer.Option(help="Write one epoch as it is before this stage.")
    ] = None,
    file_format: Annotated[
        Literal["jsonl", "parquet", "tokens"] | None,
        typer.Option("--format", help="Default: by the extension; else tokens for rows and jsonl for records."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(help="Separated by commas, or '*'. Default: those that would be tokenized.")
    ] = None,
    shard_size: Annotated[float, typer.Option(min=0, help="Megabytes in each file of a folder.")] = 256,
    storage_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the destination, such as endpoint_url.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write the mixed text as JSONL or Parquet, or the rows as token shards.

    \b
    Examples:
      streamdata export run.yaml mixed.jsonl --before tokenize
      streamdata export run.yaml s3://bucket/shards
    """
    from streamdata.inspection import export as exporting
    from streamdata.inspection.destination import Destination

    if (destination is None) == (out is None):
        raise ConfigError(f"export needs one destination. {_WHERE}")
    if not all(re.match(r"[\w.-]+=", setting) for setting in storage_option or ()):
        raise ConfigError("--storage-option: write it as KEY=VALUE, such as endpoint_url=http://localhost:9000.")
    options = as_options([f"storage_options.{setting}" for setting in storage_option or ()]).get("storage_options", {})
    remember_secrets(options)
    place = Destination(destination or out or "", options, overwrite=overwrite)
    run = load_config(config, overrides)
    with progress_bar("Exporting") as progress:
        report = exporting.export(
            run,
            place,
            before=before,
            file_format=file_format,
            columns=[name.strip() for name in columns.split(",")] if columns else None,
            shard_bytes=int(shard_size * 1e6),
            progress=progress,
        )
    if as_json:
        show_json(report)
        return
    unit, files = "rows" if "rows" in report else "records", report["files"]
    show(f"Wrote {report[unit]:,} {unit} to {files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
