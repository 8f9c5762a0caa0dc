"""Spreads the lanes over cores, ranks and the parts of a job array, and brings their findings together."""

import gzip
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from streamdata.contamination.benchmarks import Benchmarks
from streamdata.contamination.options import DecontaminateOptions
from streamdata.contamination.overlap.report import check_destination, hits_table, summarize, write_hits
from streamdata.contamination.overlap.scan import Report, Scan, Sighting, lanes_of, scan
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.log import Progress, launched_as, warn
from streamdata.support.task_pool import own_part, spread
from streamdata.support.threads import Flag
from streamdata.support.whole_files import remove_if_empty, whole_file


def overlap(
    run: Run, options: DecontaminateOptions, out: Path | None, part: int, parts: int, progress: Progress
) -> dict[str, Any]:
    if parts > 1 and out is None:
        raise ConfigError("overlap: parts meet beside the result. Give --out, in a folder that all of them share.")
    if options.column and run.program.root.kind != "records":
        raise ConfigError("overlap: this stream is searched in the column that it tokenizes. Leave out --column.")
    if out is not None:
        check_destination(out)
    benchmarks = Benchmarks(options, "overlap")
    run.list_files()
    _check_shards(run)
    facts = [run.stream_key, run.fingerprint, repr(run.timeline), benchmarks.numbered_digest, options.n, options.column]
    key, lanes = xxhash.xxh3_64_hexdigest(json.dumps(facts).encode()), own_part(range(lanes_of(run)), part, parts)
    kept = {lane: out.with_name(f"{out.name}.parts") / f"{key}-lane-{lane}" for lane in lanes} if out else {}

    def work(lane: int, report: Report, stopped: Flag) -> bytes:
        with suppress(KeyError, FileNotFoundError):
            return kept[lane].read_bytes()
        found = scan(run, benchmarks, options.column, lane, report, stopped)
        packed = gzip.compress(msgspec.msgpack.encode(found), compresslevel=3)
        if parts > 1:
            with whole_file(kept[lane]) as file:
                file.write(packed)
        return packed

    results = spread(f"overlap/{key}/{part}/{parts}", work, lanes, progress) if lanes else []
    scans = [msgspec.msgpack.decode(gzip.decompress(packed), type=Scan) for packed in results]
    sightings = [one for found in scans for one in found.sightings]
    sightings.sort(key=lambda one: (one.step or 0, one.source, one.file, one.line or 0))
    if run.timeline.epoch_starts:
        sightings = list(_without_second_halves(sightings))
    if out is not None and parts == 1 and launched_as()[0] == 0:
        write_hits(hits_table(run, benchmarks, sightings), out)
        for path in kept.values():
            path.unlink(missing_ok=True)
        remove_if_empty([kept[0].parent])
    return summarize(run, benchmarks, sightings, sum((Counter(found.searched) for found in scans), Counter()))


def _check_shards(run: Run) -> None:
    blind = [source.label for source in run.program.sources if source.kind == "documents" and not source.tokenizer]
    message = f"overlap: the ids of {', '.join(blind)} cannot be searched. Give each token source its tokenizer."
    if len(blind) == len(run.program.sources):
        raise ConfigError(message)
    if blind:
        warn(message)


def _without_second_halves(sightings: list[Sighting]) -> Iterator[Sighting]:
    """Under `epochs`, two spans share the document at which they meet. It counts once, at the earlier step."""
    cut, seen = {one.identity for one in sightings if not one.begins}, set()
    beginnings = Counter(one.identity for one in sightings if one.begins and one.identity in cut)
    for one in sightings:
        if one.identity not in cut:
            yield one
        elif beginnings[one.identity] > 1:  # a weighted mix repeats it within the epoch
            yield from [one] * one.begins
        elif one.identity not in seen:
            seen.add(one.identity)
            yield one
