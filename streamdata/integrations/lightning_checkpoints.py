"""Reads a fit's checkpoint before Lightning does, since the length of the run depends on the state in it.

A module may ask for that length in its `setup`, and under FSDP the optimizers are made before anything is restored.
"""

import inspect
from contextlib import suppress
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem


def coming_checkpoint() -> dict[str, Any]:
    """Without its tensors' values. It is empty for a new run, and for a format that only its strategy can read."""
    given = _arguments_of_run()
    if not (path := given.get("ckpt_path")):
        return {}
    with suppress(Exception):  # Lightning opens it next, and says what is wrong
        files = get_filesystem(path)
        with files.open(f"{path}/meta.pt" if files.isdir(path) else str(path), "rb") as file:
            return dict(torch.load(file, map_location="meta", weights_only=given.get("weights_only")))
    return {}


def _arguments_of_run() -> dict[str, Any]:
    """Lightning tells no hook of the path until it has loaded it, so the call stack is the only sign."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "Trainer._run":
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
