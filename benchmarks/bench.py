"""What a case is given: its inputs, which are made once and kept, and the scale of the run."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.inputs import debian, derived, s3, tokenizer_files
from benchmarks.inputs.corpus import Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BATCH_SIZE, COPIES, DATA, LENGTH

MAKING_S = 1800


def made(folder: Path, make: Callable[..., None], *arguments: Any) -> Path:
    """A folder that `make` fills once, in another process, so that this one's caches stay cold."""
    if not folder.exists():
        print(f"  making {folder.relative_to(DATA)}", flush=True)
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        isolated(lambda: make(partial, *arguments), MAKING_S)
        partial.rename(folder)
        os.sync()  # or the disk would still be busy during the next run
    return folder


def warmed(folder: Path) -> Path:
    """The disk is not what is measured, and a virtual machine may drop its page cache between runs."""
    with open(os.devnull, "wb") as nowhere:
        for file in filter(Path.is_file, folder.rglob("*")):
            with file.open("rb") as content:
                os.sendfile(nowhere.fileno(), content.fileno(), 0, file.stat().st_size)
    return folder


class Bench:
    def __init__(self, corpus: Path | None, scale: float) -> None:
        self.scale = scale
        self.servers = ExitStack()  # closed after each case, so that none takes time from the next
        self.corpus = Corpus(corpus.resolve() if corpus else made(DATA / "corpus", debian.build))
        self.corpus.check()

    def scaled(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def steps(self, tokens: int) -> int:
        return self.scaled(tokens // (BATCH_SIZE * LENGTH))

    def made(self, name: str, make: Callable[..., None], *arguments: Any) -> Path:
        return made(DATA / self.corpus.identity / name, make, *arguments)

    def repeated(self, derive: Callable[[Path, Corpus], None] | None = None) -> Corpus:
        """Copies of the corpus, or of what `derive` makes of it."""
        name = derive.__name__ if derive else "documents"
        corpus = Corpus(self.made(name, derive, self.corpus)) if derive else self.corpus
        return Corpus(warmed(self.made(f"{name}-{COPIES}x", derived.repeated, corpus, COPIES)))

    def tokenizer(self, name: str) -> TokenizerFiles:
        return TokenizerFiles(made(DATA / "tokenizers" / name, tokenizer_files.download, name))

    def start_s3(self) -> int:
        """Gives the port of a server that holds the repeated corpus as JSONL."""
        return self.servers.enter_context(s3.server(warmed(self.made("minio", s3.fill, self.repeated()))))
