"""What a case is given: its inputs, made on first use."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.inputs import debian, derived, s3, tokenizer_files
from benchmarks.inputs.corpus import Corpus
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BATCH_SIZE, DATA, LENGTH

QUICK_DIVISOR = 24

# Lanes wrap on their own clocks, so a run stops well before the corpus ends. The audit proves that this is enough.
SHARE_READ, QUICK_SHARE_READ = 0.75, 0.4


def made(folder: Path, make: Callable[..., None], *arguments: Any) -> Path:
    """A folder that `make` fills once, in another process, so that this one's caches stay cold."""
    if not folder.exists():
        print(f"  making {folder.relative_to(DATA)}", flush=True)
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        isolated(lambda: make(partial, *arguments), timeout_s=1800)
        partial.rename(folder)
        os.sync()  # or the disk would still be busy during the next run
    return folder


def warmed(folder: Path) -> Path:
    """The disk is not what is measured, and a virtual machine may drop its page cache between runs."""
    for file in filter(Path.is_file, folder.rglob("*")):
        file.read_bytes()
    return folder


class Bench:
    def __init__(self, corpus: Path | None, quick: bool, servers: ExitStack) -> None:
        self._quick, self._servers = quick, servers
        self.first_turn = True
        self.corpus = Corpus(corpus.resolve() if corpus else made(DATA / "corpus", debian.build))
        self.corpus.check()
        if quick:
            self.corpus = Corpus(self.made("quick", derived.thinned, self.corpus, QUICK_DIVISOR))

    def made(self, name: str, make: Callable[..., None], *arguments: Any) -> Path:
        return made(DATA / self.corpus.identity() / name, make, *arguments)

    def scaled(self, count: int) -> int:
        return max(1, count // 100) if self._quick else count

    def thinned(self, every: int) -> Corpus:
        """For slow contenders. They read it to its end, so that nothing they buffer is work thrown away."""
        if self._quick:
            every = min(every, 4)
        return Corpus(self.made(f"one-in-{every}", derived.thinned, self.corpus, every))

    def tokenizer(self, name: str) -> TokenizerFiles:
        return TokenizerFiles(made(DATA / "tokenizers" / name, tokenizer_files.download, name))

    def steps(self, corpus: Corpus, tokenizer: TokenizerFiles) -> int:
        name = f"tokens-{corpus.identity()}-{tokenizer.folder.name}"
        tokens = int((self.made(name, tokenizer_files.estimate_tokens, corpus, tokenizer) / "tokens").read_text())
        return int(tokens * (QUICK_SHARE_READ if self._quick else SHARE_READ)) // (BATCH_SIZE * LENGTH)

    @cached_property
    def s3_port(self) -> int:
        port = self._servers.enter_context(s3.server())
        isolated(lambda: s3.upload(port, self.corpus.root))
        os.sync()
        return port
