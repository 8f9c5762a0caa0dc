"""How the ranks of a job agree on which of them does a piece of work, and how the others get its result.

A claim is one key of the job's store. It holds a note of who is at work, and at last of where the result is. That
needs no collective, so any rank may ask at any time, or never.
"""

import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from streamdata.support.job_store import job_key

PART_BYTES = 4 << 20  # torch's store drops a client that sets more than 8 MiB


class Note(msgspec.Struct):
    owner: str
    turn: tuple[int, ...]  # for work that is done more than once: which time this is
    began: float
    updated: float
    parts: int | None = None  # of the result, once there is one
    checksum: int = 0


class Claim:
    """One rank's view of a piece of work. Without a store the job has one rank, which gets every claim.

    The work is free if nobody has taken it, if its owner has been silent for `patience` seconds, or if `serves` is
    false of its note.
    """

    def __init__(
        self,
        store: Any,
        name: str,
        patience: float,
        *,
        turn: tuple[int, ...] = (),
        serves: Callable[[Note], bool] = lambda note: True,
    ) -> None:
        self._store, self._key, self._patience, self._turn, self._serves = store, job_key(name), patience, turn, serves
        self._held: Note | None = None
        self._last_seen, self._seen_at = b"", 0.0
        self._overwritten = b""  # a note whose result another owner has written over

    def take(self) -> bool:
        """Whether the work was free, and is now this rank's."""
        if self._store is None:
            return True
        wanted = _encode(note := Note(uuid.uuid4().hex, self._turn, time.time(), time.time()))
        stored = self._store.compare_set(self._key, b"", wanted)
        if stored != wanted and self._is_void(stored):
            stored = self._store.compare_set(self._key, stored, wanted)
        self._held = note if stored == wanted else None
        return self._held is not None

    def _is_void(self, stored: bytes) -> bool:
        if stored != self._last_seen:  # by this rank's clock, as those of two machines may differ
            self._last_seen, self._seen_at = stored, time.monotonic()
        note = _decode(stored)
        abandoned = note.parts is None and time.monotonic() - self._seen_at > self._patience
        return abandoned or stored == self._overwritten or not self._serves(note)

    def keep_alive(self) -> None:
        if self._held is not None:
            before, self._held.updated = _encode(self._held), time.time()
            self._store.compare_set(self._key, before, _encode(self._held))

    def publish(self, result: bytes) -> None:
        if (note := self._held) is None:
            return
        starts = range(0, len(result), PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{self._key}/{part}", result[start : start + PART_BYTES])
        note.updated, note.parts, note.checksum = time.time(), len(starts), zlib.crc32(result)
        self._store.set(self._key, _encode(note))

    def result(self) -> bytes | None:
        """After `take` has failed: what the owner has published, or None so far."""
        note = _decode(stored := self._store.get(self._key))
        if note.parts is None or not self._serves(note):
            return None
        result = b"".join(self._store.get(f"{self._key}/{part}") for part in range(note.parts))
        if zlib.crc32(result) == note.checksum:
            return result
        self._overwritten = stored
        return None


_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(Note).decode
