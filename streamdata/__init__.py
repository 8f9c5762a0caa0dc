"""One exact token stream, the same on any number of GPUs, straight from raw files."""

import importlib
from typing import TYPE_CHECKING, Any

from streamdata.support.errors import ConfigError, DataError, StateError, StorageError, StreamDataError

if TYPE_CHECKING:
    from streamdata.config import from_config
    from streamdata.insertion.ledger import Ledger
    from streamdata.integrations.huggingface.trainer import Trainer, TrainerMixin
    from streamdata.runtime.loading.loader import Loader
    from streamdata.stream import Stream, interleave, source

__version__ = "2.0.0"

__all__ = [
    "ConfigError",
    "DataError",
    "Ledger",
    "Loader",
    "StateError",
    "StorageError",
    "Stream",
    "StreamDataError",
    "Trainer",
    "TrainerMixin",
    "from_config",
    "interleave",
    "source",
]

# Imported on first use: torch and transformers take seconds, and the command line often needs neither.
_MODULES = {
    **dict.fromkeys(("Stream", "interleave", "source"), "stream"),
    **dict.fromkeys(("Trainer", "TrainerMixin"), "integrations.huggingface.trainer"),
    "from_config": "config",
    "Ledger": "insertion.ledger",
    "Loader": "runtime.loading.loader",
}


def __getattr__(name: str) -> Any:
    if name == "trm":
        return importlib.import_module("streamdata.trm")
    if name not in _MODULES:
        raise AttributeError(f"module 'streamdata' has no attribute '{name}'")
    return getattr(importlib.import_module(f"streamdata.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
