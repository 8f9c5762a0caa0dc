"""The floor: what a JSON parser and gigatoken reach alone, with no filter, shuffle, packing or tensors."""

import multiprocessing
from collections.abc import Iterator
from itertools import cycle
from typing import Any

from benchmarks.cases.workloads import Workload
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import CORES, Figures

BYTES_AT_ONCE = 1 << 20


def parse_and_encode(work: Workload, seconds: float) -> Figures:
    """A process for each core, each with its own files. The sources take turns, as they do for the others."""
    files = sorted(work.corpus.files(), key=lambda file: file.name)

    def counts(tokenizer: Any) -> Iterator[int]:
        import orjson

        queue = multiprocessing.SimpleQueue()

        def encode(core: int) -> None:
            for file in cycle(files[core::CORES]):
                with file.open("rb", buffering=BYTES_AT_ONCE) as content:
                    while texts := [orjson.loads(line)["text"] for line in content.readlines(BYTES_AT_ONCE)]:
                        queue.put(len(tokenizer.encode_batch(texts, parallel=False).layout.content))

        for core in range(CORES):
            multiprocessing.Process(target=encode, args=(core,), daemon=True).start()
        while True:
            yield queue.get()

    return isolated(lambda: timed(lambda: counts(work.tokenizer.gigatoken()), seconds, int))
