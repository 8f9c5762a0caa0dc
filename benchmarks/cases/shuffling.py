"""How well `shuffle()` mixes a corpus that is sorted by site."""

from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

import pyarrow as pa

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import ENDLESS
from benchmarks.inputs.corpus import LAYOUTS, Corpus, write_layouts
from benchmarks.measuring.isolation import isolated
from benchmarks.settings import LANES, SITE_FILES, SITE_RECORDS, STEP_RECORDS, Contenders, Figures

FILE_RECORDS, RECORD_CHARS, STEPS = 2000, 2000, 800


def _sorted_by_site(folder: Path, corpus: Corpus) -> None:
    text = "".join(corpus.texts()).encode("ascii", "ignore").decode()
    (packed := folder / "zstd/web").mkdir(parents=True)
    for file in range(SITE_FILES):
        rows = []
        for number in range(file * FILE_RECORDS, (file + 1) * FILE_RECORDS):
            start = number * RECORD_CHARS % (len(text) - RECORD_CHARS)
            rows.append({"site": number // SITE_RECORDS, "text": text[start : start + RECORD_CHARS]})
        write_layouts(folder, "web", stem := f"part-{file:03}", rows)
        lines = (folder / f"jsonl/web/{stem}.jsonl").read_bytes()
        (packed / f"{stem}.jsonl.zst").write_bytes(pa.compress(lines, "zstd", asbytes=True))


def sites_in_a_step(bench: Bench) -> Contenders:
    """For each layout, with all lanes in one process and nothing tokenized."""
    folder = warmed(bench.made("sites", _sorted_by_site, bench.corpus))
    return {
        layout: partial(isolated, partial(_count_sites, folder / layout / "web", bench.scaled(STEPS)))
        for layout in (*LAYOUTS, "zstd")
    }


def _count_sites(folder: Path, steps: int) -> Figures:
    stream = sd.source(folder).shuffle().steps(ENDLESS, global_batch_size=STEP_RECORDS, lanes=LANES)
    counts = [len(set(batch["site"])) for batch in islice(stream.loader(STEP_RECORDS), steps)]
    sites = SITE_FILES * FILE_RECORDS / SITE_RECORDS
    return {"sites": fmean(counts), "true_sites": sites * (1 - (1 - 1 / sites) ** STEP_RECORDS)}
