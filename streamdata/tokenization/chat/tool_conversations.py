"""Conversations with tool calls to ids and role ids. The indexed and the streaming form share this encoder."""

import json
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamdata.core.ragged import Ids, Indices
from streamdata.sources.formats.encodings import SURROGATE_ERRORS, mend_surrogates
from streamdata.support.errors import ConfigError, DataError, did_you_mean
from streamdata.support.options import Options
from streamdata.support.threads import available_cores
from streamdata.tokenization.base import Tokenizer
from streamdata.tokenization.chat.turns import decoded

RESERVED = ("<pad>", "<unk>", "<bos>", "<eos>")  # ids 0 to 3
MARKERS = (
    "<user>",
    "<assistant>",
    "<system>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<tool_name>",
    "<tool_args>",
    "<slot>",
)
SPECIAL_TOKENS = RESERVED + MARKERS
ROLE_IDS = {"user": 0, "assistant": 1, "system": 1, "tool_call": 2, "tool_response": 3}

Truncate = Literal["left", "right"]

# A conversation before it is tokenized: marker, text, marker, text, ... A text takes the role of its marker.
Parts = list[str]

_SPEAKERS = {role: f"<{role}>" for role in ("user", "assistant", "system")}
_ROLE_OF = {token: ROLE_IDS.get(token.strip("</>"), 0) for token in SPECIAL_TOKENS}
_ROLE_OF |= dict.fromkeys(("<tool_name>", "<tool_args>"), ROLE_IDS["tool_call"])
_FEWEST_FOR_THREADS = 32
_RECURRING = frozenset({"<system>", "<tool_name>"})  # the ids of the texts after these are kept
_MOST_RECURRING = 256

# What json.dumps(ensure_ascii=False) builds anew for every value, which takes longer than writing a small one.
_json_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ": ", ", ", False, False, True
)


class LengthOptions(Options):
    max_seq_len: int | None = Field(2048, ge=2, description="The most tokens in a sample, with BOS and EOS.")
    truncate: Truncate = Field("left", description="Which end a longer one loses: left keeps the newest turns.")


class BadExampleError(DataError):
    """What is wrong with one record, and what it is counted under. The caller adds the place."""

    def __init__(self, message: str, reason: str = "bad_conversation") -> None:
        super().__init__(message)
        self.reason = reason


class Conversation(NamedTuple):
    input_ids: list[int]
    role_ids: list[int]
    truncated: bool
    mended: bool  # whether it held half a surrogate pair


class Conversations(NamedTuple):
    """Several encoded conversations, end to end."""

    input_ids: Ids
    role_ids: Ids
    offsets: Indices
    truncated: NDArray[np.bool_]
    mended: NDArray[np.bool_]


def parts_of(history: Any) -> Parts:
    if not isinstance(history, list | tuple) and not isinstance(history := decoded(history), list):
        raise BadExampleError(f"the history is {history!r:.60}, not a list. Give a list of {{role, content}} turns.")
    parts = ["<bos>", ""]
    for number, turn in enumerate(history, 1):
        try:
            role, content = turn["role"], turn["content"]
            marker = _SPEAKERS.get(role)
        except (KeyError, TypeError):
            raise BadExampleError(f"turn {number} is {turn!r:.80}. Give it a role and a content.") from None
        if len(turn) > 2 and (turn.get("tool_calls") or turn.get("function_call")):
            raise BadExampleError(f"turn {number} holds a call beside its content. Make that a turn of role tool_call.")
        if marker is not None:
            parts += (marker, content if type(content) is str else _text(content, number))
        elif role == "tool_response":
            parts += ("<tool_response>", _text(content, number), "</tool_response>", "")
        elif role == "tool_call":
            parts += _call(content, number)
        else:
            hint = did_you_mean(str(role), ROLE_IDS) if role != "tool" else "Write 'tool_response'."
            raise BadExampleError(f"turn {number} has the unknown role {role!r:.60}. {hint}", "unknown_role")
    parts += ("<eos>", "")
    return parts


def as_object(value: Any) -> Any:
    """The object that a string spells, if it does: a Parquet column cannot hold objects with differing keys."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _call(content: Any, number: int) -> tuple[str, ...]:
    call = as_object(content)
    name = call.get("name") if isinstance(call, dict) else None
    if not name or not isinstance(name, str):
        if isinstance(content, str):
            return "<tool_call>", content, "</tool_call>", ""
        message = f"turn {number} is a tool call without a name. Write its content as {{name, arguments}}."
        raise BadExampleError(message, "no_tool_name")
    arguments = call.get("arguments")
    written = "{}" if arguments is None else _text(arguments, number)
    return "<tool_call>", "", "<tool_name>", name, "<tool_args>", written, "</tool_call>", ""


def _text(content: Any, number: int) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise BadExampleError(f'the content of turn {number} is null. Give it text ("" will do) or an object.')
    try:
        return "".join(_json_pieces(content, 0))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadExampleError(f"the content of turn {number} is not JSON ({error}). Convert it to text.") from None


def kept_ranges(length: int, limit: int, truncate: Truncate) -> tuple[slice, slice]:
    """What stays of a sequence that is too long. Its first and last tokens always do."""
    head = 1 if truncate == "left" else limit - 1
    return slice(0, head), slice(length - (limit - head), length)


class ConversationEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        remedy = "Train one with TRMTokenizer.train or `streamdata train-tokenizer`."
        if missing := [token for token in SPECIAL_TOKENS if token != "<unk>" and token not in tokenizer.special]:
            raise ConfigError(f"Tokenizer {tokenizer.name} lacks the markers {', '.join(missing)}. {remedy}")
        processor: Any = getattr(tokenizer, "processor", None)
        if processor is None or tokenizer.padding_id or tuple(map(processor.id_to_piece, range(4))) != RESERVED:
            wanted = f"a SentencePiece model with {', '.join(RESERVED)} as ids 0 to 3"
            raise ConfigError(f"Tokenizer {tokenizer.name} is not {wanted}. {remedy}")
        self.token_ids: dict[str, int] = {token: processor.piece_to_id(token) for token in SPECIAL_TOKENS}
        self._tokenizer, self._processor = tokenizer, processor
        self._markers = {token: (token_id, [_ROLE_OF[token]]) for token, token_id in self.token_ids.items()}
        # Models from elsewhere may hold the markers as user-defined symbols, which typed text does encode to.
        self._typable = frozenset(i for i in tokenizer.special.values() if not processor.is_control(i))
        self._recurring: dict[str, list[int]] = {}
        self._has_native = False
        with suppress(AttributeError, TypeError):  # it is private to SentencePiece, and differs between releases
            self._has_native = self._native("a 가") == processor.encode("a 가")

    def _native(self, text: str) -> list[int]:
        """`processor.encode` without its handling of options, which takes as long as a short turn does."""
        ids: list[int] = self._processor._processor._EncodeAsIds(text, False, -1, 0.1, False, False, False)
        return ids

    def encode_one(self, parts: Parts, limit: int | None, truncate: Truncate) -> Conversation:
        """Text by text: for so few, starting SentencePiece's threads would cost more than the work."""
        ids_of = self._native if self._has_native else self._processor.encode
        try:
            return self._lay_out(parts, ids_of, limit, truncate)
        except SURROGATE_ERRORS:
            mended = list(map(mend_surrogates, parts))
            return self._lay_out(mended, ids_of, limit, truncate)._replace(mended=True)

    def encode_each(self, conversations: Sequence[Parts], limit: int | None, truncate: Truncate) -> list[Conversation]:
        if len(conversations) >= _FEWEST_FOR_THREADS and (cores := available_cores()) > 1:
            texts = list(dict.fromkeys(chain.from_iterable(parts[1::2] for parts in conversations)))
            with suppress(*SURROGATE_ERRORS):  # `encode_one` finds the text, and mends it
                ids = dict(zip(texts, self._processor.encode(texts, num_threads=cores), strict=True))
                return [self._lay_out(parts, ids.__getitem__, limit, truncate) for parts in conversations]
        return [self.encode_one(parts, limit, truncate) for parts in conversations]

    def encode(self, conversations: Sequence[Parts], limit: int | None, truncate: Truncate) -> Conversations:
        ids, roles, ends, truncated, mended = array("i"), bytearray(), [0], [], []
        for one in self.encode_each(conversations, limit, truncate):
            ids.fromlist(one.input_ids)
            roles.extend(one.role_ids)
            ends.append(len(ids))
            truncated.append(one.truncated)
            mended.append(one.mended)
        tokens = np.array(ids, dtype=np.int32), np.array(roles, dtype=np.int32)
        return Conversations(*tokens, np.array(ends, np.int64), np.array(truncated, bool), np.array(mended, bool))

    def _lay_out(
        self, parts: Parts, ids_of: Callable[[str], list[int]], limit: int | None, truncate: Truncate
    ) -> Conversation:
        ids: list[int] = []
        roles: list[int] = []
        markers, recurring, typable, remaining = self._markers, self._recurring, self._typable, iter(parts)
        for marker in remaining:
            marker_id, role = markers[marker]
            ids.append(marker_id)
            if text := next(remaining):
                if marker not in _RECURRING or (written := recurring.get(text)) is None:
                    written = ids_of(text)
                    if typable and not typable.isdisjoint(written):
                        written = self._tokenizer.encode([text]).ids.tolist()
                    if marker in _RECURRING and len(recurring) < _MOST_RECURRING:
                        recurring[text] = written
                ids += written
                role = role * (1 + len(written))
            roles += role
        if limit is None or len(ids) <= limit:
            return Conversation(ids, roles, False, False)
        head, tail = kept_ranges(len(ids), limit, truncate)
        return Conversation(ids[head] + ids[tail], roles[head] + roles[tail], True, False)
