"""The key-value store in which the ranks of a job meet without a collective: torchrun's, or the process group's."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any

from streamdata.support.processes import PerProcess, importing

_STORE_TIMEOUT = timedelta(seconds=10)


def default_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return getattr(getattr(distributed, "group", None), "WORLD", None)


def _connect_to_torchrun() -> Any:
    with importing.get():
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

    with suppress(KeyError, RuntimeError, OSError, ValueError):
        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_STORE_TIMEOUT)
    return None


_torchrun_store = PerProcess(_connect_to_torchrun)


def job_store() -> Any:
    """None for a job of one rank."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None if os.environ.get("WORLD_SIZE") == "1" else _torchrun_store.get()
    if (group := default_group()) is None or group.size() == 1:
        return None
    store = group.get_group_store().clone()  # with a connection of its own, as this may be a forked worker
    store.set_timeout(_STORE_TIMEOUT)
    return store


def job_key(name: str) -> str:
    """A store outlives the attempts of an elastic job."""
    return f"streamdata/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
