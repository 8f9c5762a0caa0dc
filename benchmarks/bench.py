"""What a case is given: its inputs, which are made once and kept, and the scale of the run."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.inputs import converted, debian, derived, s3, tokenizer_files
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
    def __init__(self, corpus: Path | None, scale: float, servers: ExitStack) -> None:
        self.scale, self._servers = scale, servers
        self._port: int | None = None
        self.corpus = Corpus(corpus.resolve() if corpus else made(DATA / "corpus", debian.build))
        self.corpus.check()
        if scale < 1:
            self.corpus = self.thinned(round(1 / scale))

    def scaled(self, count: int) -> int:
        return max(1, int(count * self.scale))

    def steps(self, tokens: int) -> int:
        return self.scaled(tokens // (BATCH_SIZE * LENGTH))

    def made(self, name: str, make: Callable[..., None], *arguments: Any) -> Path:
        return made(DATA / self.corpus.identity() / name, make, *arguments)

    def derived(self, name: str, make: Callable[..., None], *arguments: Any) -> Corpus:
        return Corpus(self.made(name, make, self.corpus, *arguments))

    def thinned(self, every: int) -> Corpus:
        return self.derived(f"one-in-{every}", derived.thinned, every)

    def repeated(self, corpus: Corpus | None = None) -> Corpus:
        name = f"{corpus.root.name if corpus else 'documents'}-{COPIES}x"
        return Corpus(warmed(self.made(name, converted.repeated_and_indexed, corpus or self.corpus, COPIES)))

    def tokenizer(self, name: str) -> TokenizerFiles:
        return TokenizerFiles(made(DATA / "tokenizers" / name, tokenizer_files.make, name))

    def s3_port(self) -> int:
        """Of a server that holds the repeated corpus as JSONL."""
        folder = warmed(self.made("minio", s3.fill, self.repeated()))
        if self._port is None:
            self._port = self._servers.enter_context(s3.server(folder))
        return self._port
