"""Warnings and progress bars, which a job prints once instead of once per rank."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamdata.support.redaction import without_secrets

Progress = Callable[[float, float | None], None]  # how much is done, and out of how much if that is known

logger = logging.getLogger("streamdata")
_held: deque[str] | None = None


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


logger.addFilter(_hide_secrets)


def launched_as() -> tuple[int, int]:
    """This process's global rank and world size, from torch.distributed or else torchrun's environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def warn(message: str) -> None:
    if _held is not None:
        _held.append(message)
    elif launched_as()[0] == 0:
        logger.warning(message)


def hold_warnings() -> deque[str]:
    """For a worker: from now on its warnings gather here, so that the training process can give each just once."""
    global _held
    _held = deque()
    return _held


class Notices:
    """Warns of each thing once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)


@contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """On stderr, and only if that is a terminal."""
    from tqdm import tqdm

    with tqdm(desc=description, disable=launched_as()[0] > 0 or None, leave=False, unit="", unit_scale=True) as bar:

        def update(done: float, total: float | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
