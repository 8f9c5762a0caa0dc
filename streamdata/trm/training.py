"""Trains a SentencePiece model that has the tool-calling markers. It does not import torch."""

import io
import os
import re
from pathlib import Path
from typing import Any, Literal

import sentencepiece
from pydantic import Field

from streamdata.support.errors import ConfigError, StorageError, first_line
from streamdata.support.log import logger, warn
from streamdata.support.options import Options
from streamdata.tokenization.chat.tool_conversations import MARKERS, RESERVED, SPECIAL_TOKENS
from streamdata.trm.corpus import sample_of

MAX_SENTENCES = 1_000_000

_BYTE_PIECES = 256
_SETTINGS = {
    **{f"{piece[1:-1]}_id": number for number, piece in enumerate(RESERVED)},
    **{f"{piece[1:-1]}_piece": piece for piece in RESERVED},
    "control_symbols": list(MARKERS),  # unlike user-defined symbols, no text ever encodes to these
    "normalization_rule_name": "identity",  # the default, NFKC, rewrites Hangul jamo, full-width forms and more
    "remove_extra_whitespaces": False,
    "num_threads": 4,  # not the machine's cores: it decides the order of the sums, and so the scores
    "minloglevel": 2,
}
_TOO_SMALL = re.compile(r"smaller than required_chars\. \d+ vs (\d+)")
_TOO_LARGE = re.compile(r"Please set it to a value <= (\d+)")


class TrainingOptions(Options):
    output_path: str | os.PathLike[str]
    vocab_size: int = Field(gt=len(SPECIAL_TOKENS), lt=1 << 30)
    character_coverage: float = Field(ge=0.98, le=1)
    model_type: Literal["unigram", "bpe", "char", "word"]
    column: str
    max_sentences: int = Field(ge=1)


def train_tokenizer(
    data: Any,
    output_path: str | os.PathLike[str],
    *,
    vocab_size: int = 32000,
    character_coverage: float = 0.9995,
    model_type: str = "unigram",
    column: str = "text",
    max_sentences: int = MAX_SENTENCES,
) -> Path:
    """Write `<output_path>.model` and `.vocab`, and return the path of the model.

    `data` is whatever `source` takes, or a stream of records. A record gives its `column`, or else the turns of its
    `history`. Of a large corpus a seeded sample is used, so the same data always gives the same model.
    """
    given = {"vocab_size": vocab_size, "character_coverage": character_coverage, "model_type": model_type}
    options = TrainingOptions.checked(
        "train_tokenizer", given | {"output_path": output_path, "column": column, "max_sentences": max_sentences}
    )
    stem = _prepared(os.fspath(output_path))
    sample = sample_of(data, options.column, options.max_sentences)
    sentences = sample.sentences()
    logger.info(f"Training a tokenizer on {len(sentences):,} of {sample.seen:,} sentences.")
    model = _train(sentences, options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    listing = "".join(f"{processor.id_to_piece(i)}\t{processor.get_score(i):g}\n" for i in range(len(processor)))
    _write(Path(f"{stem}.vocab"), listing.encode())
    return _write(Path(f"{stem}.model"), model)


def _prepared(output_path: str) -> str:
    """The path without its ending. A bad one shows now, not after the training."""
    stem = os.path.expanduser(output_path).removesuffix(".model")
    if "://" in stem or not os.path.basename(stem):
        raise ConfigError(f"train_tokenizer: '{output_path}' is not a local file's name. Give one like tokenizer/trm.")
    try:
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"{stem}: its folder cannot be made ({error.strerror}). Choose another path.") from None
    return stem


def _train(sentences: list[str], options: TrainingOptions) -> bytes:
    size, cause = options.vocab_size, ""
    # Where the byte pieces do not fit, the next best is a piece for every character of the corpus.
    attempts = [(True, options.character_coverage), (False, 1.0), (False, options.character_coverage)]
    for byte_fallback, coverage in attempts[size <= len(SPECIAL_TOKENS) + _BYTE_PIECES :]:
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(sentence.encode(errors="replace") for sentence in sentences),
                model_writer=model,
                vocab_size=size,
                character_coverage=coverage,
                model_type=options.model_type,
                byte_fallback=byte_fallback,
                **_SETTINGS,
            )
        except (RuntimeError, ValueError) as error:
            if _TOO_SMALL.search(cause := str(error)):
                continue
            if found := _TOO_LARGE.search(cause):
                raise ConfigError(
                    f"train_tokenizer: vocab_size {size} is too large for this corpus of {len(sentences):,} sentences. "
                    f"Set vocab_size to at most {found[1]}, or add text."
                ) from None
            raise ConfigError(f"train_tokenizer: SentencePiece failed: {first_line(error)}. Check the text.") from None
        if not byte_fallback:
            warn(
                f"vocab_size {size} leaves no room for the {_BYTE_PIECES} byte pieces, so characters that are not in "
                f"the vocabulary become <unk>. To keep all text, raise it to {size + _BYTE_PIECES}."
            )
        return model.getvalue()
    needed = int(_TOO_SMALL.findall(cause)[0])
    raise ConfigError(
        f"train_tokenizer: vocab_size {size} is too small for the markers and this corpus's characters. "
        f"Set it to at least {needed}, or to {needed + _BYTE_PIECES} or more to keep all text."
    )


def _write(path: Path, content: bytes) -> Path:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")  # another rank must never load half a model
    try:
        unfinished.write_bytes(content)
        return unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise StorageError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None
