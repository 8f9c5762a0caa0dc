"""What transformers' models need beside `position_ids` to keep the documents of a row apart.

With a cache they do not look for the documents' edges, so a batch has `use_cache=False`. Convolutions go by `seq_idx`.
"""

from collections.abc import MutableMapping
from typing import Any

import torch

ISOLATING_FIELDS = ("seq_idx", "use_cache")


def _document_numbers(position_ids: torch.Tensor) -> torch.Tensor:
    return (position_ids == 0).cumsum(-1, dtype=torch.int32) - 1


def _false() -> torch.Tensor:
    """A tensor survives a loop that moves each field to the device, and one without dimensions passes for a bool."""
    return torch.tensor(False, device="cpu")


def isolated_batch(batch: Any) -> Any:
    """A `collate_fn` may have made something else of the rows, which is then left alone."""
    if isinstance(batch, MutableMapping) and torch.is_tensor(batch.get("position_ids")):
        batch.setdefault("seq_idx", _document_numbers(batch["position_ids"]))
        batch.setdefault("use_cache", _false())
    return batch


def isolated_row(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"seq_idx": _document_numbers(row["position_ids"]), "use_cache": _false().as_subclass(_OneFalse)}


class _OneFalse(torch.Tensor):
    """However a DataLoader joins or slices these, the result is a single False."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in {"stack", "cat", "pad_sequence", "__getitem__"}:
            return _false().as_subclass(cls)
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
