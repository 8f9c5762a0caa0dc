"""Lets the ranks of a job share what the first of them learns when it lists a source.

A rank that gets nothing usable from the job's store lists for itself.
"""

import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
import psutil

from streamdata.sources.stores.answers import Answers
from streamdata.sources.stores.base import digest
from streamdata.support.job_claims import Claim, Note
from streamdata.support.job_store import default_group, job_store
from streamdata.support.threads import pause

FRESH_SECONDS = 60.0  # how long a listing serves, and how long one that is under way is waited for
_FAULTS = (RuntimeError, OSError, ValueError, zlib.error)  # torch's errors are of the first kind

_calls: Counter[tuple[str, int]] = Counter()


@contextmanager
def answers_in_job(*source: object) -> Iterator[Answers]:
    """Those of the rank that listed this source, if one has. Otherwise what the block learns is passed on."""
    answers, claim = Answers(), None
    with suppress(*_FAULTS):
        if (store := job_store()) is not None:
            answers.known, claim = _fetch_or_claim(store, f"listing/{digest(*source)}")
    try:
        yield answers
    finally:  # also after an error, which each rank should meet for itself without waiting
        known, answers.known = answers.known, None
        if claim is not None:
            with suppress(*_FAULTS):
                claim.publish(zlib.compress(msgspec.msgpack.encode(dict(known or {})), 1))


def _fetch_or_claim(store: Any, name: str) -> tuple[dict[str, bytes], Claim | None]:
    turn, delay = _next_turn(name), 0.01
    claim = Claim(store, name, FRESH_SECONDS, turn=turn, serves=partial(_is_fresh, turn))
    while not claim.take():
        if (packed := claim.result()) is not None:
            return msgspec.msgpack.decode(zlib.decompress(packed), type=dict[str, bytes]), None
        pause(delay := min(2 * delay, 1.0))
    return {}, claim


def _next_turn(name: str) -> tuple[int, int]:
    """This rank's collectives so far, and its listings of this source since the last of them."""
    count_collectives = getattr(default_group(), "_get_sequence_number_for_group", None)  # it has no public name
    collectives = count_collectives() if count_collectives else -1
    _calls[name, collectives] += 1
    return collectives, _calls[name, collectives]


def _is_fresh(turn: tuple[int, int], note: Note) -> bool:
    """The store outlives a job's attempts, and files may be added between two calls or before a barrier."""
    recent = abs(time.time() - note.updated) < FRESH_SECONDS
    return recent and note.turn >= turn and note.began >= psutil.Process().create_time()
