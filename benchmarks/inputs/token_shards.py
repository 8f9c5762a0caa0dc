"""The corpus tokenized beforehand: as NumPy files, and in LitData's format."""

import contextlib
import io
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.inputs.corpus import Corpus, kept_texts
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.settings import CORES, LENGTH

CHUNK_ROWS = 16_384  # LitData's default of 64 MB a chunk

_gigatoken = cache(TokenizerFiles.gigatoken)


def _documents(tokenizer: TokenizerFiles, file: Path) -> list[Any]:
    """Each with its separator."""
    layout = _gigatoken(tokenizer).encode_batch(kept_texts(file), parallel=False).layout
    ids, ends = np.asarray(layout.content.data).astype(np.uint16), np.asarray(layout.offsets.data)[1:]
    return np.split(np.insert(ids, ends, tokenizer.eos), ends + np.arange(1, len(ends) + 1))[:-1]


def for_numpy(out: Path, corpus: Corpus, tokenizer: TokenizerFiles) -> None:
    for file in corpus.files():
        np.save(out / f"{file.parent.name}-{file.stem}.npy", np.concatenate(_documents(tokenizer, file)))


def _tensors(tokenizer: TokenizerFiles, files: list[Path], number: int) -> Iterator[torch.Tensor]:
    yield from map(torch.from_numpy, _documents(tokenizer, files[number]))


def for_litdata(out: Path, corpus: Corpus, tokenizer: TokenizerFiles) -> None:
    import litdata

    files = corpus.files()
    with contextlib.redirect_stdout(io.StringIO()):
        litdata.optimize(
            partial(_tensors, tokenizer, files),
            list(range(len(files))),
            str(out / "shards"),
            chunk_size=CHUNK_ROWS * LENGTH,
            item_loader=litdata.TokensLoader(),
            num_workers=CORES,
            start_method="fork",
            verbose=False,
        )
