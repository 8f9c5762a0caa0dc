"""Tokenizers as local folders, so that no timed run waits for the Hub."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from benchmarks.settings import LLAMA3, BenchmarkError

LLAMA3_SPECIAL_TOKENS = 256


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


def make(out: Path, name: str) -> None:
    tokenizer = _llama3() if name == LLAMA3 else _download(name)
    tokenizer.save_pretrained(out)
    (out / "eos").write_text(str(tokenizer.eos_token_id))


def _download(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        raise BenchmarkError(f"The tokenizer {name} cannot be fetched. Check that the Hub can be reached.") from None


def _llama3() -> Any:
    """From the ranks in Meta's own package, as the Hub's copy is gated. The converter's default pattern is theirs."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = resources.files("llama_models") / "llama3/tokenizer.model"
    special = ["<|begin_of_text|>", "<|end_of_text|>"]
    special += [f"<|reserved_special_token_{number}|>" for number in range(LLAMA3_SPECIAL_TOKENS - len(special))]
    built = TikTokenConverter(str(ranks), extra_special_tokens=special).converted()
    return PreTrainedTokenizerFast(tokenizer_object=built, eos_token=special[1])
