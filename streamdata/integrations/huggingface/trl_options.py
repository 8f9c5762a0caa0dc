"""What TRL's trainers do to a data set, and a stream does for itself."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from streamdata.stream import Stream
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn

_REPLACED_BY = {
    "max_length": "the length given to pad or pack",
    "truncation_mode": "pad(overflow=...)",
    "packing": "pack",
    "packing_strategy": "pack(strategy=...)",
    "eval_packing": "pack",
    "assistant_only_loss": "chat, which labels only the answers",
    "completion_only_loss": "chat, which labels only the answers",
    "dataset_text_field": "tokenize(column=...)",
    "eos_token": "tokenizer",
    "chat_template_path": "chat(template=...)",
    "shuffle_dataset": "shuffle",
    "formatting_func": "format",
}


def is_trl(trainer: type) -> bool:
    return any(base.__module__.startswith("trl.") for base in trainer.__mro__)


def require_trainer_of_tokens(trainer: type) -> None:
    """TRL's other trainers sample, repeat or pair up their records as they load them."""
    names = [base.__name__ for base in trainer.__mro__ if base.__module__.startswith("trl.")]
    if names and not {"SFTTrainer", "DPOTrainer", "RewardTrainer"} & set(names):
        raise ConfigError(
            f"TRL's {names[0]} makes its own batches from records, so it takes no stream. Give it "
            "stream.to_hf(), of a stream that is not tokenized, and set max_steps. It needs no mixin."
        )


def warn_of_replaced(args: Any, keywords: Mapping[str, Any], stream: Any) -> None:
    changed = {field.name for field in dataclasses.fields(args) if getattr(args, field.name) != field.default}
    for name, replacement in _REPLACED_BY.items():
        if value := getattr(args, name) if name in changed else keywords.get(name):
            warn(f"{name}={value!r} has no effect on a stream. It is replaced by the stream's {replacement}.")
    rows = stream._run.program.rows if isinstance(stream, Stream) else None
    if getattr(args, "padding_free", False) and not (rows and (rows.isolate or rows.strategy == "pad")):
        warn("padding_free=True has no effect on this stream. End it with pad, or pack(isolate=True).")


def for_streams_alone(args: Any) -> Any:
    """Without the options for which TRL would examine, or refuse, data that it never sees."""
    if not any(getattr(args, name, False) for name in ("assistant_only_loss", "packing", "padding_free")):
        return args
    plain = copy.copy(args)
    plain.assistant_only_loss, plain.packing, plain.max_length = False, False, None
    return plain
