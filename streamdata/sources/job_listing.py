"""Lets the ranks of a job share what the first of them learns when it lists a source.

They meet in the key-value store of torchrun or of the process group. That needs no collective, so any rank may ask
at any time, or never; and a rank that gets nothing usable from the store lists for itself.
"""

import time
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import psutil

from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import digest
from streamdata.support.job_store import default_group, job_key, job_store
from streamdata.support.threads import pause

FRESH_SECONDS = 60.0  # how long a listing serves, and how long one that is under way is waited for
_PART_BYTES = 4 << 20  # the store refuses values over 8 MiB
_FAULTS = (RuntimeError, OSError, ValueError, zlib.error)  # torch's errors are of the first kind

_calls: Counter[tuple[str, int]] = Counter()


class _Claim(msgspec.Struct):
    owner: str
    turn: tuple[int, int]  # the owner's collectives so far, and its listings of this source since the last of them
    began: float
    ended: float = 0.0
    parts: int = 0
    checksum: int = 0

    def serves(self, turn: tuple[int, int]) -> bool:
        """The store outlives a job's attempts, and files may be added between two calls or before a barrier."""
        recent = abs(time.time() - (self.ended or self.began)) < FRESH_SECONDS
        return recent and self.turn >= turn and self.began >= psutil.Process().create_time()


@contextmanager
def answers_in_job(*source: object) -> Iterator[Answers]:
    """Those of the rank that listed this source, if one has. Otherwise what the block learns is passed on."""
    key = job_key(f"listing/{digest(*source)}")
    answers, claim = Answers(), None
    with suppress(*_FAULTS):
        if (store := job_store()) is not None:
            answers.known, claim = _take_or_claim(store, key)
    try:
        yield answers
    finally:  # also after an error, which each rank should meet for itself without waiting
        known, answers.known = answers.known, None
        if claim is not None:
            with suppress(*_FAULTS):
                _publish(store, key, claim, dict(known or {}))


def _take_or_claim(store: Any, key: str) -> tuple[dict[str, bytes], _Claim | None]:
    count_collectives = getattr(
        default_group(), "_get_sequence_number_for_group", None
    )  # torch has no public name for it
    collectives = count_collectives() if count_collectives else -1
    _calls[key, collectives] += 1
    turn, delay = (collectives, _calls[key, collectives]), 0.01
    while True:
        stored = store.get(key) if store.check([key]) else b""
        theirs = msgspec.json.decode(stored, type=_Claim) if stored else None
        if theirs is None or not theirs.serves(turn):
            wanted = msgspec.json.encode(own := _Claim(uuid.uuid4().hex, turn, time.time()))
            if store.compare_set(key, stored, wanted) == wanted:
                return {}, own
        elif theirs.ended:
            packed = b"".join(store.get(f"{key}/{part}") for part in range(theirs.parts))
            if zlib.crc32(packed) != theirs.checksum:  # a later listing has taken its place
                return {}, None
            return msgspec.msgpack.decode(zlib.decompress(packed), type=dict[str, bytes]), None
        pause(delay := min(2 * delay, 1.0))


def _publish(store: Any, key: str, claim: _Claim, known: dict[str, bytes]) -> None:
    packed = zlib.compress(msgspec.msgpack.encode(known), 1)
    for start in range(0, len(packed), _PART_BYTES):
        store.set(f"{key}/{claim.parts}", packed[start : start + _PART_BYTES])
        claim.parts += 1
    claim.ended, claim.checksum = time.time(), zlib.crc32(packed)
    store.set(key, msgspec.json.encode(claim))
