"""What the readers of stored ids need to know of a tokenizer."""

from streamdata.core.options import OptionError
from streamdata.sources.formats.base import Reading
from streamdata.sources.options import SourceOptions
from streamdata.tokenization.base import Tokenizer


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
