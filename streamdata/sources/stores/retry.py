"""Telling a passing fault from a lasting one, and waiting out the first kind."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar

from streamdata.sources.options import SourceOptions
from streamdata.support.errors import StorageError
from streamdata.support.log import logger
from streamdata.support.redaction import redact as redact
from streamdata.support.threads import pause

T = TypeVar("T")

_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 15.0
_SPEAK_UP_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 20.0
_NOT_CURED_BY_WAITING = {
    errno.EMFILE: "Raise this process's limit with `ulimit -n`, or close other files.",
    errno.ENFILE: "Raise the machine's limit (fs.file-max), or end other programs.",
    errno.EISDIR: "Put the file back in the folder's place, and resume.",
    errno.ENOTDIR: "A file has taken the place of a folder in this path. Put the folder back, and resume.",
    errno.ELOOP: "Mend the links in this path, which lead in a circle.",
    errno.ENAMETOOLONG: "Check the path.",
}
_jitter = random.SystemRandom()  # leaves the training script's seeded `random` alone


class TransientError(Exception):
    """A failure that may pass."""

    def __init__(
        self, cause: str, *, retry_after: float = 0.0, unreachable: bool = False, answered: bool = False
    ) -> None:
        super().__init__(redact(cause))
        self.retry_after, self.unreachable, self.answered = retry_after, unreachable, answered


class MissingError(StorageError):
    """There is no such file."""


class DeniedError(StorageError):
    """The credentials do not open this file."""


class LapsedError(DeniedError):
    """The credentials have expired, or there are none. In the middle of a run, whatever renews them may be late."""


def failure_for(status: int, headers: Mapping[str, str], place: str, access_remedy: str, code: str = "") -> Exception:
    """The error that an HTTP status stands for. `code` is the server's own word for it."""
    if status in {408, 425, 429} or status >= 500:
        return TransientError(f"HTTP {status}", retry_after=_retry_after(status, headers), answered=True)
    said = f"HTTP {status}, {code}" if code else f"HTTP {status}"
    if status in {401, 403}:
        return DeniedError(f"{place}: access denied ({said}). {access_remedy}")
    if status in {404, 410}:
        return MissingError(f"{place}: not found ({said}). Check the name; the file is missing or was removed.")
    if status in {412, 416}:
        return replaced(place)
    return StorageError(f"{place}: the server refused the request ({said}). Check the address and options.")


def replaced(place: str) -> StorageError:
    return StorageError(
        f"{place}: the file was changed or replaced after the run listed it. "
        "Put the original back and resume, or start a new run on the new data."
    )


def _refuse_local_fault(error: BaseException | None, place: str) -> None:
    while error is not None:  # network clients wrap the system's error in several of their own
        if isinstance(error, OSError) and error.errno and (remedy := _NOT_CURED_BY_WAITING.get(error.errno)):
            raise StorageError(f"{place}: {os.strerror(error.errno).lower()}. {remedy}") from None
        error = error.__cause__ or error.__context__


def _retry_after(status: int, headers: Mapping[str, str]) -> float:
    named = {name.lower(): value for name, value in headers.items()}
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", named.get("ratelimit", ""))  # how the Hub says it
    value = named.get("retry-after") or (spent[1] if spent and status == 429 else "0")
    try:
        return float(value) if value.replace(".", "", 1).isdigit() else _seconds_until(value)
    except ValueError:
        return 0.0


def _seconds_until(date: str) -> float:
    return max(0.0, parsedate_to_datetime(date).timestamp() - time.time())


class Backoff:
    """Waits longer after each failure in a row, with jitter, until its patience is spent."""

    def __init__(self, place: str, patience: float) -> None:
        self._place, self._patience = place, patience
        self.reset()

    def reset(self) -> None:
        self._since, self._failures, self._spoke = time.monotonic(), 0, False

    def wait(self, failure: TransientError, patience: float | None = None) -> None:
        _refuse_local_fault(failure, self._place)
        waited = time.monotonic() - self._since
        left = min(self._patience, patience or self._patience) - waited
        if left <= 0 or failure.retry_after > left:
            asked = f", and told to wait {failure.retry_after:.0f} s" if failure.retry_after else ""
            raise StorageError(
                f"{self._place}: gave up after {self._failures + 1} attempt(s) in {waited:.0f} s ({failure}{asked}). "
                "Check the network and the endpoint, or raise the source's patience."
            ) from None
        delay = min(_LONGEST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2 ** min(self._failures, 20))
        delay = min(left, failure.retry_after + _jitter.uniform(delay / 2, delay))
        if waited + delay > _SPEAK_UP_SECONDS and not self._spoke:
            self._spoke = True
            logger.warning(f"{self._place}: {failure}. Retrying for up to {left:.0f} s more.")
        self._failures += 1
        pause(delay)


def retrying(attempt: Callable[[], T], place: str, options: SourceOptions) -> T:
    """For listing and opening. A host that cannot be reached at all is more likely mistyped than down."""
    backoff = Backoff(place, options.patience)
    unreachable_patience = None if "patience" in options.model_fields_set else _FIRST_CONTACT_SECONDS
    while True:
        try:
            return attempt()
        except TransientError as failure:
            backoff.wait(failure, unreachable_patience if failure.unreachable else None)
