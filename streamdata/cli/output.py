"""Printing. Every string is passed as plain text, so nothing in the data is taken for markup."""

import codecs
import json
import sys
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from streamdata.cli.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

_BAR_WIDTH = 40
_PIPE_WIDTH = 200


def styled(text: object, style: str = "") -> "Text":
    from rich.text import Text

    return Text(printable(str(text)), style)


def show(*parts: "RenderableType") -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:  # written by us, so that a closed pipe is an error that we can see
        for part in parts:
            console.print(styled(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str | Text))
    sys.stdout.write(captured.get())
    sys.stdout.flush()  # slow work may follow


def show_json(result: Any) -> None:
    from streamdata.inspection.writers import plain

    valid = json.loads(json.dumps(result, default=plain), parse_constant=lambda _: None)  # JSON has no NaN
    # JSON is UTF-8. A reader that expects another encoding gets ASCII, which is both.
    text = json.dumps(valid, ensure_ascii=codecs.lookup(sys.stdout.encoding).name != "utf-8", indent=2)
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{printable(text)}\n".encode())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Container[int] = (0,)) -> "RenderableType":
    """`left` are the columns of text. The others are set to the right."""
    from rich import box
    from rich.table import Table

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        result.add_column(name, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        result.add_row(*(styled(f"{v:,}" if isinstance(v, int) else "" if v is None else v) for v in row))
    return result


def histogram(header: str, bins: Sequence[tuple[str, int]]) -> "RenderableType":
    from rich.table import Table

    result, most = Table(box=None, pad_edge=False), max((count for _, count in bins), default=0) or 1
    for name, justify in ((header, "right"), ("", "right"), ("", "left")):
        result.add_column(name, justify=justify)  # type: ignore[arg-type]
    for label, count in bins:
        result.add_row(styled(label), styled(f"{count:,}"), styled("█" * -(-count * _BAR_WIDTH // most), "cyan"))
    return result
