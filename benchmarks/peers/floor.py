"""The floor: what a JSON parser and gigatoken reach alone, with no filter, shuffle, packing or tensors."""

import multiprocessing
from collections.abc import Iterator
from itertools import cycle

from benchmarks.cases.workloads import Workload
from benchmarks.settings import CORES

BYTES_AT_ONCE = 1 << 20


def token_counts(work: Workload) -> Iterator[int]:
    """A process for each core, each with its own files."""
    import orjson

    files, tokenizer, queue = work.files(), work.tokenizer.gigatoken(), multiprocessing.SimpleQueue()

    def encode(core: int) -> None:
        for file in cycle(files[core::CORES]):
            with open(file, "rb", buffering=BYTES_AT_ONCE) as content:
                while texts := [orjson.loads(line)["text"] for line in content.readlines(BYTES_AT_ONCE)]:
                    queue.put(len(tokenizer.encode_batch(texts, parallel=False).layout.content))

    def counts() -> Iterator[int]:
        for core in range(CORES):
            multiprocessing.Process(target=encode, args=(core,), daemon=True).start()
        while True:
            yield queue.get()

    return counts()
