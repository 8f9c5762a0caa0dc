"""Preference pairs: a prompt with a chosen and a rejected completion, read and tokenized as TRL does it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamdata.core.chunks import Record
from streamdata.core.ragged import Ids
from streamdata.sources.formats.shaping import missing_column
from streamdata.tokenization.base import Tokenizer
from streamdata.tokenization.chat.conversations import (
    WHOLE_COLUMNS,
    Conversation,
    conversation_of,
    holds_turns,
    prompt_column,
    prompt_turns,
    refuse_broken_turns,
    turns_or_text,
    unwrapped,
    with_history,
)
from streamdata.tokenization.chat.prompts import alike, joined, missing_from
from streamdata.tokenization.chat.turns import RESULT_ROLES, AsWritten, BadConversationError, Turn

_OTHER_PROMPTS = ("question", "instruction", "input", "query")
_OTHER_SIDES = {"chosen": ("chosen_response",), "rejected": ("rejected_response", "rejected_messages")}


class BadPairError(BadConversationError):
    reason = "bad_pair"


class Pair(NamedTuple):
    prompt: Ids
    chosen: Ids
    rejected: Ids

    @classmethod
    def of(cls, prompt: Ids, with_chosen: Ids, with_rejected: Ids) -> "Pair":
        """Tokens can merge across the end of a prompt, so it ends where the three stop agreeing."""
        end = min(agreeing(prompt, with_chosen), agreeing(prompt, with_rejected))
        return cls(prompt[:end], with_chosen[end:], with_rejected[end:])

    @property
    def length(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))

    def cut_to(self, length: int) -> "Pair":
        room = length - len(self.prompt)
        return Pair(self.prompt, self.chosen[:room], self.rejected[:room])


def read_pair(record: Record, as_written: AsWritten, *, as_turns: bool) -> list[str] | list[Conversation]:
    """The prompt alone, with the chosen completion, and with the rejected one."""
    record = with_both_sides(record, as_written)
    for column in ("chosen", "rejected"):
        if record.get(column) is None:
            remedy = f'Add it, or write it from another column with format(column="{column}").'
            raise BadPairError(missing_column(column, record, remedy))
    asked_in = prompt_column(record, "chosen")
    prompt, chosen, rejected = record[asked_in] if asked_in else None, record["chosen"], record["rejected"]
    if as_turns or holds_turns(chosen) or holds_turns(rejected) or (prompt is not None and holds_turns(prompt)):
        turns, *completions = _split_turns(record, asked_in, as_written)
        return [conversation_of(turns + completion, record, as_written) for completion in ([], *completions)]
    for text in (prompt or "", chosen, rejected):
        refuse_broken_turns(text)
    if prompt is not None:
        return [prompt, prompt + chosen, prompt + rejected]
    # Two answers may start with the same word, which must not pass for their prompt.
    lost = any(isinstance(text := record.get(name), str) and text.strip() not in chosen for name in _OTHER_PROMPTS)
    if lost or not (prompt := _shared_start(chosen, rejected)):
        raise _no_prompt(record)
    return [prompt, chosen, rejected]


def with_both_sides(record: Record, as_written: AsWritten) -> Record:
    """The record with `chosen` and `rejected`, under whatever names and in whatever wrapping it has them."""
    for side, names in _OTHER_SIDES.items():
        if record.get(side) is None and (name := next((n for n in names if record.get(n) is not None), None)):
            record = {**record, side: record[name]}
    whole = next((name for name in WHOLE_COLUMNS if record.get(name) is not None), None)
    if whole and record.get("chosen") is None and record.get("rejected") is not None:
        roles = [turn.role for turn in turns_or_text(record[whole], "user", as_written)]
        other = turns_or_text(record["rejected"], "assistant", as_written)
        if RESULT_ROLES.intersection(roles[-2:]) and not _asks(other) and (other[0].calls or len(other) > 1):
            raise BadPairError("it is unclear where its rejected turns begin. Give them as a whole conversation.")
        if roles[-1] == "assistant":  # that is the chosen answer, and the rejected one stands in for it
            record = {**record, "chosen": record[whole], "prompt": None}
    return unwrapped(record, ["chosen", "rejected"], as_written)


def _split_turns(
    record: Record, asked_in: str | None, as_written: AsWritten
) -> tuple[list[Turn], list[Turn], list[Turn]]:
    chosen, rejected = (turns_or_text(record[name], "assistant", as_written) for name in ("chosen", "rejected"))
    turns = [] if asked_in is None else prompt_turns(record, asked_in, [chosen, rejected], as_written)
    if turns and _asks(chosen) != _asks(rejected):  # only one of the two repeats the prompt
        chosen, rejected = (_after(turns, side) for side in (chosen, rejected))
    if not turns or chosen[0].role != "assistant" or missing_from(chosen[:-1], turns) != turns:
        shared = _shared_start(chosen, rejected)
        if not turns and not shared and chosen[0].role == "assistant":
            raise _no_prompt(record)
        chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        turns = missing_from(shared, turns)
        if turns and asked_in and not holds_turns(record[asked_in]) and any(turn.role == "user" for turn in shared):
            turns = _beside_whole_sides(record[asked_in], shared)
        turns = joined(turns, shared)
    if chosen[0].role != "assistant" or rejected[0].role != "assistant":
        raise BadPairError("its two conversations differ before an answer. Make them the same up to there.")
    return with_history(turns, record, as_written), chosen, rejected


def _asks(side: list[Turn]) -> bool:
    return side[0].role != "assistant"


def _after(prompt: list[Turn], side: list[Turn]) -> list[Turn]:
    repeats = len(side) > len(prompt) and all(map(alike, prompt, side))
    return side[len(prompt) :] if repeats else side


def _beside_whole_sides(prompt: str, shared: list[Turn]) -> list[Turn]:
    """Text beside two whole conversations is a copy of their question, perhaps cut short or in a frame."""
    texts = [prompt, *(turn.content for turn in shared if turn.role == "user")]
    copy, *questions = (re.sub(r"\W+", "", text).casefold() for text in texts)
    if not any(copy in question or question in copy for question in questions):
        raise BadPairError("its 'prompt' is not the question that its two conversations hold. Remove one of them.")
    return []


def encode_texts(tokenizer: Tokenizer, groups: Sequence[Sequence[str]], *, parse_special: bool) -> list[list[Ids]]:
    """Each group is a prompt, and then that prompt with each of its completions. Those end with one EOS."""
    if not groups:
        return []
    eos = np.array([tokenizer.require_eos("would end each completion. Give the records as turns")], dtype=np.int32)
    written = str(tokenizer.template_variables.get("eos_token", ""))
    # Within the text, EOS takes the white space before it if it is defined to.
    within = parse_special and written in tokenizer.added
    ended = [
        text.removesuffix(written) + written * within if i else text for one in groups for i, text in enumerate(one)
    ]
    documents = map(tokenizer.encode(ended, parse_special=parse_special).document, range(len(ended)))
    prefix, suffix = (np.array(ids, dtype=np.int32) for ids in (tokenizer.prefix, tokenizer.suffix))
    return [
        [np.concatenate([prefix, next(documents), eos[: int(i > 0 and not within)], suffix]) for i in range(len(group))]
        for group in groups
    ]


def agreeing(first: Ids, second: Ids) -> int:
    """How many ids the two have in common at their start."""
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
