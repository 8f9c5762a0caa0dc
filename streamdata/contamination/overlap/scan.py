"""Runs one lane, and notes each match that it delivers."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from msgspec import Struct

from streamdata.contamination.benchmarks import Benchmarks, Hit
from streamdata.contamination.overlap.carriers import FOUND, Found, found_in, watched
from streamdata.contamination.texts import searched_texts
from streamdata.contamination.words import characters_of
from streamdata.core.chunks import Chunk, Documents, Records, Rows
from streamdata.core.cursor import START, Scope
from streamdata.runtime.lanes.blocks import BlockMaker
from streamdata.runtime.rehearsal.rehearse import rows_at_a_time
from streamdata.runtime.run import Run
from streamdata.runtime.runner import LaneRunner
from streamdata.support.threads import Flag
from streamdata.transforms.mixing.weighted import Weighted

EXAMPLES = 3  # for each benchmark and source
_CONTEXT, _LONGEST_EXAMPLE = 60, 300  # characters
_BYTES_IN_A_LANE, _LEAST_LANES, _MOST_LANES = 1 << 28, 8, 4096

Report = Callable[[float], None]


class Sighting(Struct, array_like=True):
    """One time that a record which matches is delivered."""

    step: int | None
    source: int
    file: str
    line: int | None
    identity: tuple[int, ...]  # the same for the parts of a document that the end of a span has cut
    begins: bool  # whether its first token came too
    coverages: dict[int, float]  # by item
    examples: dict[int, tuple[str, str, str]]  # for a few items: the text before the match, the match, and after it


class Scan(Struct):
    searched: dict[int, int]  # records, by source
    sightings: list[Sighting]


def in_utf8(name: str) -> str:
    """A file's name may hold any bytes, and msgpack and Arrow take only UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def lanes_of(run: Run) -> int:
    """A stream without a length has one. As it has no steps to find, it can be split, unless weights end it."""
    if run.length or any(isinstance(stage, Weighted) for stage in run.program.root.walk()):
        return run.lanes
    size = sum(int(source.location.catalog.sizes.sum()) for source in run.program.sources)
    return min(max(size // _BYTES_IN_A_LANE, _LEAST_LANES), _MOST_LANES)


def scan(run: Run, benchmarks: Benchmarks, column: str | None, lane: int, report: Report, stopped: Flag) -> Scan:
    run = copy.copy(run)  # with its count of rows and its bookmarks
    vars(run)["program"] = replace(run.program, root=run.program.root.rewrite(lambda s: watched(s, benchmarks)))
    searched: Counter[int] = Counter()
    shown: Counter[tuple[int, int]] = Counter()
    sightings: list[Sighting] = []
    scope = Scope(run.lane(lane), START)
    for chunk, numbers, turn in (_of_the_run if run.length else _of_one_pass)(run, lane, report, stopped):
        if isinstance(chunk, Records):
            kept, texts = searched_texts(chunk, column, scope)
            tags, found = kept.tags, found_in(texts, benchmarks)
            rows = np.flatnonzero(np.isin(chunk.tags, tags)) if len(kept) < len(chunk) else np.arange(len(chunk))
        else:
            assert isinstance(chunk, Rows | Documents)
            pieces, counts = (chunk.pieces, np.diff(chunk.bounds)) if isinstance(chunk, Rows) else (chunk, 1)
            tags, found, rows = pieces.tags, pieces.values[FOUND], np.repeat(np.arange(len(chunk)), counts)
        searched.update(tags["source"][tags["part"] == 0].tolist())
        for index in np.flatnonzero(found):
            one: Found = found[index]
            tag = tags[index]
            if one.number is None:
                one.number, source = len(sightings), int(tag["source"])
                step = run.timeline.step_of(numbers[rows[index]]) if run.length else None
                identity = (*turn, source, *(int(tag[name]) for name in ("group", "index", "copy")))
                coverages = {hit.item: hit.coverage for hit in one.hits}
                examples = {}
                for hit in one.hits:
                    shown[pair := (int(benchmarks.benchmark_of(hit.item)), source)] += 1
                    if shown[pair] <= EXAMPLES:
                        examples[hit.item] = _in_context(one.text, hit)
                file, line = run.program.sources[source].file_and_line(tag)
                place = source, in_utf8(file), line
                sightings.append(Sighting(step, *place, identity, False, coverages, examples))
            sightings[one.number].begins |= bool(tag["part"] == 0)
    return Scan(dict(searched), sightings)


def _of_the_run(run: Run, lane: int, report: Report, stopped: Flag) -> Iterator[tuple[Chunk, range, tuple[int, ...]]]:
    """The lane's rows, their numbers, and their epoch with whether they fill up its last step."""
    timeline, first, end = run.timeline, 0, run.timeline.rows or 0
    with closing(BlockMaker(run, lane, 0, None, stopped)) as maker:
        while first < end:
            stop = min(first + rows_at_a_time(run) * run.lanes, timeline.next_break(first) or end)
            epoch, full = timeline.epoch_of(first), end
            if timeline.epoch_starts:
                full = timeline.rows_of_epoch(epoch)[0] + sum(counted.rows for counted in run.census.lanes[epoch])
            chunk, numbers = maker.span.read(first, stop)[0], timeline.rows_of_lane(lane, first, stop)
            if real := len(timeline.rows_of_lane(lane, first, min(stop, full))):
                assert chunk is not None
                yield chunk.slice(0, real), numbers, (epoch, 0)
            if chunk is not None and real < len(chunk) and getattr(run.length, "tail", None) == "repeat":
                yield chunk.slice(real, len(chunk)), numbers[real:], (epoch, 1)
            report((first := stop) / end)


def _of_one_pass(run: Run, lane: int, report: Report, stopped: Flag) -> Iterator[tuple[Chunk, range, tuple[int, ...]]]:
    with closing(LaneRunner(run.program.root, replace(run.lane(lane, 0, stopped), count=lanes_of(run)))) as runner:
        while (read := runner.read(rows_at_a_time(run)))[0] is not None:
            yield read[0], range(0), ()
            report(float(read[1].deliveries.tags["due"][-1]))


def _in_context(text: str, hit: Hit) -> tuple[str, str, str]:
    start, stop = characters_of(text, hit.start, hit.stop)
    stop = min(stop, start + _LONGEST_EXAMPLE)
    return text[max(0, start - _CONTEXT) : start], text[start:stop], text[stop : stop + _CONTEXT]
