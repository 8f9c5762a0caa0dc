"""Makes a loader's batches, on a thread ahead of the training loop."""

import os
from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple, TypedDict, cast

from pydantic import Field, InstanceOf

from streamdata.core.dense import Dense
from streamdata.core.options import Options
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position
from streamdata.runtime.loading.batches import as_batch, as_items, rows_at_once, without_padding
from streamdata.runtime.loading.feed import Feed
from streamdata.runtime.run import Run


class LoaderOptions(Options):
    batch_size: int = Field(1, ge=1)
    num_workers: int = Field(0, ge=0)
    prefetch_factor: int = Field(2, ge=1)
    pin_memory: bool = False
    drop_last: bool = False
    padding_free: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    audit: str | os.PathLike[str] | None = None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | InstanceOf[BaseContext] | None = None


class LoaderKeywords(TypedDict, total=False):
    num_workers: int
    prefetch_factor: int
    pin_memory: bool
    drop_last: bool
    padding_free: bool
    collate_fn: Callable[[list[Any]], Any] | None
    audit: str | os.PathLike[str] | None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | BaseContext | None


class Prepared(NamedTuple):
    content: Any  # None after the last batch, where the position has the final counts
    written: list[Written]
    position: Position
    batch: Any  # for a `collate_fn`, its items


def prepared(feed: Feed, run: Run, options: LoaderOptions) -> Iterator[list[Prepared]]:
    """Batches in small groups, since passing one between threads costs about as much as making it."""
    size, group = options.batch_size, []
    most = max(1, rows_at_once(run) // size)
    while (content := feed.take(size)) is not None:
        if options.collate_fn is not None:
            batch: Any = as_items(content, run)
        else:
            batch = without_padding(cast(Dense, content)) if options.padding_free else as_batch(content, run)
        group.append(Prepared(content, feed.written, feed.position, batch))
        if len(group) == most or feed.in_hand < size:
            yield group
            group = []
    yield [Prepared(None, [], feed.position, None)]
