"""Every error that a user can cause. A message names the place, the cause and the remedy."""

import difflib
from collections.abc import Iterable

from streamdata.support.redaction import without_secrets


class StreamDataError(Exception):
    """The root of every error that a user can cause. Its message holds no secret."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(StreamDataError):
    """An option, a config file or the order of the stages is wrong."""


class DataError(StreamDataError):
    """A file or a record cannot be read as it is."""


class StorageError(StreamDataError):
    """A file is missing, forbidden, out of reach, or was replaced during the run."""


class StateError(StreamDataError):
    """A saved state does not fit this stream."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or else all of them."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """A library's error in brief, to quote as a cause."""
    lines = without_secrets(str(error)).strip().splitlines()  # before the cut, which could halve a secret
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
