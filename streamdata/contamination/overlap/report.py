"""The matches as a table to keep, and as a summary."""

import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from streamdata.contamination.benchmarks import Benchmarks
from streamdata.contamination.overlap.scan import EXAMPLES, Sighting, in_utf8
from streamdata.runtime.run import Run
from streamdata.support.errors import ConfigError
from streamdata.support.whole_files import whole_file, why_unwritable

_TEXT, _WHOLE = pa.string(), pa.int64()
SCHEMA = pa.schema(
    {
        "benchmark": _TEXT,
        "item": _WHOLE,
        "source": _TEXT,
        "file": _TEXT,
        "line": _WHOLE,
        "coverage": pa.float64(),
        "step": _WHOLE,
    }
)


def check_destination(out: Path) -> None:
    """Before the scan, which may take hours."""
    if out.suffix.lower() != ".parquet":
        raise ConfigError(f"{out}: the matches are written as Parquet. End the name in .parquet.")
    if out.is_dir() or (out.is_file() and out.stat().st_size and not _holds_hits(out)):
        raise ConfigError(f"{out} exists and is no result of overlap, so it is left as it is. Choose another name.")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in out.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise ConfigError(f"{out} cannot be written: {why_unwritable(error)}") from None


def _holds_hits(path: Path) -> bool:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return bool(pyarrow.parquet.read_schema(file).names == SCHEMA.names)
    return False


def hits_table(run: Run, benchmarks: Benchmarks, sightings: list[Sighting]) -> pa.Table:
    owners = np.repeat(np.arange(len(sightings)), [len(one.coverages) for one in sightings]).astype(np.int64)
    items = np.array([item for one in sightings for item in one.coverages], dtype=np.int64)
    listed, sources = benchmarks.benchmark_of(items), run.program.sources
    columns = [
        pa.array([in_utf8(benchmark.name) for benchmark in benchmarks.listed]).take(listed),
        items - benchmarks.first_items[listed],
        pa.array([sources[one.source].label for one in sightings], _TEXT).take(owners),
        pa.array([one.file for one in sightings], _TEXT).take(owners),
        pa.array([one.line for one in sightings], _WHOLE).take(owners),
        [coverage for one in sightings for coverage in one.coverages.values()],
        pa.array([one.step for one in sightings], _WHOLE).take(owners),
    ]
    return pa.table(columns, schema=SCHEMA)


def write_hits(table: pa.Table, out: Path) -> None:
    with whole_file(out) as file:
        pyarrow.parquet.write_table(table, file)


def summarize(run: Run, benchmarks: Benchmarks, sightings: list[Sighting], searched: Counter[int]) -> dict[str, Any]:
    groups: defaultdict[int, defaultdict[int, list[tuple[int, Sighting]]]] = defaultdict(lambda: defaultdict(list))
    for one in sightings:
        for item in one.coverages:
            groups[int(benchmarks.benchmark_of(item))][one.source].append((item, one))
    sources, listed = run.program.sources, []
    for number, benchmark in enumerate(benchmarks.listed):
        own, first = groups[number], int(benchmarks.first_items[number])
        by_source = {
            sources[source].label: _figures(own[source]) | {"examples": _examples(own[source], first)}
            for source in sorted(own)
        }
        figures = _figures([hit for hits in own.values() for hit in hits])
        listed.append({**benchmark._asdict(), **figures, "sources": by_source})
    legible = (source for source in sources if source.kind == "records" or source.tokenizer)
    return {"searched": {source.label: searched[source.number] for source in legible}, "benchmarks": listed}


def _figures(hits: list[tuple[int, Sighting]]) -> dict[str, Any]:
    return {
        "items_found": len({item for item, _ in hits}),
        "items_over_half": len({item for item, one in hits if one.coverages[item] > 0.5}),
        "records": len({one.identity[-4:-1] for _, one in hits}),
        "matches": len(hits),
        "first_step": min((one.step for _, one in hits if one.step is not None), default=None),
    }


def _examples(hits: list[tuple[int, Sighting]], first_item: int) -> list[dict[str, Any]]:
    distinct: dict[tuple[int, str, int | None], dict[str, Any]] = {}
    for item, one in hits:
        if item in one.examples and len(distinct) < EXAMPLES:
            place = {"item": item - first_item, "file": one.file, "line": one.line, "step": one.step}
            text = dict(zip(("before", "match", "after"), one.examples[item], strict=True))
            distinct.setdefault((item, one.file, one.line), {**place, "coverage": one.coverages[item], **text})
    return list(distinct.values())
