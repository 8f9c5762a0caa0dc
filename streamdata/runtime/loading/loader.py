"""The loader: batches from background workers, with a state as of the last batch handed out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, Self, overload

import torch
import torch.distributed as dist
from pydantic import Field

from streamdata.core.counts import Counts, summed
from streamdata.runtime.lanes.blocks import Position, Round
from streamdata.runtime.lanes.relay import check_group
from streamdata.runtime.lanes.replay import replay
from streamdata.runtime.lanes.sharding import Shard, check_batch, warn_of_repeated_work
from streamdata.runtime.loading.accelerate_support import PreparableLoader
from streamdata.runtime.loading.audit import AuditLog
from streamdata.runtime.loading.batches import prepared
from streamdata.runtime.loading.epoch_number import SharedEpoch
from streamdata.runtime.loading.feed import Supply, open_feed
from streamdata.runtime.loading.isolation import isolated_batch
from streamdata.runtime.loading.kept_rounds import kept_rounds_of
from streamdata.runtime.loading.options import LoaderOptions
from streamdata.runtime.loading.origins import documents_in, source_names
from streamdata.runtime.loading.stats import SourceStats, as_metrics, by_source, of_chain
from streamdata.runtime.loading.trained_place import LoopProgress, OptimizerSteps, TrainedPlace
from streamdata.runtime.loading.waiting import WaitMeter
from streamdata.runtime.program.length import Steps
from streamdata.runtime.run import Run
from streamdata.runtime.states import resume as resuming
from streamdata.runtime.states.format import StateDict, has_ended, marked_as_ended
from streamdata.runtime.states.gather import RankCounts, gathered, gathered_counts
from streamdata.support.errors import ConfigError, StateError
from streamdata.support.options import Options
from streamdata.support.threads import Prefetch

_GROUPS_AHEAD = 2


class _Epoch(Options):
    epoch: int = Field(ge=0)


def checked_epoch(epoch: int, call: str = "with_epoch") -> int:
    return _Epoch.checked(call, {"epoch": epoch}).epoch


class Loader(PreparableLoader):
    """One rank's batches, made ahead of the loop, with a place that can be saved. Get one from `Stream.loader`.

    A loop starts at the place that was last loaded or sought. After a `break` from training, the next loop goes on from
    the last optimizer step. After a loop that has run to its end, the next one starts over, and for a stream without a
    length it is the next epoch. A validation stream is read once: up to 256 MiB of its rows stay in memory.

    Example:
        loader = stream.loader(8, num_workers=4)
        for batch in loader:
            loss = model(**batch).loss
    """

    batch_size: int

    def __init__(
        self,
        run: Run,
        shard: Shard,
        epoch: SharedEpoch,
        options: LoaderOptions,
        group: Any = None,
        *,
        evaluates: bool = False,
    ) -> None:
        self._memory = kept_rounds_of(run, shard) if run.validates or evaluates else None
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
        self._progress: LoopProgress | None = None  # of the last loop, while it is neither ended nor closed
        self._left_at: Position | None = None  # where training last left a loop early
        self._open_loops: set[ExitStack] = set()
        self._ended = False
        self._running = ExitStack()
        self._last: tuple[range, Round] = (range(0), [])  # the rows of the last batch, and their blocks
        self._last_content: Any = None
        self._wait_meter = WaitMeter(shard, options)

    @property
    def batches_per_step(self) -> int:
        """How many of this rank's batches make the next step: the gradient accumulation that the layout needs.

        Example:
            (loss / loader.batches_per_step).backward()
        """
        return self._run.timeline.batch_size(self.step) // self._round if self._run.length else 1

    @property
    def _round(self) -> int:
        """The rows in a batch of every rank."""
        return self._shard.world_size * self.batch_size

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to, counted from 0.

        Example:
            print(f"epoch {loader.epoch}, step {loader.step}")
        """
        self._heed_stream()
        timeline = self._run.timeline
        return timeline.epoch_of(self._position.row) if timeline.epoch_starts else self._start.epoch

    @property
    def steps_per_epoch(self) -> list[int]:
        """For a stream that ends with `epochs`, how many steps each epoch has in this run.

        Example:
            total_steps = sum(loader.steps_per_epoch)
        """
        if not (timeline := self._run.timeline).epoch_starts:
            raise TypeError("Only a stream that ends with epochs() knows the steps in each.")
        return timeline.steps_per_epoch

    @property
    def source_names(self) -> list[str]:
        """What the numbers in a batch's `source_ids` stand for: the sources, and then the experiments.

        Example:
            from_web = batch["source_ids"] == loader.source_names.index("web")
        """
        return source_names(self._run)

    @property
    def step(self) -> int:
        """The step that the next batch belongs to. Without `steps` or `epochs`, each batch is a step.

        Example:
            loader.load_state_dict(state)
            print(f"resuming at step {loader.step}")
        """
        row = self._position.row
        return self._run.timeline.step_of(row) if self._run.length else -(-row // self._round)

    @property
    def waiting(self) -> float:
        """The share of this rank's time in its loops, from 0 to 1, that went to waiting for batches.

        Each loop counts from its first batch on. If the share passes a tenth for a minute, one warning names the
        slowest stage or source.

        Example:
            print(f"{loader.waiting:.0%} of the time went to waiting")
        """
        return self._wait_meter.share

    def __len__(self) -> int:
        if (rows := self._run.timeline.rows) is None:
            raise TypeError("A stream without steps or epochs has no known length.")
        return rows // self._round

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._run = self._run.up_to_date()
        self._heed_stream()
        self._pass_trained_batches()
        self._rewind()
        if self._checkpoints:
            self._checkpoints.before_loop()
        batches = self._batches(self._start, self._running)
        return self._or_next_loop(batches) if self._start is self._left_at else batches

    def _pass_trained_batches(self) -> None:
        """Moves the start past what was trained on in a loop that was left early."""
        if self._progress is None or self._run.validates:
            return
        place = self._saved_place() if self._trained else self._progress.trained_place(self._position)
        if place.epoch == self._start.epoch and place.row > self._start.row:
            self._start = self._left_at = place

    def _or_next_loop(self, rest: Iterator[Any]) -> Iterator[Any]:
        """A loop that was left at its very last batch has ended, so its empty rest must not pass for the next one."""
        batch_before = self._last
        yield from rest
        if self._last is batch_before:
            yield from self

    def _rewind(self) -> None:
        """Goes to where the next loop starts. Batches whose step is still under way stay untrained."""
        if self._trained:
            self._trained.reset(self._start if self._epoch_is_over() else self._saved_place())
        self._position, self._running, self._ended = self._start, ExitStack(), False
        self._progress = None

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
                memory=self._memory,
            )
            feed = running.enter_context(open_feed(run, shard, start, supply))
            ahead = running.enter_context(closing(Prefetch(prepared(feed, run, options), _GROUPS_AHEAD)))
            self._wait_meter.start_loop()
            handed_out_at = asked_at = 0.0
            for content, written, blocks, position, batch in chain.from_iterable(ahead):
                self._saved_place()  # notes a step that has ended since the last batch
                if content is None or (options.drop_last and len(content) < options.batch_size):
                    if content is not None:
                        run.notices.warn(f"drop_last left out the last {len(content)} row(s) of each rank.")
                    self._position = position
                    continue
                arrived_at = perf_counter()
                batch = self._finished(batch)
                if audit:
                    audit.record(self._position.row, content, written)
                self._last = (range(self._position.row + shard.rank, position.row, shard.world_size), blocks)
                self._last_content = content
                now = perf_counter()
                if handed_out_at and self._wait_meter.add(asked_at - handed_out_at, now - asked_at, now - arrived_at):
                    self._wait_meter.judge(run, feed.stage_seconds)
                handed_out_at = now
                if self._progress:
                    self._progress.note_another_batch(self._position)
                else:
                    self._progress = LoopProgress(start, is_run_of_steps=isinstance(run.length, Steps))
                self._position = position  # last, so that a batch that fails on its way is not taken for handed out
                yield batch
                asked_at = perf_counter()
                self._require_current(running)
            if handed_out_at:
                self._wait_meter.add(asked_at - handed_out_at, 0, 0)  # the work on the last batch
        self._start, self._ended = self._start_of_epoch(start.epoch + self._counts_epochs), True
        self._progress = None

    @property
    def _counts_epochs(self) -> bool:
        """Whether each loop is another epoch of one training, and not the same run again."""
        return not self._run.length and not self._run.validates

    def _start_of_epoch(self, epoch: int) -> Position:
        return self._position.start_of_epoch(epoch) if self._counts_epochs else Position(epoch)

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
        """Where the last batch came from: a dict for each piece of a document in it.

        Each has its `row` in the batch, `start` and `stop` in that row, and its `source`, `file` and `line`.

        Example:
            if loss > 10:
                print({(piece["file"], piece["line"]) for piece in loader.documents()})
        """
        rows, blocks = self._last
        pieces = [piece for block in blocks for piece in documents_in(self._run, block, rows)]
        return sorted(pieces, key=lambda piece: (piece["row"], piece["start"]))

    def close(self) -> None:
        """Stop the workers and threads of the present loop. The loader keeps its place, and a new loop goes on from it.

        Example:
            with stream.loader(8) as loader:  # closed at the end of the block
                batch = next(iter(loader))
        """
        if not self._ended:
            self._running.close()
            self._start, self._running, self._progress = self._position, ExitStack(), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A stream that ends with `epochs` needs no such call.

        Args:
            epoch: Its number, from 0. Naming the present one keeps a place that was loaded or sought.

        Example:
            for epoch in range(loader.epoch, 3):
                loader.set_epoch(epoch)
                for batch in loader: ...
        """
        if checked_epoch(epoch, "set_epoch") == self.epoch:
            if self._ended and not self._run.length:
                self._rewind()
            if not self._run.timeline.epoch_starts:
                self._progress = None
            return
        if self._run.timeline.epoch_starts:
            raise StateError(
                f"set_epoch({epoch}): under epochs, one loop goes through all of them, and this loader is in epoch "
                f"{self.epoch}. Remove the loop over epochs; to jump, use seek(step)."
            )
        was_loaded = self._position is self._loaded and self._loaded.epoch == epoch  # at the end of that epoch
        self._move(self._loaded if was_loaded else self._start_of_epoch(epoch))

    def _heed_stream(self) -> None:
        """Follows `set_epoch` of the stream that the loader was made from."""
        if self._times_set != self._stream_epoch.times_set:
            self._times_set = self._stream_epoch.times_set
            self.set_epoch(self._stream_epoch.number)

    def follow(self, steps: torch.optim.Optimizer | Callable[[], object]) -> Self:
        """From now on a state is the place of the last finished step, even if it is saved in the middle of the next.

        Take a step's batches only after the step before it. Returns the loader.

        Args:
            steps: The optimizer, or a function that gives the number of steps taken.

        Example:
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
        """Go to the start of a step without a state, by replaying from the nearest bookmark or place that is known.

        Args:
            step: The step that the next batch is to belong to.

        Example:
            loader.seek(1000)
        """
        first, end = self._run.timeline.first_step, self._run.timeline.end_step
        if isinstance(step, bool) or not isinstance(step, int) or step < first:
            raise StateError(f"seek({step!r}): give a whole number from {first} up, the run's first step.")
        if end is not None and step > end:
            raise StateError(f"seek({step}): the run ends at step {end}. Make it longer.")
        row = self._run.timeline.row_of(step) if self._run.length else step * self._round
        self._move(replay(self._run, self._lanes, [self._position, self._start, self._loaded], row))

    def state_dict(self) -> StateDict:
        """This rank's place after its last batch, or under `follow` its last step. It is JSON-safe, and holds no data.

        To resume on another number of ranks, or to continue the run, save `gather_state()` instead.

        Example:
            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, path)
        """
        state = resuming.save(self._run, self._shard, self._saved_place())
        return marked_as_ended(state) if self._epoch_is_over() else state

    @overload
    def gather_state(self) -> StateDict: ...

    @overload
    def gather_state(self, dst: int | None) -> StateDict | None: ...

    def gather_state(self, dst: int | None = None) -> StateDict | None:
        """The place of all ranks, which any layout can load. Every rank must call this after the same batch.

        Args:
            dst: The one rank of the group that gets it; the others get None. By default all get it.

        Example:
            if state := loader.gather_state(dst=0):
                Path("state.json").write_text(json.dumps(state))
        """
        state, shard = self.state_dict(), self._shard
        if self._is_alone(len(state["lanes"])):
            rank = dist.get_rank(self._group) if dist.is_initialized() else shard.rank
            return state if dst in (None, rank) else None
        return gathered(state, shard.hosted_lanes(self._run.lanes), self._group, dst)

    def load_state_dict(self, state_dict: StateDict | list[StateDict]) -> None:
        """Go to a saved place, so that the next loop gives the rows that would have come next.

        Args:
            state_dict: A `state_dict()`, a `gather_state()`, or a list of every rank's `state_dict()`.

        Raises:
            StateError: If it was saved from another stream. Such a state is for `continue_from`.

        Example:
            loader.load_state_dict(json.loads(Path("state.json").read_text()))
        """
        run, loaded = resuming.load(self._run, state_dict, self._lanes, self._round)
        check_batch(run, self._shard.world_size, self.batch_size)  # the state's past may have moved the first step
        self._run, self._loaded = run, loaded
        self._move(self._loaded)
        if has_ended(state_dict):
            self._start, self._ended = self._start_of_epoch(self._loaded.epoch + 1), True

    def _restore(self, state: Any) -> None:
        """Loads a checkpoint's state, unless it is the one that the stream continues, and so starts at."""
        continued = self._run.continued
        if not (continued and continued.starts_at(state)):
            self.load_state_dict(state)

    def stats(self) -> SourceStats:
        """This run's counts for each source, over this rank's lanes. `gather_stats` gives those of the whole job.

        Each source has `records` (read), `delivered`, `tokens`, `passes`, and `drops` and `repairs` by reason.

        Example:
            loader.stats()["web"]["drops"]  # {"min_chars": 12}
        """
        lanes = self._shard.lanes(self._run.lanes)
        counts = summed(*(counted.items() for counted in self._counts_of(lanes).values()))
        return by_source(self._run, counts, len(lanes))

    def gather_stats(self) -> SourceStats:
        """`stats()` of the whole job, with its earlier epochs and the runs that it continues.

        Every rank must call it after the same batch, and every rank gets the result. A source that only an earlier
        run had is listed too.

        Example:
            tokens = {name: counts["tokens"] for name, counts in loader.gather_stats().items()}
        """
        return self._gather_stats_and_waiting()[0]

    def _gather_metrics(self) -> dict[str, float]:
        """What a trainer logs about its data. Every rank must call it."""
        return as_metrics(*self._gather_stats_and_waiting())

    def _gather_stats_and_waiting(self) -> tuple[SourceStats, float]:
        """The waiting is that of the rank that has waited most, since the others wait for it."""
        run, shard, waiting = self._run, self._shard, self.waiting
        if self._is_alone(len(shard.lanes(run.lanes))):
            by_lane = self._counts_of(list(range(run.lanes)))
        else:
            # Under a short tail the ranks end at different rows.
            row = "" if shard.tail == "short" else f"row {self._position.row} of "
            moment = f"{row}epoch {self._position.epoch} of stream {run.stream_key}"
            local = RankCounts(moment, self._counts_of(shard.hosted_lanes(run.lanes)), waiting)
            by_lane, waiting = gathered_counts(local, run.lanes, self._group)
        lanes = (counts.items() for _, counts in sorted(by_lane.items()))
        return of_chain(run, summed(self._position.earlier_epochs, *lanes)), waiting

    def _is_alone(self, known_lanes: int) -> bool:
        """Whether there is no other rank to ask, and no need to."""
        return self._shard.world_size == 1 or (not dist.is_initialized() and known_lanes == self._run.lanes)

    def _counts_of(self, lanes: list[int]) -> dict[int, Counts]:
        position = self._position
        if not (known := position.counts_by_lane()).keys() >= set(lanes) and position.row:
            # The state was of an older format, or under relay had only the lanes that this rank runs.
            replayed = replay(self._run, sorted({*lanes, *self._lanes}), [position], position.row)
            self._position = replace(replayed, given=position.given)
            known = self._position.counts_by_lane()
        return {lane: known.get(lane, {}) for lane in lanes}

    def _move(self, position: Position) -> None:
        self._running.close()
        self._start, self._position, self._running = position, position, ExitStack()
        self._ended, self._times_set, self._progress = False, self._stream_epoch.times_set, None
        if self._trained:
            self._trained.reset(position)
