"""Names the bookmarks of a stream. They are a cache, so anything that may have changed a row gives another name."""

import json
from typing import TYPE_CHECKING

import xxhash

from streamdata.runtime.program.compile import clock_of
from streamdata.runtime.program.fingerprint import as_in_format_2

if TYPE_CHECKING:
    from streamdata.runtime.run import Run


def settings_key(run: "Run", *, format_2: bool = False) -> str:
    """Of the settings that decide the lanes' rows, which are fewer than decide the run's. All ranks have the same."""
    program, facts = run.program, as_in_format_2(run.fingerprint) if format_2 else run.saved_fingerprint
    facts = {key: value for key, value in facts.items() if key not in {"step_offset", "tail"}}
    weights = program.mix and (program.mix.options.phases(), clock_of(program.mix, program.rows, program.timeline))
    settings = [facts, weights, type(run.length).__name__, *(program.pace or ())]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings).encode())


def stamped_key(run: "Run") -> str:
    """Also of each file's version, and of all that a function can reach."""
    stamps = [stage.stamp() for stage in run.program.root.walk()]
    return xxhash.xxh3_64_hexdigest(ascii([run.stream_key, stamps]).encode())
