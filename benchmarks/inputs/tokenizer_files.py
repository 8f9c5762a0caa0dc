"""Tokenizers as local folders, so that no timed run waits for the Hub."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.inputs.corpus import Corpus
from benchmarks.settings import BenchmarkError

PIECES, TRAINED_ON_EVERY = 32_000, 8


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path

    @property
    def eos(self) -> int:
        return int((self.folder / "eos").read_text())

    def load(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)

    def gigatoken(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer(self.folder / "tokenizer.json")


def download(out: Path, name: str) -> None:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError:
        raise BenchmarkError(f"The tokenizer {name} cannot be fetched. Check that the Hub can be reached.") from None
    tokenizer.save_pretrained(out)
    (out / "eos").write_text(str(tokenizer.eos_token_id))


def train_sentencepiece(out: Path, corpus: Corpus) -> None:
    """A BPE model that leaves text as it is and falls back to bytes, as those of language models do."""
    import sentencepiece

    texts = islice(corpus.texts(), 0, None, TRAINED_ON_EVERY)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_prefix=str(out / "bpe"),
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
