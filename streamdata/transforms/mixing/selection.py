"""Reads the candidates of a `take` or `sample`. Every lane needs them all, so the lanes of a process read them once."""

from collections.abc import Generator, Hashable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from streamdata.core.chunks import Items
from streamdata.core.counts import Count, Counts, kept, summed
from streamdata.core.cursor import START, Cursor, Saved, Scope
from streamdata.core.lane import Lane
from streamdata.core.stage import Stage
from streamdata.support.shared_work import shared
from streamdata.support.threads import pause


class _Step(NamedTuple):
    chunk: Items | None  # None at the end
    saved: Saved  # after it
    totals: Counts


class _WhoeverReads:
    """The reading may outlive the lane that began it, so only the thread at work can stop it."""

    def is_set(self) -> bool:
        pause(0)
        return False


def selected(scope: Scope, owner: Hashable, candidates: Stage[Items], limit: int) -> Generator[Items, None, None]:
    """Up to `limit` more candidates. The scope saves and counts them as if it had opened them as its input."""
    lane, start = scope.lane, scope.unopened.get("input", START)
    alone = replace(lane, index=0, count=1, pass_number=0, level=0, names=(), open_units=0, discarded=None)
    alone = replace(alone, handed_over=[])
    alone = replace(alone, portion=1.0, phase_shift=0.0, selecting=True, counted=True, stopped=_WhoeverReads())
    steps = partial(_steps, candidates, alone, start, limit)
    key, part = (owner, lane.columns, lane.faults is None), (lane.share / lane.count, (lane.share + 1) / lane.count)
    # Lanes that resume stand at different places, and read for themselves until the next pass.
    with closing(shared(key, part, steps, _held_bytes) if lane.count > 1 and start == START else steps()) as found:
        for chunk, saved, totals in found:
            if lane.counted and lane.share == 0:
                scope.unopened["input"] = saved
                scope.read_ahead = summed(_settled(totals).items(), ((key, -n) for key, n in saved.totals().items()))
            else:
                scope.unopened["input"] = _uncounted(saved)
            if chunk is not None:
                yield chunk


def _steps(candidates: Stage[Items], lane: Lane, start: Saved, limit: int) -> Generator[_Step, None, None]:
    with closing(Cursor(candidates, lane, start)) as cursor:
        while limit and (chunk := cursor.next(limit)) is not None:
            limit -= len(chunk)
            yield _Step(chunk, cursor.saved(), cursor.totals())
        yield _Step(None, cursor.saved(), cursor.totals())


def _settled(totals: Counts) -> Counts:
    """Without a say in `passes` or `kept`, which each lane counts for its own part of the selection."""
    held = ((Count(source, "held"), kept(source, totals)) for source in {key.source for key in totals})
    return summed(((key, amount) for key, amount in totals.items() if key.what != "passes"), held)


def _held_bytes(step: _Step) -> int:
    return 0 if step.chunk is None else 2 * step.chunk.nbytes + 400 * len(step.chunk)


def _uncounted(saved: Saved) -> Saved:
    return Saved(
        saved.state, {name: _uncounted(inner) for name, inner in saved.inputs.items()}, saved.skip, (), saved.ended
    )
