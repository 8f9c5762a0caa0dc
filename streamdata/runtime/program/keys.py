"""Names the bookmarks of a stream. They are a cache, so anything that may have changed a row gives another name."""

import json

import xxhash

from streamdata.runtime.program.compile import Program, clock_of
from streamdata.runtime.program.fingerprint import Facts
from streamdata.runtime.program.length import Length


def settings_key(program: Program, fingerprint: Facts, length: Length | None) -> str:
    """Of the settings that decide the lanes' rows, which are fewer than decide the run's. All ranks have the same."""
    facts = {key: value for key, value in fingerprint.items() if key not in {"step_offset", "tail"}}
    weights = program.mix and (program.mix.options.phases(), clock_of(program.mix, program.rows, program.timeline))
    settings = [facts, weights, type(length).__name__, *(program.pace or ())]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings).encode())


def stamped_key(program: Program, key_of_settings: str) -> str:
    """Also of each file's version, and of all that a function can reach."""
    stamps = [stage.stamp() for stage in program.root.walk()]
    return xxhash.xxh3_64_hexdigest(ascii([key_of_settings, stamps]).encode())
