"""Keeps the places that training passes, so that a later `seek` need not replay them."""

import threading
import time

from streamdata.runtime.bookmarks import Notes
from streamdata.runtime.lanes.blocks import Round
from streamdata.runtime.rehearsal import rehearse as rehearsing
from streamdata.runtime.run import Run
from streamdata.support.errors import StreamDataError


class BookmarkKeeper:
    """For a run of steps: the count of a run of epochs has kept all its places already."""

    def __init__(self, run: Run, epoch: int, lanes: list[int]) -> None:
        self._run, self._epoch = run, epoch
        self._spacing = max(rehearsing.rows_at_a_time(run), (run.timeline.rows or 0) // run.lanes // 1000)
        self._last = dict.fromkeys(lanes, 0)
        self._unsaved: dict[int, Notes] = {}
        self._lock, self._writer, self._saved_at = threading.Lock(), threading.Thread(), time.monotonic()

    def note(self, blocks: Round) -> Round:
        for block in blocks:
            state = block.trail.trails[0].start
            if block.lane in self._last and state.row - self._last[block.lane] >= self._spacing:
                self._last[block.lane] = state.row
                with self._lock:
                    notes = self._unsaved.setdefault(block.lane, self._run.bookmarks.blank(self._epoch, block.lane))
                    notes.add(state)
        if time.monotonic() - self._saved_at > rehearsing.SAVE_SECONDS and not self._writer.is_alive():
            self._saved_at, self._writer = time.monotonic(), threading.Thread(target=self._save, daemon=True)
            self._writer.start()
        return blocks

    def _save(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        try:
            for notes in unsaved.values():
                self._run.bookmarks.write(notes)
        except StreamDataError as error:  # not worth a run
            self._run.notices.warn(f"Training goes on without keeping bookmarks. {error}")

    def close(self) -> None:
        if self._writer.is_alive():
            self._writer.join()
        self._save()
