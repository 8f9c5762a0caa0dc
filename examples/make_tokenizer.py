"""Make the small tokenizer that lets the Korean medical recipes run offline.

It is built as Gemma's is: BPE with `▁` for a space and bytes for unknown characters, BOS before each text, and the same
control tokens. Usage: python examples/make_tokenizer.py [FOLDER]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import streamdata as sd

SAMPLES = Path(__file__).parent / "data" / "korean_medical"
CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
VOCABULARY_SIZE = 1280


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def train() -> Tokenizer:
    files = sorted([*SAMPLES.glob("*.json*"), *SAMPLES.glob("*.zip")])
    texts = [text for file in files for record in sd.source(file) for text in strings_in(record)]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=CONTROL + BYTES,  # reserves their ids
        initial_alphabet=[chr(point) for point in range(0x21, 0x7F)],
        show_progress=False,
    )
    learner.train_from_iterator([line for text in texts for line in text.splitlines()], trainer)
    learned = json.loads(learner.to_str())["model"]

    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", CONTROL.index("<bos>"))]
    )
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SAMPLES / "tokenizer")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(train().to_str() + "\n", encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
