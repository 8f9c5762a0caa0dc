"""The options of `Stream.loader`."""

import os
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypedDict

from pydantic import Field, InstanceOf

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
    """The same for type checkers, in every call that passes them on."""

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
