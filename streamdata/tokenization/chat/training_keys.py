"""Sees to it that nothing a record says about training is passed over.

A few spellings are honoured. For all others there is one rule: a key that nothing reads stops the run if its name or
its value looks like an instruction, or if it holds words that the conversation lacks. The user settles it with
`ignore`.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from streamdata.core.chunks import Record
from streamdata.tokenization.chat.conversations import ANSWER_COLUMNS, HISTORY_COLUMNS, WHOLE_COLUMNS, history_turns
from streamdata.tokenization.chat.prompts import alike, said_in
from streamdata.tokenization.chat.turns import (
    THOUGHT_KEYS,
    TRAIN_FLAGS,
    BadConversationError,
    Turn,
    decoded,
    flag_value,
    weight_of,
)

_ABOUT_TRAINING = re.compile(
    r"\b(?:(?:un|no)?(?:train|mask|weight|supervise?)(?:s|ed|ing|able|on)?|supervision|loss(?:es)?|learn(?:able)?"
    r"|ignored?|skip(?:ped)?|excluded?|grad|undesirable)\b|^(?:keep|use|include|drop|discard|omit|backprop)$"
)
_LABELS = frozenset({"label", "labels", "kto tag", "desirable", "is desirable"})
_BAD = frozenset({"no", "bad", "undesirable", "rejected"})
_CHOICES = frozenset({"yes", "no", "on", "off", "all", "none", "first", "last", "final", "user", "assistant", "prompt"})
# Switches of well-known data sets and APIs that only describe.
_DESCRIPTIVE = frozenset({"toxic", "redacted", "synthetic", "edited", "end turn", "is error", "attention mask"})
_OTHER_THOUGHTS = frozenset({"thought", "thoughts", "think", "cot", "reasoning details", "thinking blocks"})

_READ_COLUMNS = frozenset({*WHOLE_COLUMNS, *ANSWER_COLUMNS, "prompt", "system", "tools", "functions"})
_MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios"})
_EARLIER = re.compile(r"\bhistory\b|^(?:previous|prior|past|earlier) (?:turns|messages|exchanges)$")
_SYSTEM = re.compile(r"sys(?:tem)? (?:prompt|message|instructions?)")
_BESIDE_A_PROMPT = frozenset({"context", "input", "instruction", "thinking", "reasoning content"})
# Exports give these the value 1 in every turn, and mean it for the answers.
_SCALES = frozenset({"weight", "loss_weight", "loss_scale", "step_loss_mask", "masked"})

_RENAME = "If it does, write it as 'train', true or false"
_ROUND = "Write it as 0 or 1"
_FILTER = "Filter such records out"
_UNSEEN = "is not text, so the model would not see it"


class UnreadKeyError(Exception):
    """Whether the key matters is a question about the whole data set, so `on_error: skip` does not settle it."""


class LeftOutError(Exception):
    """The record says that it is not to be trained."""

    reason = "not_to_be_trained"


class UnmetFlagError(BadConversationError):
    reason = "unmet_flag"


def check_flags(record: Record, ignored: frozenset[str], *, labels: bool = True) -> None:
    """Of the record's own columns. With `labels`, one such as KTO's may say that the answer is a bad one."""
    if not _may_hold_flags(tuple(record)):
        return
    flags = {
        key: value for key in TRAIN_FLAGS if key not in ignored and (value := flag_value(record.get(key))) is not None
    }
    for key, value in flags.items():
        if not isinstance(value, int | float) or value not in (0, 1):
            raise _unread(f"its '{key}' is {value!r:.60}, but a record is trained in full or not at all", key, _ROUND)
    if flags and not weight_of(flags, "the record"):
        raise LeftOutError
    for key, value in record.items():
        if (kind := _kind_of(key)) not in {"training", "label"} or key in ignored or key in TRAIN_FLAGS:
            continue
        if kind == "training" and _instructs(value):
            raise _unread(f"its '{key}' ({value!r:.60}) may say what to train on", key, _RENAME)
        if kind == "label" and labels and _disapproves(value):
            cause = f"its '{key}' ({value!r:.60}) may mark an answer that is not to be learned"
            error = _unread(cause, key, _FILTER)
            raise UnmetFlagError(str(error)) if flag_value(value) is False else error


def check_columns(record: Record, turns: list[Turn], ignored: frozenset[str], *, spread: bool) -> None:
    """No column may hold a part of the conversation that `turns` lack. `spread` ones began in a `prompt`."""
    for key, value in record.items():
        if key in _READ_COLUMNS or key in ignored or _is_empty(value):
            continue
        kind, remedy = _kind_of(key), "Write it into the turns with format or map"
        if kind == "media":
            raise _unread(f"its '{key}' {_UNSEEN}", key, _FILTER)
        if kind == "system":
            lost = all(turn.role != "system" for turn in turns) and not said_in(_texts(value), turns)
            remedy = f'Make it the system turn with format("{{{{ {key} }}}}", column="system")'
        elif kind == "earlier" or (kind == "beside" and spread):
            lost = not said_in(_texts(value), turns)
        else:
            lost = _is_another_exchange(value, turns)
            remedy = "If it comes first, name it 'history'"
        if lost and not (key in HISTORY_COLUMNS and _turns_in(value)):
            raise _unread(f"its '{key}' may be a part of the conversation, but would be left out", key, remedy)


def check_turn(turn: Turn, number: int, template: str, ignored: frozenset[str], *, whole: bool = False) -> None:
    """Of a turn that is in the loss if it is an answer. A `whole` one is in it from start to end, whoever speaks."""
    answer = turn.role == "assistant"
    for place, keys in [(f"turn {number}", turn.extras), *((f"a part of turn {number}", p.keys) for p in turn.parts)]:
        for key, value in keys.items():
            if key in ignored or _is_empty(value):
                continue
            if key in TRAIN_FLAGS:
                _check_flag(key, flag_value(value), place, answer=answer, whole=whole)
            elif (doubt := _doubt(key, value, turn)) and not _reads(template, key):
                raise _unread(f"the '{key}' of {place} {doubt[0]}", key, doubt[1])


def _unread(cause: str, key: str, remedy: str) -> UnreadKeyError:
    return UnreadKeyError(f'{cause}. {remedy}. To train regardless of it, set ignore=["{key}"].')


def _check_flag(key: str, value: Any, place: str, *, answer: bool, whole: bool) -> None:
    if not answer and not isinstance(value, int | float):
        return
    weight = weight_of({key: value}, place)
    if whole and weight != 1:
        cause, remedy = "each completion of a pair counts in full", "Filter the pair out"
    elif answer and weight not in (0, 1):
        cause, remedy = "labels cannot carry a weight", _ROUND
    elif not answer and not whole and weight and key not in _SCALES:
        cause, remedy = "only the assistant's words are labelled", "Set it to false"
    else:
        return
    raise UnmetFlagError(str(_unread(f"the '{key}' of {place} is {value!r}, but {cause}", key, remedy)))


def _doubt(key: str, value: Any, turn: Turn) -> tuple[str, str] | None:
    """Why a key of a turn cannot be passed over, and the remedy. On an answer, any switch may be a train flag."""
    kind, answer = _kind_of(key), turn.role == "assistant"
    if kind == "media":
        return _UNSEEN, _FILTER
    if kind == "thought" and answer and not turn.thought and not said_in(_texts(value), [turn]):
        return "may be a thought, but would be left out", f"Name it '{THOUGHT_KEYS[0]}'"
    if kind == "training":
        instructs = _instructs(value)
    elif kind == "label":
        instructs = answer and _disapproves(value)
    else:
        instructs = answer and kind != "descriptive" and isinstance(flag_value(value), bool)
    return (f"({value!r:.60}) may say what to train on", _RENAME) if instructs else None


@lru_cache(maxsize=1024)
def _kind_of(key: object) -> str | None:
    """What the name of a key suggests, however its words are joined."""
    name = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(key))).lower()
    named = {
        "descriptive": name in _DESCRIPTIVE,
        "label": name in _LABELS,
        "training": _ABOUT_TRAINING.search(name),
        "media": name in _MEDIA,
        "earlier": _EARLIER.search(name),
        "system": _SYSTEM.fullmatch(name),
        "beside": name in _BESIDE_A_PROMPT,
        "thought": name in _OTHER_THOUGHTS,
    }
    return next((kind for kind, fits in named.items() if fits), None)


@lru_cache(maxsize=1024)
def _may_hold_flags(columns: tuple[str, ...]) -> bool:
    return any(key in TRAIN_FLAGS or _kind_of(key) in {"training", "label"} for key in columns)


@lru_cache(maxsize=1024)
def _reads(template: str, key: str) -> bool:
    return re.search(rf"""[.'"]{re.escape(str(key))}\b""", template) is not None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 8 and value.strip().lower() in {"", "nan", "null", "[]", "{}"}
    return not value if isinstance(value, list | dict) else flag_value(value) is None


def _instructs(value: Any) -> bool:
    """Free text, such as the name of a training stage, does not."""
    if _is_empty(value):
        return False
    value = flag_value(value)
    return not isinstance(value, str) or not _CHOICES.isdisjoint(re.findall("[a-z]+", value)[:2])


def _disapproves(value: Any) -> bool:
    value = flag_value(value)
    if isinstance(value, list):
        return any(map(_disapproves, value))
    return value in _BAD if isinstance(value, str) else isinstance(value, int | float) and value <= 0


def _turns_in(value: Any) -> list[Turn]:
    if not isinstance(value, list | dict) and not (isinstance(value, str) and value.startswith("[")):
        return []
    try:
        return history_turns(value, lambda part: part)
    except BadConversationError:
        return []


def _is_another_exchange(value: Any, turns: list[Turn]) -> bool:
    """Another version of the conversation shares a turn with it, and other answers to it hold no question."""
    first = value[0] if isinstance(value, list) else None
    if not isinstance(first, dict) and not (isinstance(value, str) and value.startswith("[{")):
        return False
    others = _turns_in(value)
    questions = [other for other in others if other.role == "user"]
    if not questions or any(alike(question, turn) for question in questions for turn in turns):
        return False
    return not said_in((question.content for question in questions), turns)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and isinstance(parsed := decoded(value), list):
        value = parsed
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        inner = (v for k, v in value.items() if k not in {"role", "from", "type"}) if isinstance(value, dict) else value
        for item in inner:
            yield from _texts(item)
