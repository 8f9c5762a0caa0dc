"""The `streamdata` command. Each command imports its work when it runs, so that `--help` is instant."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from streamdata import StreamDataError, __version__
from streamdata.cli import check, diff, export, overlap, plan, preview, rehearse, schema, stats, train_tokenizer, verify
from streamdata.cli.text import printable
from streamdata.support.redaction import without_secrets

_USER_MISTAKE, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):  # the parser's errors quote arguments
                vars(error)["message"] = without_secrets(message)
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"streamdata {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Stream raw training data into exact, reproducible token batches.

    \b
    Examples:
      streamdata preview data/part-000.jsonl.zst
      streamdata check run.yaml --world-size 8
      streamdata plan run.yaml --out ledger.parquet
    """


class _PlainWarnings(logging.Handler):
    """Prints each once, though a command may look at the same files in several ways."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            print(f"Warning: {printable(message)}", file=sys.stderr)


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        logger, handler = logging.getLogger("streamdata"), _PlainWarnings(logging.WARNING)
        logger.addHandler(handler)
        try:
            command(**arguments)
            sys.stdout.flush()
        except StreamDataError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(_USER_MISTAKE) from None
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            raise typer.Exit(_CLOSED_PIPE) from None
        finally:
            logger.removeHandler(handler)

    return guarded


for _module in (preview, check, stats, rehearse, overlap, plan, verify, diff, export, schema, train_tokenizer):
    _name = _module.__name__.rpartition(".")[2]
    app.command(_name.replace("_", "-"))(_without_tracebacks(getattr(_module, _name)))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="streamdata")
    except Exception:
        sys.exit(without_secrets(traceback.format_exc()))
