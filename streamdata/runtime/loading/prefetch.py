"""Makes a loader's batches, on a thread ahead of the training loop."""

import os
from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple, TypedDict, cast

from pydantic import Field, InstanceOf

from streamdata.core.dense import Dense
from streamdata.insertion.overwrite import Written
from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.loading.batches import as_batch, as_items, kept_columns, rows_at_once, shifted, without_padding
from streamdata.runtime.loading.feed import Feed
from streamdata.runtime.run import Run
from streamdata.support.options import Options


class LoaderOptions(Options):
    batch_size: int = Field(1, ge=1)
    num_workers: int = Field(0, ge=0)
    prefetch_factor: int = Field(2, ge=1)
    pin_memory: bool = False
    drop_last: bool = False
    padding_free: bool = False
    shift: bool = False
    source_ids: bool = False
    relay: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    audit: str | os.PathLike[str] | None = None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | InstanceOf[BaseContext] | None = None


class LoaderKeywords(TypedDict, total=False):
    num_workers: int
    prefetch_factor: int
    pin_memory: bool
    drop_last: bool
    padding_free: bool
    shift: bool
    source_ids: bool
    relay: bool
    collate_fn: Callable[[list[Any]], Any] | None
    audit: str | os.PathLike[str] | None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | BaseContext | None


class Prepared(NamedTuple):
    content: Any  # None after the last batch, where the position has the final counts
    written: list[Written]
    blocks: Round  # that the content is from
    position: Position
    batch: Any  # for a `collate_fn`, its items


def prepared(feed: Feed, run: Run, options: LoaderOptions) -> Iterator[list[Prepared]]:
    """Batches in small groups, since passing one between threads costs about as much as making it."""
    size, group = options.batch_size, []
    most = max(1, rows_at_once(run) // size)
    while (content := feed.take(size)) is not None:
        shown: Any = shifted(cast(Dense, content)) if options.shift else content
        if options.collate_fn is not None:
            batch: Any = as_items(shown, run, source_ids=options.source_ids)
        elif options.padding_free:
            batch = without_padding(shown, shifted=options.shift) | kept_columns(shown, run)
        else:
            batch = as_batch(shown, run, source_ids=options.source_ids)
        group.append(Prepared(content, feed.written, feed.blocks, feed.position, batch))
        if len(group) == most or feed.in_hand < size:
            yield group
            group = []
    yield [Prepared(None, [], [], feed.position, None)]
