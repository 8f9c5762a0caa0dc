"""The loader: batches from background workers, with a state as of the last batch handed out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, overload

import torch
import torch.distributed as dist
from pydantic import Field

from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.lanes.relay import check_group
from streamdata.runtime.lanes.replay import replay
from streamdata.runtime.lanes.sharding import Shard, check_batch, warn_of_repeated_work
from streamdata.runtime.loading.accelerate_support import PreparableLoader
from streamdata.runtime.loading.audit import AuditLog
from streamdata.runtime.loading.epoch_number import SharedEpoch, has_ended, marked_as_ended
from streamdata.runtime.loading.feed import Supply, open_feed
from streamdata.runtime.loading.isolation import isolated_batch
from streamdata.runtime.loading.origins import documents_in, source_names
from streamdata.runtime.loading.prefetch import LoaderOptions, prepared
from streamdata.runtime.loading.stats import SourceStats, by_source
from streamdata.runtime.loading.trained_place import OptimizerSteps, TrainedPlace
from streamdata.runtime.run import Run
from streamdata.runtime.states import resume as resuming
from streamdata.runtime.states.format import StateDict
from streamdata.runtime.states.gather import gathered
from streamdata.support.errors import ConfigError, StateError
from streamdata.support.options import Options
from streamdata.support.threads import Prefetch

_GROUPS_AHEAD = 2


class _Epoch(Options):
    epoch: int = Field(ge=0)


def checked_epoch(epoch: int, call: str = "with_epoch") -> int:
    return _Epoch.checked(call, {"epoch": epoch}).epoch


class Loader(PreparableLoader):
    """Made by `Stream.loader`.

    Iterating starts at the place last loaded or sought. After a loop that has run to its end, the next one starts over,
    and for a stream without a length it is the next epoch.
    """

    batch_size: int

    def __init__(self, run: Run, shard: Shard, epoch: SharedEpoch, options: LoaderOptions, group: Any = None) -> None:
        check_batch(run := run.up_to_date(), shard.world_size, options.batch_size)
        rows = run.require_rows("loader: audit") if options.audit is not None else run.program.rows
        if options.padding_free and not (rows and (rows.isolate or rows.strategy == "pad")):
            raise ConfigError("loader: padding_free needs rows of separate documents. Use pad, or pack(isolate=True).")
        if options.shift:
            run.require_rows("loader: shift")
        if options.source_ids and run.root.kind == "records":
            raise ConfigError("loader: source_ids marks tokens, and this stream has none. Add tokenize or chat.")
        self._relays = options.relay and shard.world_size > 1
        if self._relays:
            check_group(shard, group)
        else:
            warn_of_repeated_work(run, shard)
        super().__init__(options.batch_size, options.num_workers)
        self._run, self._shard, self._options, self._group = run, shard, options, group
        self._lanes = shard.hosted_lanes(run.lanes) if self._relays else shard.lanes(run.lanes)  # that it runs itself
        self._start = self._position = self._loaded = Position(epoch.number)
        self._stream_epoch, self._times_set = epoch, epoch.times_set
        self._trained: TrainedPlace | None = None
        self._open_loops: set[ExitStack] = set()
        self._ended = False
        self._running = ExitStack()
        self._last: tuple[range, Round] = (range(0), [])  # the rows of the last batch, and their blocks
        self._last_content: Any = None

    @property
    def batches_per_step(self) -> int:
        """How many of this rank's batches make one step: the gradient accumulation that the layout needs."""
        return self._run.timeline.batch_size(self.step) // self._round if self._run.length else 1

    @property
    def _round(self) -> int:
        """The rows in a batch of every rank."""
        return self._shard.world_size * self.batch_size

    @property
    def epoch(self) -> int:
        """The one that the next batch belongs to."""
        self._heed_stream()
        timeline = self._run.timeline
        return timeline.epoch_of(self._position.row) if timeline.epoch_starts else self._start.epoch

    @property
    def steps_per_epoch(self) -> list[int]:
        """Under `epochs`, how many steps each one has in this run."""
        if not (timeline := self._run.timeline).epoch_starts:
            raise TypeError("Only a stream that ends with epochs() knows the steps in each.")
        return timeline.steps_per_epoch

    @property
    def source_names(self) -> list[str]:
        """What the numbers in `source_ids` stand for: the sources, and then the experiments."""
        return source_names(self._run)

    @property
    def step(self) -> int:
        """The step that the next batch belongs to. Without `steps`, each batch is one."""
        row = self._position.row
        return self._run.timeline.step_of(row) if self._run.length else -(-row // self._round)

    def __len__(self) -> int:
        if (rows := self._run.timeline.rows) is None:
            raise TypeError("A stream without steps or epochs has no known length.")
        return rows // self._round

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._run = self._run.up_to_date()
        self._heed_stream()
        self._rewind()
        if self._checkpoints:
            self._checkpoints.before_loop()
        return self._batches(self._start, self._running)

    def _rewind(self) -> None:
        """Goes to where the next loop starts. Batches whose step is still under way stay untrained."""
        if self._trained:
            self._trained.reset(self._start if self._epoch_is_over() else self._saved_place())
        self._position, self._running, self._ended = self._start, ExitStack(), False

    def _batches(self, start: Position, running: ExitStack) -> Iterator[Any]:
        run, shard, options = self._run, self._shard, self._options
        with running:
            self._require_current(running)
            self._open_loops.add(running)
            running.callback(self._open_loops.remove, running)
            audit = options.audit and AuditLog(Path(options.audit), run, shard, start.epoch)
            if audit:
                running.enter_context(closing(audit))
            supply = Supply(
                options.num_workers,
                options.prefetch_factor,
                options.multiprocessing_context,
                self._relays,
                self._group,
                options.source_ids,
                keeps_bookmarks=True,
            )
            feed = running.enter_context(open_feed(run, shard, start, supply))
            ahead = running.enter_context(closing(Prefetch(prepared(feed, run, options), _GROUPS_AHEAD)))
            for content, written, blocks, position, batch in chain.from_iterable(ahead):
                self._saved_place()  # notes a step that has ended since the last batch
                if content is None or (options.drop_last and len(content) < options.batch_size):
                    if content is not None:
                        run.notices.warn(f"drop_last left out the last {len(content)} row(s) of each rank.")
                    self._position = position
                    continue
                batch = self._finished(batch)
                if audit:
                    audit.record(self._position.row, content, written)
                self._last = (range(self._position.row + shard.rank, position.row, shard.world_size), blocks)
                self._last_content = content
                self._position = position  # last, so that a batch that fails on its way is not taken for handed out
                yield batch
                self._require_current(running)
        self._start, self._ended = Position(start.epoch + (not run.length and not run.validates)), True

    def _require_current(self, running: ExitStack) -> None:
        if self._running is not running:
            raise StateError("The loader was moved or started again during this loop. Start a new loop.")

    def _finished(self, batch: Any) -> Any:
        """On the training thread, whose random state a `collate_fn` may draw from, and whose device pinning needs."""
        if self._options.collate_fn is not None:
            batch = self._options.collate_fn(batch)
        if self._options.padding_free or (self._run.program.rows and self._run.program.rows.isolate):
            batch = isolated_batch(batch)
        device = self._options.pin_memory and torch.accelerator.current_accelerator(check_available=True)
        if device and device.type != "mps":  # which shares its memory with the CPU, and cannot pin
            return torch.utils.data._utils.pin_memory.pin_memory(batch)
        return batch

    def documents(self) -> list[dict[str, Any]]:
        """The pieces of the last batch: `row` in the batch, `start` and `stop` in the row, `source`, `file`, `line`."""
        rows, blocks = self._last
        found = [piece for block in blocks for piece in documents_in(self._run, block, rows)]
        return sorted(found, key=lambda piece: (piece["row"], piece["start"]))

    def close(self) -> None:
        """Stop the workers and threads of the present loop. The state stays, and a new loop goes on from it."""
        if not self._ended:
            self._running.close()
            self._start, self._running = self._position, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the present one keeps a place that was loaded or sought."""
        if checked_epoch(epoch, "set_epoch") == self.epoch:
            if self._ended and not self._run.length:
                self._rewind()
            return
        if self._run.timeline.epoch_starts:
            raise StateError(
                f"set_epoch({epoch}): under epochs, one loop goes through all of them, and this loader is in epoch "
                f"{self.epoch}. Remove the loop over epochs; to jump, use seek(step)."
            )
        was_loaded = self._position is self._loaded and self._loaded.epoch == epoch  # at the end of that epoch
        self._move(self._loaded if was_loaded else Position(epoch))

    def _heed_stream(self) -> None:
        """Follows `set_epoch` of the stream that the loader was made from."""
        if self._times_set != self._stream_epoch.times_set:
            self._times_set = self._stream_epoch.times_set
            self.set_epoch(self._stream_epoch.number)

    def follow(self, steps: torch.optim.Optimizer | Callable[[], object]) -> Self:
        """From now on a state is the place of the last finished step, even if it is saved in the middle of the next.

        `steps` is the optimizer, or a function that gives the number of steps taken. Take a step's batches only
        after the step before it.

            loader = stream.loader(8).follow(optimizer)
        """
        self._trained = TrainedPlace(steps if callable(steps) else OptimizerSteps(steps), self._position)
        return self

    def _saved_place(self) -> Position:
        return self._trained.given(self._position) if self._trained else self._position

    def _epoch_is_over(self) -> bool:
        """Whether the next loop is the next epoch, and the saved place has had all of this one."""
        place = self._saved_place()
        whole = place is self._position or place.row >= self._last[0].stop
        return self._ended and self._start.epoch > place.epoch and whole

    def seek(self, step: int) -> None:
        """Go to the start of a step without a state, from the nearest bookmark or place that the loader knows."""
        first, end = self._run.timeline.first_step, self._run.timeline.end_step
        if isinstance(step, bool) or not isinstance(step, int) or step < first:
            raise StateError(f"seek({step!r}): give a whole number from {first} up, the run's first step.")
        if end is not None and step > end:
            raise StateError(f"seek({step}): the run ends at step {end}. Make it longer.")
        row = self._run.timeline.row_of(step) if self._run.length else step * self._round
        self._move(replay(self._run, self._lanes, [self._position, self._start, self._loaded], row))

    def state_dict(self) -> StateDict:
        """This rank's place after its last batch, or under `follow` its last step. JSON-safe, and without data."""
        state = resuming.save(self._run, self._shard, self._saved_place())
        return marked_as_ended(state) if self._epoch_is_over() else state

    @overload
    def gather_state(self) -> StateDict: ...

    @overload
    def gather_state(self, dst: int | None) -> StateDict | None: ...

    def gather_state(self, dst: int | None = None) -> StateDict | None:
        """The place of all ranks, which any layout can load. Every rank must call this after the same batch.

        With `dst`, only that rank of the group gets it, and the others get None.
        """
        own, shard = self.state_dict(), self._shard
        if shard.world_size == 1 or (not dist.is_initialized() and len(own["lanes"]) == self._run.lanes):
            return (
                own
                if dst is None or dst == (dist.get_rank(self._group) if dist.is_initialized() else shard.rank)
                else None
            )
        return gathered(own, shard.hosted_lanes(self._run.lanes), self._group, dst)

    def load_state_dict(self, state_dict: StateDict | list[StateDict]) -> None:
        """Go on from a `state_dict()`, a `gather_state()`, or a list of every rank's `state_dict()`."""
        run, loaded = resuming.load(self._run, state_dict, self._lanes, self._round)
        check_batch(run, self._shard.world_size, self.batch_size)  # the state's past may have moved the first step
        self._run, self._loaded = run, loaded
        self._move(self._loaded)
        if has_ended(state_dict):
            self._start, self._ended = Position(self._loaded.epoch + 1), True

    def _restore(self, state: Any) -> None:
        """Loads a checkpoint's state, unless it is the one that the stream continues, and so starts at."""
        continued = self._run.continued
        if not (continued and continued.starts_at(state)):
            self.load_state_dict(state)

    def stats(self) -> SourceStats:
        """For each source, over this rank's lanes: `records` read, `delivered`, `tokens`, `passes` and `drops`."""
        run, position, lanes = self._run, self._position, self._shard.lanes(self._run.lanes)
        if position.row and len(position.blocks) < len(lanes):  # a state's counts stop where it would start reading
            position = self._position = replace(replay(run, lanes, [position], position.row), given=position.given)
        return by_source(run, position.counts(), len(lanes))

    def _move(self, position: Position) -> None:
        self._running.close()
        self._start, self._position, self._running = position, position, ExitStack()
        self._ended, self._times_set = False, self._stream_epoch.times_set
        if self._trained:
            self._trained.reset(position)
