"""A loader's batches as the Trainer wants them, and checks that they mean to the model what they mean to the stream."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NoReturn

import torch

from streamdata.core.chunks import IGNORED_LABEL
from streamdata.core.errors import ConfigError
from streamdata.core.log import warn
from streamdata.runtime.loading.loader import Loader
from streamdata.stream import Stream

Fields = dict[str, Any]


class MissingFieldError(ConfigError, KeyError):
    """Still a KeyError, for code that tries a field and goes on without it."""

    __str__ = ConfigError.__str__


class _Batch(Fields):
    def __missing__(self, name: str) -> NoReturn:
        raise MissingFieldError(
            f"The trainer needs '{name}' in each batch, and the stream's have {', '.join(self) or 'no fields'}. "
            "End the stream with tokenize or chat and then pack or pad, or for DPO with preferences. "
            "Or pass a data_collator that adds it."
        )


class Batches:
    """It is no DataLoader, so accelerate leaves it alone. `adapt` changes each batch in place."""

    def __init__(self, loader: Loader, stream: Stream, adapt: Callable[[Fields], None]) -> None:
        self.loader, self.dataset, self.batch_size, self._adapt = loader, stream, loader.batch_size, adapt

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self.run()

    def run(self) -> Generator[Any, None, None]:
        """Closing it stops the loader's workers."""
        for made in self.loader:
            batch = _Batch(made) if isinstance(made, dict) else made
            self._adapt(batch)
            yield batch


class WatchedCollator:
    """Stock collators write labels of their own, which undoes a chat's masks and hides an EOS that is also padding."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate, self._checked = collate, False

    def __call__(self, items: list[Any]) -> Any:
        if self._checked or not all(torch.is_tensor(item.get("labels")) for item in items):
            return self._collate(items)
        self._checked, before = True, sum(_labelled(item["labels"]) for item in items)
        batch = self._collate(items)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if torch.is_tensor(labels) and (after := _labelled(labels)) != before:
            warn(
                f"The data_collator changes what is in the loss: {after} tokens of the first batch, where the stream "
                f"labels {before}. A stream's rows are ready as they are, so unless that is meant, remove it."
            )
        return batch


def _labelled(labels: torch.Tensor) -> int:
    return int((labels != IGNORED_LABEL).sum())
