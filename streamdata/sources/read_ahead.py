"""Stretches of remote files that are read in order, and so can be fetched in few, large requests."""

import threading
import weakref
from dataclasses import dataclass
from functools import partial

from streamdata.sources.stores.base import Entry, Store
from streamdata.support.prefetch import NOW, Task
from streamdata.support.processes import PerProcess
from streamdata.support.threads import Stopped

WINDOW_BYTES = 8 << 20  # what one request asks for
LARGEST_WINDOW_BYTES = WINDOW_BYTES * 5 // 4  # so that no small rest needs a request of its own
BUDGET_BYTES = 256 << 20  # of all windows in the process
SHORTEST_SPAN_BYTES = 2 << 20
_MARGIN_BYTES = 1 << 16  # readers of lines and of documents look a little past their part
_FIRST_WINDOW_BYTES = (1 << 20) + _MARGIN_BYTES  # so that the first batch comes soon
_MOST_IDLE_READS = 24  # more than a reader has under way at once


@dataclass(eq=False)
class _Window:
    start: int
    stop: int
    data: Task[bytes]
    used_at: int
    taken: int = 0


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.windows: weakref.WeakSet[_Window] = weakref.WeakSet()
        self.begun: weakref.WeakSet[Span] = weakref.WeakSet()
        self.announced: weakref.WeakSet[Span] = weakref.WeakSet()


_process = PerProcess(_Process)


class Span:
    """It only saves requests: any bytes can be read through it, and those that no window holds are fetched alone."""

    def __init__(self, store: Store, file: Entry, start: int, stop: int) -> None:
        self.store, self.file, self.start, self.stop = store, file, start, min(stop, file.size)
        self._reached, self._reads = start, 0  # no byte before `_reached` is put in a window again
        self._windows: list[_Window] = []
        self._process = _process.get()

    def read(self, start: int, stop: int) -> bytes:
        with self._process.lock:
            windows = self._windows_for(start, stop)
        parts = []
        for window in windows:
            try:
                data = window.data.result()
            except Stopped:  # perhaps not this reader, but another that shared the window
                continue
            if start < window.start:
                parts.append(self.store.read(self.file, start, window.start))
            parts.append(data[max(0, start - window.start) : stop - window.start])
            start = window.stop
        if start < stop:
            parts.append(self.store.read(self.file, start, stop))
        return b"".join(parts)

    def _windows_for(self, start: int, stop: int) -> list[_Window]:
        if self.stop - self.start > SHORTEST_SPAN_BYTES:  # a shorter one takes too little to be given a share
            self._process.begun.add(self)
        self._reads += 1
        long = self.stop - self.start > LARGEST_WINDOW_BYTES
        first = long and self._reads == 1
        if first or start > self._reached + 2 * WINDOW_BYTES:  # a resume begins in the middle
            self._reached = max(self._reached, start)
        self._windows = [window for window in self._windows if not self._is_spent(window, start)]
        while self._reached < stop and self._extend(BUDGET_BYTES, _FIRST_WINDOW_BYTES if first else WINDOW_BYTES):
            first = False
        self._reached = max(self._reached, stop)
        if self._windows and stop > self._windows[-1].start + _MARGIN_BYTES:
            self._extend(BUDGET_BYTES // 2, WINDOW_BYTES)
        found = [window for window in self._windows if window.start < stop and start < window.stop]
        for window in found:
            window.used_at = self._reads
            window.taken += min(stop, window.stop) - max(start, window.start)
        return found

    def _is_spent(self, window: _Window, position: int) -> bool:
        if window.data.failed:  # perhaps long ago, so whoever needs its bytes tries again
            return True
        read_through = window.taken + _MARGIN_BYTES >= window.stop - window.start
        return window.stop <= position and (read_through or self._reads - window.used_at > _MOST_IDLE_READS)

    def _extend(self, budget: int, wanted: int) -> bool:
        """Starts the next window, if there is room. Spans that are many get smaller ones, and at last none."""
        share, left = BUDGET_BYTES // max(1, len(self._process.begun)), self.stop - self._reached
        size = min(wanted, share)
        size = left if left <= size * 5 // 4 else size
        held = sum(window.stop - window.start for window in self._process.windows)
        if size <= 0 or share < SHORTEST_SPAN_BYTES or held + size > budget:
            return False
        start, self._reached = self._reached, self._reached + size
        data = Task(partial(self.store.read, self.file, start, self._reached), NOW)
        self._windows.append(window := _Window(start, self._reached, data, self._reads))
        self._process.windows.add(window)
        return True

    def distance(self, position: int) -> int | None:
        """How far the span must go on to serve this byte. None if it has passed it for good."""
        if position >= self._reached:
            return position - self._reached
        return 0 if any(window.start <= position < window.stop for window in self._windows) else None


def announce(store: Store, file: Entry, start: int, stop: int) -> Span:
    """For as long as the span is kept, `announced` finds it. It is widened to the units that it touches."""
    span = Span(store, file, max(0, (start >> 20 << 20) - 8), -(-stop >> 20 << 20) + _MARGIN_BYTES)
    with (process := _process.get()).lock:
        process.announced.add(span)
    return span


def announced(file: Entry, start: int, stop: int) -> Span | None:
    with (process := _process.get()).lock:
        around = [span for span in process.announced if span.file is file and span.start <= start and stop <= span.stop]
        # The unit at the end of one lane's span is also at the start of the next lane's.
        near = {span: distance for span in around if (distance := span.distance(stop - 1)) is not None}
    return min(near, key=near.__getitem__, default=None)
