"""Tries whether a model keeps the documents of a row apart, which depends on its layers and kernels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from streamdata.runtime.loading.batches import document_edges
from streamdata.runtime.loading.isolation import isolated_batch
from streamdata.support.errors import ConfigError, first_line

_LENGTH = 8  # of each document in the trial
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_REMEDY = "Give each document a row of its own, with pad and without padding_free, or pack without isolate."


def text_config(model: Any) -> Any:
    """None for a model that is not one of transformers'."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def needs_flat_batches(config: Any) -> bool:
    """Recurrent, convolution and sparse attention layers find the edges of documents only in a batch of one row."""
    return bool(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS)


def require_isolation(
    model: torch.nn.Module, batch: Mapping[str, Any], forward: Callable[..., Any] | None = None
) -> None:
    """Raises a ConfigError if, in batches of this form, one document changes the model's logits for the next.

    `batch` is any batch of the stream, on the model's device. `forward` runs the model, if a wrapper must do that.
    It takes two forward passes over a few tokens, and leaves the model and the random state as they were.

        require_isolation(model, next(iter(loader)))
    """
    name, device = type(model).__name__, batch["input_ids"].device
    try:
        with _evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = [(forward or model)(**_trial_batch(batch, first_id, device)) for first_id in (10, 30)]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} cannot take rows of isolated documents: {first_line(error)}. {_REMEDY}") from error
    logits: list[Any] = [output.get("logits") if isinstance(output, Mapping) else None for output in outputs]
    if logits[0] is None or logits[0].shape[1:2] != (2 * _LENGTH,):
        return  # it scores no tokens
    before, after = (scores[:, _LENGTH:].float().nan_to_num(neginf=0) for scores in logits)
    if (moved := float((before - after).abs().max())) > _tolerance(model) * float(before.abs().max()):
        flatten = "" if "cu_seq_lens_q" in batch else " If it needs flat batches, pass padding_free=True to the loader."
        raise ConfigError(
            f"{name} does not keep the documents of a row apart: changing one moved the next one's logits by "
            f"{moved:.2g}.{flatten} {_REMEDY}"
        )


def _trial_batch(like: Mapping[str, Any], first_id: int, device: torch.device) -> dict[str, Any]:
    """Two documents a row, of which `first_id` changes only the first."""
    places, rows = torch.arange(_LENGTH, device="cpu"), min(2, len(like["input_ids"]))
    ids, positions = torch.cat([places + first_id, places + 20]).repeat(rows, 1), places.repeat(rows, 2)
    fields = isolated_batch({"input_ids": ids, "position_ids": positions}) | document_edges(positions[:1])
    fields |= {"attention_mask": torch.ones_like(ids)}
    return {
        name: value.to(device) if torch.is_tensor(value) else value for name, value in fields.items() if name in like
    }


def _tolerance(model: torch.nn.Module) -> float:
    """Experts and quantized layers round a token's values in a way that depends on the other tokens of the batch."""
    has_experts = any("expert" in name for name, _ in model.named_modules())
    lower_precision = torch.get_float32_matmul_precision() != "highest" or any(
        weights.dtype != torch.float32 for weights in model.parameters()
    )
    autocast = hasattr(model, "_original_forward")  # as accelerate marks it
    rounds_with_others = getattr(model, "is_quantized", False) or (has_experts and (lower_precision or autocast))
    return 5e-2 if rounds_with_others else 1e-5


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
