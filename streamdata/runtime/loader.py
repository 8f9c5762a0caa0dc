"""The loader: batches from background workers, with a state as of the last batch handed out."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import Field

from streamdata.core.background import Prefetch
from streamdata.core.errors import ConfigError, StateError
from streamdata.core.options import Options
from streamdata.runtime import state as states
from streamdata.runtime.audit import AuditLog
from streamdata.runtime.counts import SourceStats, by_source
from streamdata.runtime.feed import Feed, Place
from streamdata.runtime.lanes import Position, Round
from streamdata.runtime.preparing import LoaderOptions, prepared
from streamdata.runtime.replay import replay
from streamdata.runtime.rounds import threaded_rounds
from streamdata.runtime.run import Run
from streamdata.runtime.sharding import Shard, check_batch
from streamdata.runtime.workers import worker_rounds
from streamdata.transforms.pack import Pad

_GROUPS_AHEAD = 2


class _Epoch(Options):
    epoch: int = Field(ge=0)


def checked_epoch(epoch: int) -> int:
    return _Epoch.checked("with_epoch", {"epoch": epoch}).epoch


class Loader:
    """Made by `Stream.loader`.

    Iterating starts at the place last loaded or sought. Once an epoch has run to its end, that is its start again.
    """

    def __init__(self, run: Run, shard: Shard, epoch: int, options: LoaderOptions, group: Any = None) -> None:
        check_batch(run, shard.world_size, options.batch_size)
        if options.audit is not None and run.packing is None:
            raise ConfigError("loader: audit logs rows, and this stream has none. Add pack or pad.")
        if options.padding_free and not (run.packing and (run.packing.isolate or isinstance(run.packing, Pad))):
            raise ConfigError("loader: padding_free needs rows of separate documents. Use pad, or pack(isolate=True).")
        run.prepare()
        self._run, self._shard, self._options, self._group = run, shard, options, group
        self._lanes = shard.lanes(run.lanes)
        self._start = Position(epoch)
        self._place, self._running = Place.at(self._start), ExitStack()

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def batches_per_step(self) -> int:
        """How many of this rank's batches make one step: the gradient accumulation that the layout needs."""
        steps = self._run.steps
        return steps.global_batch_size // (self._shard.world_size * self.batch_size) if steps else 1

    @property
    def epoch(self) -> int:
        return self._start.epoch

    @property
    def step(self) -> int:
        """The step that the next batch belongs to. Without `steps`, each batch is one."""
        row = self._place.row
        step = states.step_of(self._run, row)
        return -(-row // (self._shard.world_size * self.batch_size)) if step is None else step

    def __len__(self) -> int:
        if self._run.steps is None:
            raise TypeError("A stream without steps has no known length.")
        return self._run.steps.rows // (self._shard.world_size * self.batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._place, self._running = Place.at(self._start), ExitStack()
        return self._batches(self._start, self._running)

    def _batches(self, start: Position, running: ExitStack) -> Iterator[Any]:
        run, shard, options = self._run, self._shard, self._options
        with running:
            self._require_current(running)
            audit = options.audit and AuditLog(Path(options.audit), run, shard, start.epoch)
            if audit:
                running.enter_context(closing(audit))
            feed = Feed(run, shard, start, running.enter_context(self._rounds(start)))
            ahead = running.enter_context(closing(Prefetch(prepared(feed, run, options), _GROUPS_AHEAD)))
            for content, written, place, batch in chain.from_iterable(ahead):
                row, self._place = self._place.row, place
                if content is None:
                    break
                if options.drop_last and len(content) < options.batch_size:
                    run.notices.warn(f"drop_last left out the last {len(content)} row(s) of each rank.")
                    continue
                if audit:
                    audit.record(row, content, written)
                yield self._finished(batch)
                self._require_current(running)
        self._start = Position(start.epoch)

    def _rounds(self, start: Position) -> AbstractContextManager[Iterator[Round]]:
        run, shard, depth = self._run, self._shard, self._options.prefetch_factor
        if workers := min(self._options.num_workers, len(self._lanes)):
            context = self._options.multiprocessing_context
            return worker_rounds(run, shard, start, workers=workers, depth=depth, context=context)
        return threaded_rounds(run, shard, start, depth=depth)

    def _require_current(self, running: ExitStack) -> None:
        if self._running is not running:
            raise StateError("The loader was moved or started again during this loop. Start a new loop.")

    def _finished(self, batch: Any) -> Any:
        """On the training thread, whose random state a `collate_fn` may draw from, and whose device pinning needs."""
        if self._options.collate_fn is not None:
            batch = self._options.collate_fn(batch)
        if self._options.pin_memory and torch.cuda.is_available():
            return torch.utils.data._utils.pin_memory.pin_memory(batch)
        return batch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the present one keeps a place that was loaded or sought."""
        if checked_epoch(epoch) != self.epoch:
            self._move(Position(epoch))

    def seek(self, step: int) -> None:
        """Go to the start of a step without a state, by replaying this rank's lanes up to it."""
        steps = self._run.steps
        first, rows = (steps.step_offset, steps.global_batch_size) if steps else (0, 0)
        if isinstance(step, bool) or not isinstance(step, int) or step < first:
            raise StateError(f"seek({step!r}): give a whole number from {first} up, the run's first step.")
        if steps and step > first + steps.num_steps:
            raise StateError(f"seek({step}): the run ends at step {first + steps.num_steps}. Raise num_steps.")
        row = (step - first) * (rows or self._shard.world_size * self.batch_size)
        self._move(replay(self._run, self._lanes, self._position(), row))

    def state_dict(self) -> states.StateDict:
        """This rank's place, as of the last batch handed out. It is JSON-safe and holds no data."""
        return states.save(self._run, self._shard, self._position())

    def gather_state(self) -> states.StateDict:
        """The place of all ranks, which any layout can load. Every rank must call this after the same batch."""
        own = self.state_dict()
        if self._shard.world_size == 1:
            return own
        if not dist.is_initialized():
            if len(own["lanes"]) == self._run.lanes:
                return own
            raise StateError(
                "gather_state needs torch.distributed. Call init_process_group, "
                "or collect each rank's state_dict() and load the list."
            )
        gathered: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(gathered, own, group=self._group)
        return states.combine(gathered)

    def load_state_dict(self, state_dict: states.StateDict | list[states.StateDict]) -> None:
        """Go on from a `state_dict()`, a `gather_state()`, or a list of every rank's `state_dict()`."""
        self._run, position = states.load(self._run, self._shard, self.batch_size, state_dict)
        self._run.prepare()
        self._move(position)

    def stats(self) -> SourceStats:
        """For each source, over this rank's lanes: `records` read, `delivered`, `tokens`, `passes` and `drops`."""
        return by_source(self._run, self._place.counts(self._run.lanes), len(self._lanes))

    def _position(self) -> Position:
        return self._place.position(self._run.lanes)

    def _move(self, position: Position) -> None:
        self._running.close()
        self._start, self._place, self._running = position, Place.at(position), ExitStack()
