"""LitData, on shards that it converts beforehand. The conversion gets gigatoken too."""

import contextlib
import io
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.bench import Bench, warmed
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, CORES, GPT2, LENGTH, Figures

CHUNK_ROWS = 2048


@cache
def _gigatoken(files: TokenizerFiles) -> Any:
    import gigatoken

    return gigatoken.Tokenizer(files.folder / "tokenizer.json")


def _documents(files: TokenizerFiles, corpus: Corpus, number: int) -> Iterator[torch.Tensor]:
    yield from map(torch.from_numpy, derived.encoded(corpus.files()[number], _gigatoken(files), files.eos))


def _convert(out: Path, corpus: Corpus, files: TokenizerFiles) -> None:
    import litdata

    began = perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        litdata.optimize(
            partial(_documents, files, corpus),
            list(range(len(corpus.files()))),
            str(out / "shards"),
            chunk_size=CHUNK_ROWS * LENGTH,
            item_loader=litdata.TokensLoader(),
            num_workers=CORES,
            start_method="fork",
            verbose=False,
        )
    (out / "seconds").write_text(str(perf_counter() - began))


def shards(bench: Bench, workers: int) -> Figures:
    folder = warmed(bench.made("litdata", _convert, bench.corpus, bench.tokenizer(GPT2)))

    def run() -> Figures:
        import litdata

        def build() -> Iterator[Any]:
            blocks = litdata.TokensLoader(block_size=LENGTH)
            dataset = litdata.StreamingDataset(str(folder / "shards"), item_loader=blocks, shuffle=True, drop_last=True)
            return _for_a_model(litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers))

        return timed(build)

    return isolated(run) | {"conversion_s": float((folder / "seconds").read_text())}


def _for_a_model(loader: DataLoader[Any]) -> Iterator[Any]:
    for batch in loader:
        yield dict.fromkeys(("input_ids", "labels"), batch.long())
