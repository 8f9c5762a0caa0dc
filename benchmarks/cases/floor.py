"""What the parts reach alone, with no filter, shuffle, packing or tensors."""

import multiprocessing
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import CORES, GPT2, SMOLLM2, Figures

DOCUMENTS_AT_ONCE = 256


def parse_and_encode(bench: Bench, cores: int = CORES) -> Figures:
    """orjson and gigatoken in a process for each core. Each takes the largest file that is left."""
    definition = bench.tokenizer(GPT2).folder / "tokenizer.json"
    files = sorted(bench.corpus.files(), key=lambda file: -file.stat().st_size)

    def run() -> Figures:
        import gigatoken
        import orjson

        def build() -> Iterator[int]:
            tokenizer = gigatoken.Tokenizer(definition)

            def count(file: Path) -> int:
                tokens = 0
                with file.open("rb", buffering=1 << 20) as lines:
                    while texts := [orjson.loads(line)["text"] for line in islice(lines, DOCUMENTS_AT_ONCE)]:
                        tokens += len(tokenizer.encode_batch(texts, parallel=False).layout.content)
                return tokens

            return _on_cores(cores, count, files)

        return timed(build, int)

    return _without_batches(isolated(run))


def _on_cores(cores: int, count: Callable[[Path], int], files: list[Path]) -> Iterator[int]:
    taken, counts = multiprocessing.Value("i", 0), multiprocessing.SimpleQueue()

    def work() -> None:
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(files):
                return
            counts.put(count(files[number]))

    for _ in range(cores):
        multiprocessing.Process(target=work, daemon=True).start()
    for _ in files:
        yield counts.get()


def gigatoken_alone(bench: Bench) -> Figures:
    """gigatoken's own JSONL reader and threads: no text passes through Python."""
    definition = bench.tokenizer(GPT2).folder / "tokenizer.json"

    def build() -> Iterator[Any]:
        import gigatoken

        tokenizer = gigatoken.Tokenizer(definition)
        source = gigatoken.JsonlFileSource([str(file) for file in bench.corpus.files()], field="text")
        return (tokenizer.encode_files(whole, parallel=True) for whole in [source])

    return _without_batches(isolated(lambda: timed(build, lambda ids: len(ids.layout.content))))


def smollm2_reference(bench: Bench) -> Figures:
    """The reference's fastest batch call on all cores, on texts that are already in memory."""
    smol, corpus = bench.tokenizer(SMOLLM2), bench.thinned(6)

    def build() -> Iterator[Any]:
        texts, reference = list(corpus.texts()), smol.load().backend_tokenizer
        parts = (texts[start : start + DOCUMENTS_AT_ONCE] for start in range(0, len(texts), DOCUMENTS_AT_ONCE))
        return map(reference.encode_batch_fast, parts)

    return _without_batches(isolated(lambda: timed(build, lambda encodings: sum(map(len, encodings)))))


def _without_batches(figures: Figures) -> Figures:
    return {key: value for key, value in figures.items() if key not in {"first_batch_s", "rate_after_first"}}
