"""Tokenizers as local folders, so that no timed run waits for the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.inputs.corpus import Corpus, keeps
from benchmarks.settings import BenchmarkError

SAMPLE_BYTES = 3_000_000


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path

    @property
    def eos(self) -> int:
        return int((self.folder / "eos").read_text())

    def load(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)


def download(out: Path, name: str) -> None:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError:
        raise BenchmarkError(f"The tokenizer {name} cannot be fetched. Check that the Hub can be reached.") from None
    tokenizer.save_pretrained(out)
    (out / "eos").write_text(str(tokenizer.eos_token_id))


def estimate_tokens(out: Path, corpus: Corpus, files: TokenizerFiles) -> None:
    """How many tokens pass the filter, from an even sample of the records."""
    size = sum(file.stat().st_size for file in corpus.files())
    every, sampled, texts = max(1, size // SAMPLE_BYTES), 0, []
    number = 0
    for file in corpus.files():
        with file.open("rb") as lines:
            for line in lines:
                number += 1
                if number % every == 0:
                    sampled += len(line)
                    record = json.loads(line)
                    if "messages" in record:
                        texts += [message["content"] for message in record["messages"]]
                    elif keeps(file.parent.name, record["text"]):
                        texts.append(record["text"])
    tokens = sum(map(len, files.load().backend_tokenizer.encode_batch_fast(texts)))
    (out / "tokens").write_text(str(tokens * size // sampled))
