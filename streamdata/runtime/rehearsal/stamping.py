"""Names the bookmarks of a stream. They are a cache, so anything that may have changed a row gives another name."""

import json
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import xxhash

from streamdata.core.errors import DataError
from streamdata.runtime.program.compiling import clock_of
from streamdata.runtime.program.fingerprint import as_in_format_2
from streamdata.runtime.runner import LaneRunner
from streamdata.transforms.functions import WithFunction

if TYPE_CHECKING:
    from streamdata.runtime.run import Run

_TRIED_LANES, _TRIED_ROWS = 2, 256


def stream_key(run: "Run", *, format_2: bool = False) -> str:
    """Of the settings that decide the lanes' rows, which are fewer than decide the run's. All ranks have the same."""
    program, facts = run.program, as_in_format_2(run.fingerprint) if format_2 else run.saved_fingerprint
    facts = {key: value for key, value in facts.items() if key not in {"step_offset", "tail"}}
    weights = program.mix and (program.mix.options.phases(), clock_of(program.mix, program.rows, program.timeline))
    return xxhash.xxh3_64_hexdigest(json.dumps([facts, weights, type(run.length).__name__]).encode())


def stamped_key(run: "Run") -> str:
    """Also of each file's version, and of what a function can reach and what it does to some records."""
    stages = list(run.program.root.walk())
    stamps = [stage.stamp() for stage in stages]
    tried = _first_rows(run) if any(isinstance(stage, WithFunction) for stage in stages) else None
    return xxhash.xxh3_64_hexdigest(ascii([stream_key(run), stamps, tried]).encode())


def _first_rows(run: "Run") -> list[Any]:
    found = []
    for lane in range(0, run.lanes, -(-run.lanes // _TRIED_LANES)):
        with suppress(DataError), closing(LaneRunner(run.program.root, run.lane(lane))) as runner:
            trail = runner.read(_TRIED_ROWS)[1]
            found.append(trail.digest())
    return found
