"""Puts turns from several columns together, so that each stands once."""

import re
from collections.abc import Iterable

from streamdata.tokenization.chat.turns import Turn

_WORD = re.compile(r"[A-Za-z0-9]+|\S")


def alike(first: Turn, second: Turn) -> bool:
    """Whether one is a copy of the other, but for letter case and white space."""
    same_calls = [call[:2] for call in first.calls] == [call[:2] for call in second.calls]
    words = [str(turn.content).casefold().split() for turn in (first, second)]
    return first.role == second.role and same_calls and words[0] == words[1]


def said_in(texts: Iterable[object], turns: list[Turn]) -> bool:
    """Whether the turns hold all these texts, in their order."""
    whole, position = _spaced(" ".join(f"{turn.thought} {turn.content}" for turn in turns)), 0
    for text in filter(str.strip, map(_spaced, texts)):
        if (position := whole.find(text, position)) < 0:
            return False
        position += len(text) - 1
    return True


def missing_from(turns: list[Turn], prompt: list[Turn]) -> list[Turn]:
    """The start of `prompt` that `turns` do not repeat. Many data sets have it in their answers' column as well."""
    system, spoken = _split_system(turns)
    if not spoken or not prompt:
        return prompt
    if spoken[0].role == "assistant" and not alike(_first_spoken(prompt), spoken[0]):  # else both open with a greeting
        return prompt
    for start in range(len(prompt)):
        if len(prompt) - start <= len(spoken) and all(map(alike, prompt[start:], spoken)):
            return [turn for turn in prompt[:start] if not (system and turn.role == "system")]
    return [] if prompt[-1].role == "user" and any(alike(prompt[-1], turn) for turn in turns) else prompt


def joined(earlier: list[Turn], turns: list[Turn]) -> list[Turn]:
    """Any system turns that open `turns` stay in front."""
    system, spoken = _split_system(turns)
    if system and earlier and all(turn.role != "system" for turn in earlier):
        return system + earlier + spoken
    return earlier + turns


def as_prompt(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(weight=0.0) if turn.role == "assistant" else turn for turn in turns]


def _spaced(text: object) -> str:
    """With one space around each word, so that none is found within another. Beyond ASCII, a character is a word."""
    return f" {' '.join(_WORD.findall(str(text)))} "


def _first_spoken(turns: list[Turn]) -> Turn:
    return next(iter(_split_system(turns)[1]), turns[0])


def _split_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    count = next((i for i, turn in enumerate(turns) if turn.role not in {"system", "developer"}), len(turns))
    return turns[:count], turns[count:]
