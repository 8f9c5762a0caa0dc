"""How well `shuffle()` mixes a corpus that is sorted by site, and what that costs."""

from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import ENDLESS
from benchmarks.inputs.corpus import SUFFIXES, Corpus, write_layouts
from benchmarks.measuring.isolation import isolated, with_memory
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
        measured = with_memory(partial(_from_the_start, folder / layout / "web", steps))
        measured["resume_s"] = isolated(partial(_resumed, folder / layout / "web", measured.pop("state")))
        figures |= {f"{layout}_{name}": value for name, value in measured.items()}
    return figures


def _loader(folder: Path) -> sd.Loader:
    stream = sd.source(folder).shuffle().steps(ENDLESS, global_batch_size=STEP_RECORDS, lanes=LANES)
    return stream.loader(STEP_RECORDS)


def _from_the_start(folder: Path, steps: int) -> Figures:
    began = perf_counter()
    batches = iter(loader := _loader(folder))
    found, first_s = [len(set(next(batches)["site"]))], perf_counter() - began
    found += [len(set(batch["site"])) for batch in islice(batches, steps - 1)]
    return {"sites": float(np.mean(found)), "first_batch_s": first_s, "state": loader.state_dict()}


def _resumed(folder: Path, state: Any) -> float:
    began, loader = perf_counter(), _loader(folder)
    loader.load_state_dict(state)
    next(iter(loader))
    return perf_counter() - began
