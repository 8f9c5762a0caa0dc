"""`TRMToolCallingDataset`: the samples of JSONL files by index. The records stay on disk."""

import json
import operator
import os
from array import array
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch.utils.data import Dataset

from streamdata.core.chunks import Record
from streamdata.core.ragged import Indices
from streamdata.sources.formats.json_values import decode_json
from streamdata.support.errors import DataError, StorageError
from streamdata.support.log import Notices
from streamdata.tokenization.chat.tool_conversations import (
    BadExampleError,
    ConversationEncoder,
    LengthOptions,
    Truncate,
    parts_of,
)
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.tokens.tool_calls import (
    NO_TOOL,
    name_of,
    read_example,
    refuse_train_flags,
    tool_id,
    tool_names_from,
)
from streamdata.trm.line_index import LineIndex

Sample = dict[str, torch.Tensor]

_OWNER = "TRMToolCallingDataset"


class _OnlyHistory(msgspec.Struct, gc=False):
    history: Any


_only_history = msgspec.json.Decoder(_OnlyHistory).decode


class _DatasetOptions(LengthOptions):
    slot_fields: list[str] | None


class TRMToolCallingDataset(Dataset[Sample]):
    """Reads its files once, to check every record and note where it lies, and tokenizes a sample when asked for it.

    Tool ids are those of the sorted names. `tool_name_to_id` takes the place of that: another dataset's mapping, or
    the path where `save_tool_mapping` wrote it.
    """

    def __init__(
        self,
        data_path: Any,
        tokenizer: Any,
        max_seq_len: int | None = 2048,
        slot_fields: Sequence[str] | None = None,
        *,
        tool_name_to_id: Any = None,
        truncate: Truncate = "left",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        given = {"max_seq_len": max_seq_len, "truncate": truncate, "slot_fields": slot_fields}
        options = _DatasetOptions.checked(_OWNER, given)
        self.tokenizer, self.slot_fields = tokenizer, options.slot_fields
        self.max_seq_len, self.truncate = options.max_seq_len, options.truncate
        self._encoder = ConversationEncoder(load_tokenizer(tokenizer))
        self._index = LineIndex(data_path, storage_options or {})
        names = None if tool_name_to_id is None else tool_names_from(tool_name_to_id, _OWNER, "tool_name_to_id")
        self.tool_name_to_id, self._tools = _label(self._index, names)
        self._truncated = torch.zeros(len(self), dtype=torch.bool).share_memory_()  # so that workers count too
        self._notices = Notices()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Several samples at once, which is how a `DataLoader` asks and is much faster."""
        numbers = self._numbers(indices)
        conversations = [parts_of(_history(line)) for line in self._index.lines(numbers)]
        encoded = self._encoder.encode(conversations, self.max_seq_len, self.truncate)
        if encoded.truncated.any():
            self._truncated.numpy()[numbers[encoded.truncated]] = True
            self._notices.warn(
                f"{self._index.source.location}: conversations longer than max_seq_len={self.max_seq_len} are "
                "truncated. The dataset's num_truncated counts them."
            )
        ids, roles, tensor = encoded.input_ids.astype(np.int64), encoded.role_ids.astype(np.int64), torch.from_numpy
        mask, tools = np.ones_like(ids), self._tools[numbers].astype(np.int64)
        decisions = (tools != NO_TOOL).astype(np.int64)
        return [
            {
                "input_ids": tensor(ids[start:stop]),
                "attention_mask": tensor(mask[start:stop]),
                "role_ids": tensor(roles[start:stop]),
                "decision_label": tensor(decisions[i, ...]),
                "tool_name_label": tensor(tools[i, ...]),
            }
            for i, (start, stop) in enumerate(pairwise(encoded.offsets.tolist()))
        ]

    @property
    def num_truncated(self) -> int:
        """How many different samples have been cut so far, here or in a worker."""
        return int(self._truncated.count_nonzero())

    def get_record(self, index: int) -> Record:
        """The record as it is written."""
        return _record(self._index.lines(self._numbers([index]))[0])

    def get_slots(self, index: int) -> dict[str, Any]:
        """The record's `slots`, for an outside extractor: those among `slot_fields`, if that was given."""
        slots = self.get_record(index).get("slots") or {}
        if not isinstance(slots, dict):
            where = f"{self._index.source.location}, sample {index}"
            raise DataError(f"{where}: its 'slots' is {slots!r:.60}, not an object. Mend it, or use get_record.")
        return {name: value for name, value in slots.items() if self.slot_fields is None or name in self.slot_fields}

    def get_tool_names(self) -> list[str]:
        """In the order of their ids."""
        return list(self.tool_name_to_id)

    def get_label_statistics(self) -> dict[str, Any]:
        calls = int((self._tools != NO_TOOL).sum())
        return {
            "total_samples": len(self),
            "tool_call": calls,
            "direct_answer": len(self) - calls,
            "tool_call_ratio": calls / max(1, len(self)),
            "num_tools": len(self.tool_name_to_id),
            "tool_names": self.get_tool_names(),
        }

    def save_tool_mapping(self, path: str | os.PathLike[str]) -> None:
        """Write `tool_name_to_id` as JSON, for another dataset or for the `tools` of `tool_calls`."""
        file = Path(path).expanduser()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(self.tool_name_to_id, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise StorageError(f"{file} cannot be written ({error.strerror}). Choose another path.") from None

    def _numbers(self, indices: Iterable[int]) -> Indices:
        numbers, size = list(map(operator.index, indices)), len(self)
        for number in numbers:
            if not -size <= number < size:
                raise IndexError(f"index {number} is outside the {size} samples of {self._index.source.location}")
        return np.array(numbers, dtype=np.int64) % max(1, size)


def _record(line: bytes) -> Record:
    return cast(Record, decode_json([line]).content[0])


def _history(line: bytes) -> Any:
    """The schemas in `tools` are often most of a line, so they are passed over."""
    try:
        return _only_history(line).history
    except (ValueError, msgspec.MsgspecError):
        return _record(line)["history"]


def _label(index: LineIndex, names: list[str] | None) -> tuple[dict[str, int], np.ndarray]:
    """The tool ids, and each record's. They are known only at the end, so calls are first numbered as they come."""
    known: set[str | None] = set()
    numbers: dict[str | None, int] = {}
    first_calls: list[np.void] = []
    calls = array("i")
    offered_before: Any = None
    for chunk in index.scan():
        for position, record in enumerate(chunk.records):
            try:
                called = read_example(record)[1]
                refuse_train_flags(record)
            except BadExampleError as error:
                raise DataError(f"{index.source.locate(chunk.tags[position])}: {error}") from None
            offered = record.get("tools")
            if not offered or not isinstance(offered, list):
                known.add(called)  # elsewhere, a tool that no record offers is a slip of the pen
            elif offered != offered_before:
                known.update(map(name_of, offered_before := offered))
            if called not in numbers:
                numbers[called] = len(numbers)
                first_calls.append(chunk.tags[position].copy())
            calls.append(numbers[called])
    ids = {name: number for number, name in enumerate(sorted(filter(None, known)) if names is None else names)}
    table = []
    for called, tag in zip(numbers, first_calls, strict=True):
        try:
            table.append(tool_id(called, ids))
        except BadExampleError as error:
            raise DataError(f"{index.source.locate(tag)}: {error}") from None
    return ids, np.array(table, dtype=np.int32)[np.asarray(calls)]
