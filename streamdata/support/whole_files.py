"""Writing a local file so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EDQUOT, EFBIG, EISDIR, ENOSPC
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from streamdata.support.errors import ConfigError, first_line


def why_unwritable(error: Exception) -> str:
    """The cause and the remedy."""
    number = getattr(error, "errno", None)
    cause = getattr(error, "strerror", None) or first_line(error)
    if number in {ENOSPC, EDQUOT, EFBIG}:
        return f"{cause}. Make room there, or choose another place."
    return f"{cause}. " + ("Name a file." if number == EISDIR else "Choose a place that you may write to.")


def missing_folders(folder: Path) -> list[Path]:
    """Those that writing into this one would create, deepest first."""
    return [one for one in (folder, *folder.parents) if not one.exists()]


def remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def whole_file(target: Path) -> Iterator[BinaryIO]:
    partial = target.with_name(f".{uuid4().hex[:8]}.partial")
    created: list[Path] = []
    try:
        created = missing_folders(target.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    except OSError as error:
        raise ConfigError(f"{target} cannot be written: {why_unwritable(error)}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
        remove_if_empty(created)
