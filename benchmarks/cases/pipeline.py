"""The pipeline that is measured, in Python and as a config: filter, interleave, shuffle, tokenize, pack."""

from pathlib import Path
from typing import Any

import yaml

import streamdata as sd
from benchmarks.cases.workloads import Workload
from benchmarks.settings import BATCH_SIZE, CORES, KOREAN, LANES, LENGTH, MIN_CHARS, MIN_HANGUL

ENDLESS = 10_000_000  # steps, for a run that is stopped by the clock


def _rules(source: str) -> dict[str, Any]:
    return {"min_chars": MIN_CHARS} | ({"script": "hangul", "min_script_ratio": MIN_HANGUL} if source == KOREAN else {})


def source(work: Workload, name: str) -> sd.Stream:
    return sd.source(work.pattern(name), storage_options=work.storage_options)


def filtered(work: Workload) -> dict[str, sd.Stream]:
    return {name: source(work, name).filter(**_rules(name)) for name in work.corpus.sources}


def documents(work: Workload, **options: Any) -> sd.Stream:
    return sd.interleave(filtered(work)).shuffle().tokenize(work.tokenizer.folder, **options)


def weighted(work: Workload, inputs: dict[str, sd.Stream], weights: dict[str, float]) -> sd.Stream:
    return sd.interleave(inputs, weights=weights, by="tokens").shuffle().tokenize(work.tokenizer.folder)


def rows(stream: sd.Stream, steps: int = ENDLESS) -> sd.Stream:
    return stream.pack(LENGTH).steps(steps, global_batch_size=BATCH_SIZE, lanes=LANES)


def batches(stream: sd.Stream, steps: int = ENDLESS, workers: int = CORES, **options: Any) -> sd.Loader:
    return rows(stream, steps).loader(BATCH_SIZE, num_workers=workers, **options)


def write_config(folder: Path, work: Workload, tokenizer: str | None = None, **training: Any) -> Path:
    sources = {
        name: {
            "path": work.pattern(name),
            "storage_options": work.storage_options,
            "transforms": [{"filter": _rules(name)}],
        }
        for name in work.corpus.sources
    }
    transforms = ["shuffle", {"tokenize": tokenizer or str(work.tokenizer.folder)}, {"pack": LENGTH}]
    training = {"num_steps": ENDLESS, "global_batch_size": BATCH_SIZE, "lanes": LANES} | training
    file = folder / "run.yaml"
    file.write_text(yaml.safe_dump({"sources": sources, "transforms": transforms, "training": training}))
    return file
