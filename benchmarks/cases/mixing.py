"""How well `shuffle()` mixes a corpus that is sorted by site, and what that costs."""

from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.inputs.corpus import SUFFIXES, Corpus, write_layouts
from benchmarks.measuring.isolation import with_memory
from benchmarks.settings import LANES, Figures

FILES, FILE_RECORDS, SITE_RECORDS, RECORD_CHARS = 256, 2000, 500, 2000
STEPS, STEP_RECORDS = 800, 256


def _sorted_by_site(folder: Path, corpus: Corpus, files: int) -> None:
    text = "".join(corpus.texts()).encode("ascii", "ignore").decode()
    for file in range(files):
        numbers = range(file * FILE_RECORDS, (file + 1) * FILE_RECORDS)
        starts = (number * RECORD_CHARS % (len(text) - RECORD_CHARS) for number in numbers)
        texts = (text[start : start + RECORD_CHARS] for start in starts)
        rows = [{"site": number // SITE_RECORDS, "text": one} for number, one in zip(numbers, texts, strict=True)]
        write_layouts(folder, "web", f"part-{file:03}", rows)


def inputs(bench: Bench) -> Path:
    return warmed(bench.made("sites", _sorted_by_site, bench.corpus, bench.scaled(FILES)))


def sites_in_a_step(folder: Path, bench: Bench) -> Figures:
    """For each layout, with all lanes in one process and nothing tokenized."""
    steps, sites = bench.scaled(STEPS), bench.scaled(FILES) * FILE_RECORDS / SITE_RECORDS
    figures = {"true_sites": sites * (1 - (1 - 1 / sites) ** STEP_RECORDS)}
    for layout in SUFFIXES:

        def run(layout: str = layout) -> Figures:
            stream = sd.source(folder / layout / "web").shuffle()
            stream = stream.steps(steps + 1, global_batch_size=STEP_RECORDS, lanes=LANES)
            began = perf_counter()
            batches = iter(loader := stream.loader(STEP_RECORDS))
            found, first_s = [len(set(next(batches)["site"]))], perf_counter() - began
            found += [len(set(batch["site"])) for batch in islice(batches, steps - 1)]
            state = loader.state_dict()
            loader.close()
            began = perf_counter()
            loader.load_state_dict(state)
            next(iter(loader))
            return {"sites": float(np.mean(found)), "first_batch_s": first_s, "resume_s": perf_counter() - began}

        figures |= {f"{layout}_{name}": value for name, value in with_memory(run).items()}
    return figures
