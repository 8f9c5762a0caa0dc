"""Under `epochs`, the counted lanes are cut into pieces that make equal spans. A span merges its pieces evenly."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from msgspec import structs

from streamdata.core.chunks import Chunk, join
from streamdata.core.counts import Counts, summed
from streamdata.core.ragged import Indices, offsets_of
from streamdata.runtime.lanes.sharding import blanked
from streamdata.runtime.lanes.spans import Piece, SpanState, SpanTrail, less_shared, negative
from streamdata.runtime.run import Run
from streamdata.runtime.runner import as_dropped
from streamdata.support.errors import DataError
from streamdata.support.threads import Flag


def in_proportion(lengths: Indices, first: int, stop: int) -> tuple[Indices, Indices]:
    """Merges pieces of these lengths, each spread evenly over the whole.

    Returns how many rows each piece gives before row `first`, and which piece gives each of the rows `first:stop`.
    """
    total, certain = int(lengths.sum()), max(0, first - 2 * len(lengths))
    given = [(2 * certain * length + total) // (2 * total) for length in lengths.tolist()]
    near = [
        np.arange(start, min(length, start + stop - sum(given))) for start, length in zip(given, lengths, strict=True)
    ]
    dues = np.concatenate([(rows + 0.5) / length for rows, length in zip(near, lengths, strict=True)])
    order = np.repeat(np.arange(len(near)), list(map(len, near)))[np.argsort(dues, kind="stable")]
    passed = first - sum(given)
    return given + np.bincount(order[:passed], minlength=len(near)), order[passed : passed + stop - first]


def pieces_of(span: int, rows: Indices, quotas: Indices, *, keep_lanes: bool) -> tuple[Indices, Indices]:
    """Where the span's piece of each lane starts and stops, given each lane's rows and each span's.

    With `keep_lanes`, a lane that has too many rows hands on its first ones, so that no piece starts far into a lane.
    """
    kept = np.minimum(rows, quotas) * keep_lanes
    handed_on, cuts = rows - kept, offsets_of(quotas - kept)[span : span + 2]
    starts, stops = (np.clip(cut - offsets_of(handed_on)[:-1], 0, handed_on) for cut in cuts)
    if kept[span]:
        starts[span], stops[span] = handed_on[span], rows[span]
    return starts, stops


class EpochSpan:
    """Supplies every `lanes`-th row of each epoch, from the pieces of counted lanes that fall into its cut."""

    def __init__(self, run: Run, lane: int, epoch: int, state: SpanState, stopped: Flag | None) -> None:
        self._run, self._lane, self._stopped, self._timeline = run, lane, stopped, run.timeline
        self._pieces: list[Piece] = []
        self._enter(state)

    def _enter(self, state: SpanState) -> None:
        self.close()
        self._state, self._pieces = structs.replace(state, pieces=()), []
        if state.epoch == len(self._run.census.lanes):
            return
        self._counted = self._run.census.lanes[state.epoch]
        rows = np.array([lane.rows for lane in self._counted])
        self._first, self._end = self._timeline.rows_of_epoch(state.epoch)
        self._full = self._first + int(rows.sum())  # where the epoch would end with its tail as it is
        quotas = np.array([len(self._timeline.rows_of_lane(n, self._first, self._full)) for n in range(len(rows))])
        starts, stops = pieces_of(self._lane, rows, quotas, keep_lanes=self._run.edition.spans_keep_lanes)
        lanes = np.flatnonzero(stops > starts)
        self._starts, self._lengths = starts[lanes], (stops - starts)[lanes]
        states, epoch = state.pieces if state.starts else [None] * len(lanes), self._run.census.first + state.epoch
        self._pieces = [
            Piece(self._run, n, epoch, self._stopped, saved) for n, saved in zip(lanes.tolist(), states, strict=True)
        ]
        if self._run.program.epochs_go_on and not self._counted[self._lane].rows:
            self._state = structs.replace(self._state, idle=Piece(self._run, self._lane, epoch, None, None).usage())

    def _own_rows(self, first: int, stop: int) -> range:
        return self._timeline.rows_of_lane(self._lane, first, min(stop, self._full))

    def go_to(self, row: int) -> Iterator[int]:
        """Goes to where all rows before this one are handed out. Yields how many rows it has passed at each turn."""
        if (epoch := self._timeline.epoch_of(row)) != self._state.epoch:
            # The epochs between are not run, so this lane's own counts stand in for its span's.
            between = [lanes[self._lane] for lanes in self._run.census.lanes[self._state.epoch : epoch]]
            settled = summed(
                self._state.settled, *(counts for lane in between for counts in (lane.read, lane.delivered))
            )
            self._enter(SpanState(epoch=epoch, settled=tuple(settled.items())))
        if self._pieces and not self._state.starts:
            for piece, start in zip(self._pieces, self._starts.tolist(), strict=True):
                yield from piece.go_to(start)
            self._state = structs.replace(self._state, starts=tuple(piece.usage() for piece in self._pieces))
        if self._pieces:
            done = len(self._own_rows(self._first, row))
            targets = self._starts + in_proportion(self._lengths, done, done)[0]
            for number, target in enumerate(targets.tolist()):
                yield from self._advance(number, target)

    def _advance(self, number: int, target: int) -> Iterator[int]:
        piece, starts, rows = self._pieces[number], list(self._state.starts), self._run.program.rows
        if rows and 0 < piece.state.row == self._starts[number] < target:  # its first rows tell which records it shares
            trail = piece.runner.read(min(target - piece.state.row, rows.rows_ahead + 1))[1]
            starts[number] = less_shared(starts[number], trail, trail.rows)
            self._state = structs.replace(self._state, starts=tuple(starts))
        yield from piece.go_to(target)

    def read(self, first: int, stop: int) -> tuple[Chunk | None, SpanTrail]:
        """Its rows among the run's `first:stop`, which lie in one epoch."""
        sum(self.go_to(first))
        if self._state.epoch == len(self._run.census.lanes):
            return None, SpanTrail(self._state, range(0), [], {}, np.zeros(0, np.int64))
        rows = self._own_rows(first, stop)
        chunk, trail = self._real(rows)
        parts = [] if chunk is None else [chunk]
        if fillers := self._timeline.rows_of_lane(self._lane, max(first, self._full), stop):
            parts.append(self._fillers(np.array(fillers)))
        if stop == self._end:
            trail = trail._replace(then=(stop, self._finish(trail)))
            self._enter(trail.state_at(stop))
        return join(parts) if parts else None, trail

    def _real(self, rows: range) -> tuple[Chunk | None, SpanTrail]:
        done = len(self._own_rows(self._first, rows.start))
        order = in_proportion(self._lengths, done, done + len(rows))[1] if rows else np.zeros(0, np.int64)
        chunks, trails, read = [], [], Counts()
        counts = np.bincount(order, minlength=len(self._pieces)).tolist()
        for piece, count, start in zip(self._pieces, counts, self._starts.tolist(), strict=True):
            chunk, trail = piece.runner.read(count)
            if trail.rows < count:
                raise self._changed()
            chunks += [] if chunk is None else [chunk]
            trails.append(trail)
            # A piece reads beyond both its ends, so it is given its part of what the whole lane read.
            whole = self._counted[piece.state.index]
            read = summed(read.items(), ((key, n * (piece.state.row - start) / whole.rows) for key, n in whole.read))
        if not (counted := self._counted[self._lane]).rows:
            read = summed(read.items(), counted.read)
        span = SpanTrail(self._state, rows, trails, read, order)
        self._state = structs.replace(self._state, starts=span.starts_at(rows.stop))
        if len(chunks) > 1:
            return join(chunks).pick(np.argsort(np.argsort(order, kind="stable"))), span
        return next(iter(chunks), None), span

    def _fillers(self, rows: Indices) -> Chunk:
        """The epoch's first rows again, or blank ones of their kind."""
        originals, parts, places = self._first + (rows - self._full) % (self._full - self._first), [], []
        for lane in np.unique(originals % self._run.lanes).tolist():
            of_lane = np.flatnonzero(originals % self._run.lanes == lane)
            with closing(EpochSpan(self._run, lane, 0, SpanState(epoch=self._state.epoch), self._stopped)) as other:
                sum(other.go_to(self._first))
                chunk, trail = other._real(other._own_rows(self._first, int(originals[of_lane].max()) + 1))
            assert chunk is not None
            parts.append(chunk.pick((originals[of_lane] - trail.rows.start) // self._run.lanes))
            places.append(of_lane)
        repeated = join(parts).pick(np.argsort(np.concatenate(places)))
        return blanked(repeated, self._run.program) if getattr(self._run.length, "tail", None) == "pad" else repeated

    def _finish(self, trail: SpanTrail) -> SpanState:
        """The state at the start of the next epoch."""
        rest = self._real(self._own_rows(self._end, self._full))[1]
        for piece in self._pieces:
            if piece.state.row == self._counted[piece.state.index].rows and piece.runner.read(1)[1].rows:
                raise self._changed()
        dropped: Counts = summed(*(trail.deliveries.counts().items() for trail in rest.trails))
        settled = summed(
            rest.counts_at(self._full).items(), negative(dropped).items(), as_dropped(dropped, "tail").items()
        )
        return SpanState(epoch=self._state.epoch + 1, settled=tuple(settled.items()))

    def _changed(self) -> DataError:
        return DataError(
            f"Epoch {self._state.epoch} has another number of rows than when it was counted. Either a file was "
            "edited and kept its size, or a function is not pure. Mend that, delete any bookmarks, and start again."
        )

    def close(self) -> None:
        for piece in self._pieces:
            piece.close()
