"""Chooses the stage for an `interleave`, and checks that its inputs fit together."""

from streamdata.core.stage import Stage
from streamdata.support.errors import ConfigError, did_you_mean
from streamdata.support.log import warn
from streamdata.support.options import KeyPath, OptionError
from streamdata.tokenization.base import Tokenizer
from streamdata.transforms.mixing.interleave import Interleave, InterleaveOptions
from streamdata.transforms.mixing.weighted import Weighted


def tokenizers_in(root: Stage) -> list[Tokenizer]:
    return [tokenizer for stage in root.walk() if (tokenizer := getattr(stage, "tokenizer", None)) is not None]


def mix_of(names: tuple[str, ...], stages: tuple[Stage, ...], options: InterleaveOptions) -> Interleave:
    if options.weights is None:
        for name, stage in zip(names, stages, strict=True):
            if len(names) > 1 and not stage.paced:
                raise ConfigError(
                    f"interleave: the size of '{name}' is unknown, so it cannot be spread evenly. "
                    "Give it take(n), or give the mix weights."
                )
        return Interleave(names, stages)
    faults: list[tuple[KeyPath, str]] = [
        (("weights", n), f"no such input. {did_you_mean(n, names)}") for n in options.weights if n not in names
    ]
    faults += [(("weights",), f"'{name}' has no weight. Give it one.") for name in names if name not in options.weights]
    capped = options.max_passes if isinstance(options.max_passes, dict) else {}
    faults += [(("max_passes", n), f"no such input. {did_you_mean(n, names)}") for n in capped if n not in names]
    for name, stage in zip(names, stages, strict=True) if options.has_caps else ():
        if not stage.paced and (name in capped or not capped):
            faults.append((("max_passes",), f"the size of '{name}' is unknown, so it cannot be capped. Add take(n)."))
    if faults:
        raise OptionError("interleave", faults)
    return Weighted(names, stages, options)


def check_same_meaning(mix: Interleave) -> None:
    """An id must stand for the same token, or the same tool, in every input."""
    tokenizers = set(tokenizers_in(mix))
    listed = ", ".join(sorted(tokenizer.name for tokenizer in tokenizers))
    if len(tokenizers) > 1 and len({tokenizer.fingerprint for tokenizer in tokenizers}) > 1:
        raise ConfigError(f"interleave: the inputs use different tokenizers ({listed}). Use one for all.")
    if len(tokenizers) > 1 and len({tokenizer.definition_digest for tokenizer in tokenizers}) > 1:
        warn(f"interleave: the tokenizers ({listed}) share a vocabulary, but differ in their rules. Use one for all.")
    if len({stage.collator for stage in mix.streams}) > 1:
        raise ConfigError(
            "interleave: the inputs differ in their tool_calls or preferences. Put one such stage after the mix."
        )
