"""How much of a loop's time goes to waiting for batches, and the warning that says what to change."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from streamdata.core.stage import Stage
from streamdata.runtime.lanes.sharding import Shard, repeated_work
from streamdata.runtime.loading.options import LoaderOptions
from streamdata.runtime.run import Run
from streamdata.sources.source import Source
from streamdata.support.job_store import job_key, job_store
from streamdata.support.log import logger
from streamdata.support.user_code import name_of

WARNING_SHARE = 0.1
WARNING_SECONDS = 60.0


class _Times(NamedTuple):
    """Seconds since the first batch of each loop."""

    elapsed: float = 0.0
    waited: float = 0.0
    collating: float = 0.0  # the part of the waiting that went to `collate_fn` and to pinning


class WaitMeter:
    """Adds up a loader's times, and judges them a minute at a time."""

    def __init__(self, shard: Shard, options: LoaderOptions) -> None:
        self._shard, self._options = shard, options
        self._elapsed = self._waited = self._collating = 0.0
        self._judged = _Times()  # up to the start of the present minute
        self._judged_stage_seconds: np.ndarray | float = 0.0
        self._has_warned = False

    @property
    def share(self) -> float:
        return self._waited / self._elapsed if self._elapsed else 0.0

    def start_loop(self) -> None:
        self._judged_stage_seconds = 0.0  # each loop counts them anew

    def add(self, worked: float, waited: float, collating: float) -> bool:
        """Notes the seconds from one batch to the next. Returns whether a minute is full, and is to be judged."""
        self._elapsed += worked + waited
        self._waited += waited
        self._collating += collating
        return self._elapsed - self._judged.elapsed >= WARNING_SECONDS and not self._has_warned

    def judge(self, run: Run, stage_seconds: np.ndarray) -> None:
        """Warns if the loop has waited too much. `stage_seconds` are those of the whole loop so far."""
        now = _Times(self._elapsed, self._waited, self._collating)
        minute, recent = _Times(*np.subtract(now, self._judged)), stage_seconds - self._judged_stage_seconds
        self._judged, self._judged_stage_seconds = now, stage_seconds
        if minute.waited <= WARNING_SHARE * minute.elapsed:
            return
        self._has_warned = True
        # Whichever rank is the first to wait speaks for the job: it need not be rank 0.
        if (store := job_store()) is not None and store.add(job_key(f"waiting/{run.stream_key}"), 1) > 1:
            return
        if self._options.collate_fn is not None and minute.collating > minute.waited / 2:
            cause = "Most of that is in collate_fn, which runs in the loop itself. Move its work into a map."
        else:
            cause = f"{_slowest(run, recent if recent.any() else stage_seconds)} {self._more_hands(run)}"
        whose = f"Rank {self._shard.rank}'s" if self._shard.world_size > 1 else "The"
        share = minute.waited / minute.elapsed
        logger.warning(f"{whose} loop has waited for data for {share:.0%} of the last {minute.elapsed:.0f} s. {cause}")

    def _more_hands(self, run: Run) -> str:
        """How to get more done at the same time."""
        shard, workers, relays = self._shard, self._options.num_workers, self._options.relay
        lanes = len(shard.hosted_lanes(run.lanes) if relays else shard.lanes(run.lanes))
        if not run.length and not relays and shard.world_size > 1:
            return "End the stream with steps or epochs: without a length it has one lane, which every rank runs."
        if not run.length:
            return "End the stream with steps or epochs, and set num_workers: without a length it has one lane."
        if not relays and (times := repeated_work(run.lanes, shard.world_size)) > 1 and lanes > 1:
            return f"Set relay=True, as {times} ranks now do the same work."
        if workers < lanes:
            return f"Raise num_workers from {workers} to at most {lanes}, as far as there are free cores."
        return (
            "More workers cannot help, as each runs at least one lane. If there are free cores, go on with "
            f"continue_from in a run with more than {run.lanes} lanes."
        )


def _slowest(run: Run, seconds: np.ndarray) -> str:
    """Names the stage that takes the most time, all its copies in a mix together, and what would make it faster."""
    copies: dict[str, Counter[Stage]] = {}
    for stage, spent in zip(run.program.root.walk(), seconds.tolist(), strict=True):
        if not stage.selects:  # whose own time is spent waiting for the lane that reads the selection for all
            copies.setdefault(_title(stage), Counter())[stage] = spent
    title = max(copies, key=lambda name: copies[name].total())
    stage = copies[title].most_common(1)[0][0]
    share = copies[title].total() / (sum(times.total() for times in copies.values()) or 1)
    sources = [inner.label for inner in stage.walk() if isinstance(inner, Source)]
    chiefly = f", above all for '{sources[0]}'" if len(sources) == 1 < len(run.program.sources) else ""
    of_source = f" '{sources[0]}'" if isinstance(stage, Source) and not chiefly else ""
    return f"The slowest part is {title}{of_source}, with {share:.0%} of the stages' time{chiefly}.{_remedy(stage)}"


def _title(stage: Stage) -> str:
    if isinstance(stage, Source):
        return "reading"
    return f"{stage.name}({name_of(function)})" if (function := getattr(stage, "fn", None)) else stage.name


def _remedy(stage: Stage) -> str:
    if isinstance(stage, Source) and stage.location.catalog.remote:
        return " Keep its files in the job's region, and raise prefetch_factor if the store stalls now and then."
    return " Make that function cheaper, or let it see fewer records." if hasattr(stage, "fn") else ""
