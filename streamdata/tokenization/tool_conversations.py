"""Conversations with tool calls to ids and role ids. The indexed and the streaming form share this encoder."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamdata.core.chunks import Ids, Indices, offsets_of
from streamdata.core.errors import ConfigError, DataError, did_you_mean
from streamdata.core.options import Options
from streamdata.tokenization.base import Encoded, Tokenizer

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
_NUMBER_OF = {token: number for number, token in enumerate(SPECIAL_TOKENS)}
_ROLES = np.array(list(_ROLE_OF.values()), dtype=np.int32)
_SURROGATE = re.compile("[\ud800-\udfff]")

_to_json = json.JSONEncoder(ensure_ascii=False).encode


class LengthOptions(Options):
    max_seq_len: int | None = Field(2048, ge=2, description="The most tokens in a sample, with BOS and EOS.")
    truncate: Truncate = Field("left", description="Which end a longer one loses: left keeps the newest turns.")


class BadExampleError(DataError):
    """What is wrong with one record, and what it is counted under. The caller adds the place."""

    def __init__(self, message: str, reason: str = "bad_conversation") -> None:
        super().__init__(message)
        self.reason = reason


class Conversations(NamedTuple):
    """Several encoded conversations, end to end."""

    input_ids: Ids
    role_ids: Ids
    offsets: Indices
    truncated: NDArray[np.bool_]
    mended: NDArray[np.bool_]  # which held half a surrogate pair


def parts_of(history: Any) -> Parts:
    if not isinstance(history, list | tuple):
        raise BadExampleError(f"the history is {history!r:.60}, not a list. Give a list of {{role, content}} turns.")
    parts = ["<bos>", ""]
    for number, turn in enumerate(history, 1):
        try:
            role, content = turn["role"], turn["content"]
            marker = _SPEAKERS.get(role)
        except (KeyError, TypeError):
            raise BadExampleError(f"turn {number} is {turn!r:.80}. Give it a role and a content.") from None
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


def _call(content: Any, number: int) -> tuple[str, ...]:
    if isinstance(content, str):
        return "<tool_call>", content, "</tool_call>", ""
    name = content.get("name") if isinstance(content, dict | Mapping) else None
    if not name or not isinstance(name, str):
        message = f"turn {number} is a tool call without a name. Write its content as {{name, arguments}}."
        raise BadExampleError(message, "no_tool_name")
    arguments = content.get("arguments")
    written = "{}" if arguments is None else _text(arguments, number)
    return "<tool_call>", "", "<tool_name>", name, "<tool_args>", written, "</tool_call>", ""


def _text(content: Any, number: int) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise BadExampleError(f'the content of turn {number} is null. Give it text ("" will do) or an object.')
    try:
        return _to_json(content)
    except (TypeError, ValueError) as error:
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
        ids = [tokenizer.token_id(token) for token in SPECIAL_TOKENS]
        if ids[:4] != [0, 1, 2, 3] or tokenizer.padding_id != 0:
            raise ConfigError(f"Tokenizer {tokenizer.name} must have {', '.join(RESERVED)} as ids 0 to 3. {remedy}")
        self.tokenizer = tokenizer
        self.marker_ids = np.array(ids, dtype=np.int32)

    def encode(self, conversations: Sequence[Parts], limit: int | None, truncate: Truncate) -> Conversations:
        """One call to the tokenizer for all of them, and no Python work for each token."""
        parts = list(chain.from_iterable(conversations))
        texts, count = parts[1::2], len(parts) // 2
        markers = np.fromiter(map(_NUMBER_OF.__getitem__, parts[::2]), np.int64, count)
        # System prompts, tool names and the empty text recur, and are tokenized once.
        distinct: dict[str, int] = {}
        chosen = np.array([distinct.setdefault(text, len(distinct)) for text in texts], dtype=np.int64)
        encoded, mended_texts = self._encode(list(distinct))

        sizes = np.diff(encoded.offsets)[chosen] + 1
        starts = offsets_of(sizes)
        # Each text is copied with the id before it, which its marker then overwrites.
        places = np.arange(starts[-1]) + np.repeat(encoded.offsets[chosen] - starts[:-1], sizes)
        ids = np.concatenate([np.zeros(1, np.int32), encoded.ids]).take(places)
        ids[starts[:-1]] = self.marker_ids[markers]
        roles = np.repeat(_ROLES[markers], sizes)
        firsts = offsets_of(list(map(len, conversations))) // 2
        offsets = starts[firsts]
        mended = np.diff(offsets_of(mended_texts[chosen])[firsts]) > 0

        lengths = np.diff(offsets)
        if limit is None or not (truncated := lengths > limit).any():
            return Conversations(ids, roles, offsets, np.zeros(len(lengths), dtype=bool), mended)
        kept = np.ones(len(ids), dtype=bool)
        for start, length in zip(offsets[:-1][truncated].tolist(), lengths[truncated].tolist(), strict=True):
            head, tail = kept_ranges(length, limit, truncate)
            kept[start + head.stop : start + tail.start] = False
        return Conversations(ids[kept], roles[kept], offsets_of(np.minimum(lengths, limit)), truncated, mended)

    def _encode(self, texts: list[str]) -> tuple[Encoded, NDArray[np.bool_]]:
        try:
            return self.tokenizer.encode(texts), np.zeros(len(texts), dtype=bool)
        except (UnicodeError, TypeError, RuntimeError):  # each library's way of refusing half a surrogate pair
            mended = [_SURROGATE.sub("\ufffd", text) for text in texts]
            return self.tokenizer.encode(mended), np.array([a != b for a, b in zip(texts, mended, strict=True)])
