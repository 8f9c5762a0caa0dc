"""Tool-calling data for a classifier: a tokenizer, an indexed dataset, a collator and a loader."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamdata.trm.collator import TRMCollator, create_dataloader
    from streamdata.trm.dataset import TRMToolCallingDataset
    from streamdata.trm.tokenizer import TRMTokenizer

__all__ = ["TRMCollator", "TRMTokenizer", "TRMToolCallingDataset", "create_dataloader"]

# Imported on first use: training a tokenizer needs no torch.
_MODULES = {
    "TRMCollator": "collator",
    "TRMTokenizer": "tokenizer",
    "TRMToolCallingDataset": "dataset",
    "create_dataloader": "collator",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'streamdata.trm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"streamdata.trm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
