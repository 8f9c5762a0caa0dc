"""A loader's batches as the Trainer wants them, and checks that they mean to the model what they mean to the stream."""

from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import islice
from typing import Any, NoReturn

import torch
import transformers

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.dense import Dense
from streamdata.runtime.loading.batches import document_edges
from streamdata.runtime.loading.loader import Loader
from streamdata.runtime.loading.origins import PADDING
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn

Fields = dict[str, Any]

_TRAINS_PROMPTS = "so the prompts would be trained. The stream's rows are ready as they are: remove the data_collator."


class MissingFieldError(ConfigError, KeyError):
    """Still a KeyError, for code that tries a field and goes on without it."""

    __str__ = ConfigError.__str__


class FittedBatch(Fields):
    tokens: int | None = None  # without padding, where the batch is made of rows
    is_isolated = False

    def __missing__(self, name: str) -> NoReturn:
        raise MissingFieldError(
            f"The trainer needs '{name}' in each batch, and the stream's have {', '.join(self) or 'no fields'}. "
            "End the stream with tokenize or chat and then pack or pad, or for DPO with preferences. "
            "Or pass a data_collator that adds it."
        )


class Batches:
    """It is no DataLoader, so accelerate leaves it alone. `adapt` returns each batch as the model needs it."""

    is_at_last_batch = False

    def __init__(self, loader: Loader, stream: Stream, adapt: Callable[[Any], Any]) -> None:
        self.loader, self.dataset, self.batch_size, self._adapt = loader, stream, loader.batch_size, adapt

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """It reads one batch ahead, to know the last one. Training uses `run`."""
        running = self.run()
        batches = list(islice(running, 1))
        while batches:
            batch, batches = batches[0], list(islice(running, 1))
            self.is_at_last_batch = not batches
            yield batch

    def run(self) -> Generator[Any, None, None]:
        """Closing it stops the loader's workers."""
        for made in self.loader:
            batch = self._adapt(FittedBatch(made) if isinstance(made, dict) else made)
            if isinstance(batch, FittedBatch) and "input_ids" in batch and isinstance(self.loader._last_content, Dense):
                batch.tokens = int(self.loader._last_content.lengths.sum())
            yield batch


def pad_to_multiple(batch: Fields, multiple: int, padding_id: int) -> None:
    """Under isolation the padding is a document of its own."""
    ids = batch["input_ids"]
    if not (missing := -ids.shape[1] % multiple):
        return
    values = {"input_ids": padding_id, "labels": IGNORED_LABEL, "source_ids": PADDING}
    for name, field in batch.items():
        if torch.is_tensor(field) and field.shape == ids.shape:
            batch[name] = torch.nn.functional.pad(field, (0, missing), value=values.get(name, 0))
    if "position_ids" in batch:
        batch["position_ids"][:, -missing:] = torch.arange(missing, device="cpu")
    if "cu_seq_lens_q" in batch:
        batch["seq_idx"][:, -missing:] = len(batch["cu_seq_lens_q"]) - 1
        batch |= document_edges(batch["position_ids"])


class WatchedCollator:
    """Stock collators write labels of their own, which undoes a chat's masks and hides an EOS that is also padding."""

    def __init__(self, collate: Callable[[list[Any]], Any], unused_columns: set[str], *, has_prompts: bool) -> None:
        self._collate, self._has_prompts, self._checked = collate, has_prompts, False
        self._unused_columns = unused_columns
        if has_prompts and isinstance(collate, transformers.DataCollatorForLanguageModeling):
            raise ConfigError(f"DataCollatorForLanguageModeling writes labels of its own, {_TRAINS_PROMPTS}")

    def __call__(self, items: list[Any]) -> Any:
        if self._unused_columns:
            items = [{name: item[name] for name in item if name not in self._unused_columns} for item in items]
        if self._checked or not all(torch.is_tensor(item.get("labels")) for item in items):
            return self._collate(items)
        self._checked, before = True, sum(_labelled(item["labels"]) for item in items)
        batch = self._collate(items)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not torch.is_tensor(labels) or (after := _labelled(labels)) == before:
            return batch
        change = f"{after} tokens of the first batch, where the stream labels {before}"
        if self._has_prompts and after > before:
            raise ConfigError(f"The data_collator labels {change}, {_TRAINS_PROMPTS}")
        if not getattr(self._collate, "mlm", False):
            warn(
                f"The data_collator changes what is in the loss: {change}. A stream's rows are ready as they are, so "
                "unless that is meant, remove it."
            )
        return batch


def _labelled(labels: torch.Tensor) -> int:
    return int((labels != IGNORED_LABEL).sum())
