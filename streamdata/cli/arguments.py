"""The arguments that commands share."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamdata.support.errors import ConfigError

if TYPE_CHECKING:
    from streamdata.runtime.run import Run

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config.")]
ConfigOrData = Annotated[str, typer.Argument(metavar="CONFIG_OR_DATA", help="A YAML config, or a path or URL of data.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a value of the config, or give an option of bare data."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
UntilStep = Annotated[int | None, typer.Option(min=0, help="Stop before this step.")]
FromStep = Annotated[int | None, typer.Option(min=0, help="Start at this step, from the nearest bookmark or --state.")]
State = Annotated[
    str | None, typer.Option(metavar="FILE", help="A saved state or a Trainer checkpoint. Default start: its step.")
]
Part = Annotated[int, typer.Option(min=0, help="Which of the --parts to run, from 0.")]
Parts = Annotated[int, typer.Option(min=1, help="Split the lanes into so many parts, for a job array.")]


def load_config(path: str, overrides: list[str] | None, *, listed: bool = True) -> "Run":
    from streamdata.config.build import build
    from streamdata.pipeline import Pipeline
    from streamdata.sources.formats.names import format_named

    if os.path.isdir(path) or format_named(path) not in {None, "json", "text"}:
        example = "sources: {NAME: {path: FILES}}"
        raise ConfigError(f"{path} is data, and this command takes a YAML config. The shortest is: {example}")
    return build(Pipeline, path, overrides or (), listed=listed)._run


def is_config(target: str) -> bool:
    return target.lower().endswith((".yaml", ".yml"))


def load_config_or_data(target: str, overrides: list[str] | None) -> "Run":
    from streamdata.pipeline import Pipeline

    if is_config(target):
        return load_config(target, overrides)
    return Pipeline._from_source(target, as_options(overrides))._run


def as_options(settings: list[str] | None) -> dict[str, Any]:
    """`a.b=value` strings as a nested dict."""
    from streamdata.config.layers import with_overrides
    from streamdata.config.nodes import Node

    entries = with_overrides(Node({}, None), settings or ()).mapping(())
    return {key: node.evaluate((key,)) for key, node in entries.items()}
