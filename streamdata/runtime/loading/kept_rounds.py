"""Keeps the rows of a validation stream in memory, so that only its first whole loop reads the files."""

import pickle
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from streamdata.runtime.lanes.blocks import Round
from streamdata.runtime.lanes.rounds import Job
from streamdata.runtime.lanes.sharding import Shard
from streamdata.runtime.run import Run

MOST_KEPT_BYTES = 256 << 20


class KeptRounds:
    """The rounds of the last whole loop of one rank over one stream.

    They are kept pickled, so nothing that is done to a batch can reach them. Under relay they are those that the rank
    makes for all, so the ranks need not agree on who has kept what.
    """

    def __init__(self) -> None:
        self._kept: tuple[object, list[bytes]] = (None, [])

    def recall(self, job: Job) -> Iterator[Round] | None:
        """The job's rounds, if they are the kept ones."""
        key, rounds = self._kept
        return map(pickle.loads, rounds) if key == _key_of(job) else None

    def keeping(self, job: Job, rounds: Iterator[Round]) -> Iterator[Round]:
        """Passes the rounds on, and keeps them if they are a whole loop and fit."""
        pickled: list[bytes] | None = None if job.start.row else []
        size = 0
        for blocks in rounds:
            if pickled is not None:
                try:
                    pickled.append(pickle.dumps(blocks, protocol=5))
                except Exception:  # a user's function may put anything into a record
                    pickled = None
            if pickled is not None and (size := size + len(pickled[-1])) > MOST_KEPT_BYTES:
                pickled = None
                if job.run.validates:
                    job.run.notices.warn(
                        f"The validation stream's rows take more than {MOST_KEPT_BYTES >> 20} MiB, so they are not "
                        "kept, and every loop reads the files again. Use validation(limit=) to have fewer."
                    )
            yield blocks
        if pickled is not None:
            self._kept = (_key_of(job), pickled)


def _key_of(job: Job) -> object:
    """All that may differ between two loops over one stream, as a loaded state can bring another edition."""
    return job.run.stream_key, job.run.length, job.start.epoch, job.start.row, job.lanes, job.shards


_by_run: "WeakKeyDictionary[Run, dict[Shard, KeptRounds]]" = WeakKeyDictionary()


def kept_rounds_of(run: Run, shard: Shard) -> KeptRounds:
    """The same for all loaders of a stream, and freed with it."""
    return _by_run.setdefault(run, {}).setdefault(shard, KeptRounds())
