"""The pipeline that is measured: filter, interleave, shuffle, tokenize, pack."""

from typing import Any

import streamdata as sd
from benchmarks.cases.workloads import Workload
from benchmarks.settings import BATCH_SIZE, CORES, KOREAN, LANES, LENGTH, MIN_CHARS, MIN_HANGUL

ENDLESS = 10_000_000  # steps, for a run that is stopped by the clock


def source(work: Workload, name: str, **options: Any) -> sd.Stream:
    return sd.source(work.folder(name), storage_options=work.storage_options, **options)


def filtered(work: Workload, name: str, **options: Any) -> sd.Stream:
    script = {"script": "hangul", "min_script_ratio": MIN_HANGUL} if name == KOREAN else {}
    return source(work, name, **options).filter(min_chars=MIN_CHARS, **script)


def documents(work: Workload, **options: Any) -> sd.Stream:
    mix = sd.interleave({name: filtered(work, name) for name in work.corpus.sources})
    return mix.shuffle().tokenize(work.tokenizer.folder, **options)


def batches(stream: sd.Stream, steps: int = ENDLESS, **packing: Any) -> sd.Loader:
    rows = stream.pack(LENGTH, **packing).steps(steps, global_batch_size=BATCH_SIZE, lanes=LANES)
    return rows.loader(BATCH_SIZE, num_workers=CORES)
