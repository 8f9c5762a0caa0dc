"""Lanes in torch DataLoader workers. A round crosses to the training process as one block of shared memory."""

import gc
import multiprocessing
import os
import pickle
import threading
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import accumulate, cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streamdata.core.errors import ConfigError, StreamDataError, first_line
from streamdata.runtime.lanes import Position, Round, threaded_rounds, threads_for
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard

_LEAST_SHARED_BYTES = 1 << 12


class _Parcel(NamedTuple):
    """Pickled by us: what the queue's own thread fails to pickle is dropped, and the reader waits for ever."""

    pickled: bytes
    memory: torch.Tensor
    spans: list[tuple[int, int]]

    def open(self) -> Any:
        shared = self.memory.numpy()
        return pickle.loads(self.pickled, buffers=[shared[start:stop].copy() for start, stop in self.spans])


class _Slot:
    """Shared memory for one parcel after another: fresh pages would cost more than the copying."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def pack(self, value: object) -> _Parcel:
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if small := buffer.raw().nbytes < _LEAST_SHARED_BYTES:
                return small
            large.append(buffer.raw())
            return False

        pickled = pickle.dumps(value, protocol=5, buffer_callback=stays_inside)
        edges = [0, *accumulate(map(len, large))]
        if edges[-1] > len(self._memory):
            storage = torch.UntypedStorage._new_shared(edges[-1] * 9 // 8)
            self._memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        for (start, stop), view in zip(pairwise(edges), large, strict=True):
            self._memory.numpy()[start:stop] = np.frombuffer(view, dtype=np.uint8)
        return _Parcel(pickled, self._memory, list(pairwise(edges)))


class _Lanes(IterableDataset[_Parcel]):
    def __init__(self, run: Run, shard: Shard, position: Position, slots: int) -> None:
        self._run, self._shard, self._position, self._slots = run, shard, position, slots

    def __iter__(self) -> Iterator[_Parcel]:
        worker = get_worker_info()
        assert worker is not None
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        lanes = self._shard.lanes(self._run.lanes)[worker.id :: worker.num_workers]
        threads = threads_for(len(lanes), worker.num_workers)
        gc.freeze()  # or the collector would touch, and so copy, every object of the parent
        slots = cycle([_Slot() for _ in range(self._slots)])
        try:
            for blocks in threaded_rounds(self._run, self._shard, self._position, lanes, threads=threads, depth=1):
                yield next(slots).pack(blocks)
        except StreamDataError as error:
            if error.__cause__ is not None:  # a user's function failed; its traceback cannot be pickled
                error.add_note("".join(traceback.format_exception(error.__cause__)))
            yield _Slot().pack(error)


def _exit_with_parent() -> None:
    """torch looks for a dead parent only between items, and a worker may be minutes into a retry."""
    if (parent := multiprocessing.parent_process()) is not None:
        launcher = os.getppid()
        while parent.is_alive() and os.getppid() == launcher:
            parent.join(0.5)
        os._exit(1)


def _as_it_is(parcel: _Parcel) -> _Parcel:
    return parcel


def worker_rounds(
    run: Run, shard: Shard, position: Position, *, workers: int, depth: int, context: Any
) -> Generator[Round, None, None]:
    slots = depth + 2  # a worker has at most `depth` parcels on the way, and the reader is opening one
    mapped: deque[torch.Tensor] = deque(maxlen=slots * workers)  # torch reuses a mapping while it is held
    loader = DataLoader(
        _Lanes(run, shard, position, slots),
        batch_size=None,
        num_workers=workers,
        prefetch_factor=depth,
        collate_fn=_as_it_is,  # type: ignore[arg-type]
        multiprocessing_context=context,
        generator=torch.Generator(),  # or each start would draw from, and so move, the training's random state
    )
    try:
        parcels = iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"The stream cannot be sent to a worker: {first_line(error)}. "
            "Define its functions at the top level of a module, or use num_workers=0."
        ) from None
    try:
        # The workers take turns, and each gives one parcel a round.
        while True:
            blocks: Round = []
            for parcel in islice(parcels, workers):
                mapped.append(parcel.memory)
                if isinstance(content := parcel.open(), Exception):
                    raise content
                blocks += content
            if not blocks:
                return
            yield blocks
    finally:
        _shut_down(parcels)


def _shut_down(parcels: Any) -> None:
    """At once: torch would give each busy worker five seconds."""
    if os.getpid() != getattr(parcels._workers[0], "_parent_pid", None):
        return  # a copy in a forked child
    with suppress(RuntimeError):  # torch reports a dead worker wherever the signal finds the main thread
        if parcels._worker_pids_set:
            torch._C._remove_worker_pids(id(parcels))
            parcels._worker_pids_set = False
    for worker in parcels._workers:
        worker.kill()
    parcels._shutdown_workers()
