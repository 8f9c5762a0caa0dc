"""From a name, a path or an object to a `Tokenizer`."""

import copy
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from streamdata.sources.formats.base import Reading
from streamdata.sources.options import SourceOptions
from streamdata.support.errors import ConfigError, first_line
from streamdata.support.log import warn
from streamdata.support.options import OptionError
from streamdata.tokenization.base import AWKWARD_TEXTS, Tokenizer, collector_paused
from streamdata.tokenization.engines.byte_tokenizer import ByteTokenizer
from streamdata.tokenization.engines.definition import rules_of
from streamdata.tokenization.engines.tiktoken_encoding import TiktokenTokenizer

_REMEDY = "Give a Hub name, a folder, a tokenizer.json, a SentencePiece .model file, or 'bytes'."
_OWN_CODE = (
    "Its code is never run from here. If you trust it, load it with AutoTokenizer yourself, and pass the object."
)


@collector_paused()
def load_tokenizer(given: Any, *, accelerate: bool = True) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        name = os.path.expanduser(given)
        if name != "bytes" and os.path.exists(name):
            name = os.path.abspath(name)
        tokenizer = _load_named(name, _stamp(Path(name)), accelerate)
    else:
        tokenizer = _adapt(given, getattr(given, "name_or_path", "") or type(given).__name__, accelerate, owned=False)
    tokenizer.engine()  # chosen now, so that workers inherit the choice
    return tokenizer


def _stamp(path: Path) -> tuple[int, ...]:
    files = sorted(path.iterdir()) if path.is_absolute() and path.is_dir() else [path]
    return tuple(file.stat().st_mtime_ns for file in files if file.exists())


@lru_cache(maxsize=8)
def _load_named(name: str, stamp: tuple[int, ...], accelerate: bool) -> Tokenizer:
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name)
    if not path.exists() and (name.startswith((".", "/")) or name.endswith((".json", ".model"))):
        raise ConfigError(f"Tokenizer {name}: there is no such file or folder. {_REMEDY}")
    if path.is_file() and path.suffix.lower() != ".json":
        from streamdata.tokenization.engines.sentencepiece_model import SentencePieceTokenizer

        return SentencePieceTokenizer(path.read_bytes(), name, accelerate=accelerate)
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
        path = path.parent
    try:
        if path.is_file():
            import tokenizers

            loaded = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        else:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(str(path) if path.exists() else name, trust_remote_code=False)
    except Exception as error:  # the libraries raise plain Exceptions
        remedy = _OWN_CODE if "trust_remote_code" in str(error) else f"{_REMEDY} A gated one needs `hf auth login`."
        raise ConfigError(f"Tokenizer {name} cannot be loaded: {first_line(error)}. {remedy}") from None
    if hasattr(loaded, "all_special_ids") and len(loaded) <= len(set(loaded.all_special_ids)) + 1:
        raise ConfigError(f"Tokenizer {name} has no vocabulary: its tokenizer files are missing. {_REMEDY}")
    tokenizer = _adapt(loaded, name, accelerate, owned=True)
    if getattr(loaded, "is_fast", False):
        _compare_with_its_file(loaded.backend_tokenizer, tokenizer, path)
    return tokenizer


def _compare_with_its_file(built: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """transformers builds some tokenizers anew from their vocabulary, and not always as their file says."""
    import tokenizers
    from huggingface_hub import try_to_load_from_cache

    file = folder / "tokenizer.json" if folder.exists() else try_to_load_from_cache(tokenizer.name, "tokenizer.json")
    if not isinstance(file, str | Path) or not os.path.isfile(file):
        return
    definition = Path(file).read_text(encoding="utf-8-sig")
    if rules_of(definition) == rules_of(built.to_str()):
        return
    written = _without_settings(tokenizers.Tokenizer.from_str(definition), lambda bare: bare)
    for text in AWKWARD_TEXTS:
        if (
            written.encode(text, add_special_tokens=False).ids
            != tokenizer.encode([text], parse_special=True).ids.tolist()
        ):
            warn(
                f"Tokenizer {tokenizer.name}: AutoTokenizer, which is followed here, gives other ids than its "
                f"tokenizer.json for text such as {text!r:.60}. For the file's ids, pass the object "
                f"transformers.PreTrainedTokenizerFast.from_pretrained({str(folder)!r}), or a copy of the file in "
                "a folder of its own."
            )
            return


def _adapt(given: Any, name: str, accelerate: bool, *, owned: bool) -> Tokenizer:
    if hasattr(given, "serialized_model_proto"):
        from streamdata.tokenization.engines.sentencepiece_model import SentencePieceTokenizer

        return SentencePieceTokenizer(given.serialized_model_proto(), name, accelerate=accelerate)
    if hasattr(given, "encode_ordinary"):
        return TiktokenTokenizer(given)
    from streamdata.tokenization.engines.reference import FastTokenizer, SlowTokenizer

    if hasattr(given, "encode_batch_fast"):
        given = _without_settings(given, lambda built: built)
        return FastTokenizer(given, name, None, accelerate=accelerate, owned=owned)
    if not hasattr(given, "all_special_ids"):
        raise ConfigError(
            f"A {type(given).__name__} is not a tokenizer of transformers, SentencePiece or tiktoken. {_REMEDY}"
        )
    if getattr(given, "is_fast", False):
        given = _without_settings(given, lambda wrapper: wrapper.backend_tokenizer)
        fast = FastTokenizer(given.backend_tokenizer, name, given, accelerate=accelerate, owned=owned)
        if fast.agrees_with(given):
            return fast
    return SlowTokenizer(given, name)


def _without_settings(given: Any, backend_of: Callable[[Any], Any]) -> Any:
    """Truncation and padding linger in a tokenizer: accelerators would obey them, and calling it would reset them."""
    if backend_of(given).truncation is None and backend_of(given).padding is None:
        return given
    given = copy.deepcopy(given)
    backend_of(given).no_truncation()
    backend_of(given).no_padding()
    return given


def reading_with(options: SourceOptions, tokenizer: Tokenizer | None) -> Reading:
    boundary_id = _boundary_id(options, tokenizer) if options.format == "tokens" else None
    if tokenizer is None:
        return Reading(options, boundary_id=boundary_id)
    special = tuple(tokenizer.special.items())
    return Reading(options, tokenizer.eos_id, tokenizer.vocab_size, boundary_id, tokenizer.bos_id, special)


def _boundary_id(options: SourceOptions, tokenizer: Tokenizer | None) -> int | None:
    option, token = ("separator", options.separator) if options.prefix is None else ("prefix", options.prefix)
    if token is None:
        return None
    token_id = token if isinstance(token, int) else tokenizer.token_id(token) if tokenizer else None
    if token_id is not None and 0 <= token_id < (tokenizer.vocab_size if tokenizer else 1 << 31):
        return token_id
    if tokenizer is None:
        raise OptionError("source", [((option,), "give the token's id, or give the source a tokenizer.")])
    known = ", ".join(list(tokenizer.special)[:8])
    raise OptionError("source", [((option,), f"{tokenizer.name} has no token {token!r}. Use one such as: {known}.")])
