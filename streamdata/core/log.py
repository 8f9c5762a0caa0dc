"""The package's logger, and warnings that a job prints once instead of once per rank."""

import logging
import os
import sys

logger = logging.getLogger("streamdata")


def launched_as() -> tuple[int, int]:
    """This process's global rank and world size, from torch.distributed or else torchrun's environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def warn(message: str) -> None:
    if launched_as()[0] == 0:
        logger.warning(message)


class Notices:
    """Warns of each thing once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)
