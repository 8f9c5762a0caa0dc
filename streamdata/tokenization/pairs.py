"""Preference pairs: a prompt with a chosen and a rejected completion, read and tokenized as TRL does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import Record
from streamdata.core.ragged import Ids
from streamdata.sources.formats.shaping import missing_column
from streamdata.tokenization.base import Tokenizer
from streamdata.tokenization.conversations import (
    Conversation,
    conversation_of,
    holds_turns,
    prompt_column,
    turns_or_text,
)
from streamdata.tokenization.turns import AsWritten, BadConversationError, Turn

_OTHER_PROMPTS = ("question", "instruction", "input", "query")


class BadPairError(BadConversationError):
    reason = "bad_pair"


class Pair(NamedTuple):
    prompt: Ids
    chosen: Ids
    rejected: Ids

    @classmethod
    def of(cls, prompt: Ids, with_chosen: Ids, with_rejected: Ids) -> "Pair":
        """Tokens can merge across the end of a prompt, so it ends where the three stop agreeing."""
        end = min(_agreeing(prompt, with_chosen), _agreeing(prompt, with_rejected))
        return cls(prompt[:end], with_chosen[end:], with_rejected[end:])

    @property
    def length(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))

    def cut_to(self, length: int) -> "Pair":
        room = length - len(self.prompt)
        return Pair(self.prompt, self.chosen[:room], self.rejected[:room])


def read_pair(record: Record, as_written: AsWritten, *, as_turns: bool) -> list[str] | list[Conversation]:
    """The prompt alone, with the chosen completion, and with the rejected one."""
    for column in ("chosen", "rejected"):
        if record.get(column) is None:
            remedy = f'Add it, or write it from another column with format(column="{column}").'
            raise BadPairError(missing_column(column, record, remedy))
    asked_in = prompt_column(record, "chosen")
    prompt, chosen, rejected = record[asked_in] if asked_in else None, record["chosen"], record["rejected"]
    if as_turns or holds_turns(chosen) or holds_turns(rejected) or (prompt is not None and holds_turns(prompt)):
        turns, *completions = _split_turns(record, prompt, as_written)
        return [conversation_of(turns + completion, record, as_written) for completion in ([], *completions)]
    if prompt is not None:
        return [prompt, prompt + chosen, prompt + rejected]
    # Two answers may start with the same word, which must not pass for their prompt.
    lost = any(isinstance(text := record.get(name), str) and text.strip() not in chosen for name in _OTHER_PROMPTS)
    if lost or not (prompt := _shared_start(chosen, rejected)):
        raise _no_prompt(record)
    return [prompt, chosen, rejected]


def _split_turns(record: Record, prompt: Any, as_written: AsWritten) -> tuple[list[Turn], list[Turn], list[Turn]]:
    chosen, rejected = (turns_or_text(record[name], "assistant", as_written) for name in ("chosen", "rejected"))
    turns = [] if prompt is None else turns_or_text(prompt, "user", as_written)
    if not turns or chosen[0].role != "assistant":
        shared = _shared_start(chosen, rejected)
        if not turns and not shared and chosen[0].role == "assistant":
            raise _no_prompt(record)
        chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        # Many data sets have the prompt in both completions, and in a column of its own as well.
        repeated = turns and any(turn[:2] == turns[-1][:2] for turn in shared)
        turns = shared if repeated else turns + shared
    if chosen[0].role != "assistant" or rejected[0].role != "assistant":
        raise BadPairError("its two conversations differ before an answer. Make them the same up to there.")
    return turns, chosen, rejected


def encode_texts(tokenizer: Tokenizer, texts: list[str], *, parse_special: bool) -> list[Ids]:
    """Of texts in threes, as `read_pair` gives them. Each completion ends with one EOS."""
    eos = np.array([tokenizer.require_eos("would end each completion. Give the pairs as turns")], dtype=np.int32)
    written = str(tokenizer.template_variables.get("eos_token", ""))
    # Within the text, EOS takes the white space before it if it is defined to.
    within = parse_special and written in tokenizer.added
    ended = [text if i % 3 == 0 else text.removesuffix(written) + written * within for i, text in enumerate(texts)]
    encoded = tokenizer.encode(ended, parse_special=parse_special)
    prefix, suffix = (np.array(ids, dtype=np.int32) for ids in (tokenizer.prefix, tokenizer.suffix))
    return [
        np.concatenate([prefix, encoded.document(i), eos[: int(i % 3 > 0 and not within)], suffix])
        for i in range(len(texts))
    ]


def _agreeing(first: Ids, second: Ids) -> int:
    shared = min(len(first), len(second))
    differing = np.flatnonzero(first[:shared] != second[:shared])
    return int(differing[0]) if len(differing) else shared


def _no_prompt(record: Record) -> BadPairError:
    column = next((name for name in _OTHER_PROMPTS if name in record), "COLUMN")
    remedy = f'Its completions do not hold one either. Write it with format("{{{{ {column} }}}}", column="prompt").'
    return BadPairError(missing_column("prompt", record, remedy))


def _shared_start(chosen: Sequence[Any], rejected: Sequence[Any]) -> Any:
    """Of turns or of text. It leaves each completion at least one item, and the space before its first word."""
    end = next((i for i, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), None)
    if end is None:
        return chosen[: max(0, min(len(chosen), len(rejected)) - 1)]
    return chosen[: end - 1 if end and chosen[end - 1] == " " else end]
