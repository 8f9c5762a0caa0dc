"""`tool_calls`: conversations to ids and role ids, labelled with the decision and the tool that come next."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import Field

from streamdata.core.chunks import IGNORED_LABEL, Documents, Record, Records, pick_tags
from streamdata.core.collator import Arrays, Collator
from streamdata.core.cursor import Scope
from streamdata.core.stage import Stage
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.items import read_items
from streamdata.support.errors import ConfigError, DataError, StreamDataError, did_you_mean
from streamdata.support.options import OptionError
from streamdata.tokenization.chat.tool_conversations import (
    BadExampleError,
    ConversationEncoder,
    LengthOptions,
    Parts,
    Truncate,
    as_object,
    parts_of,
)
from streamdata.tokenization.chat.training_keys import LeftOutError, UnreadKeyError, check_flags
from streamdata.tokenization.chat.turns import TRAIN_FLAGS, flag_value
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.records.columns import as_written
from streamdata.transforms.registry import transform
from streamdata.transforms.tokens.column_rules import ColumnRules, IgnoreOptions
from streamdata.transforms.tokens.tokenize import Encode

DECISIONS = ("direct_answer", "tool_call")  # index = label
NO_TOOL = -1

_FORMS = "Give a list of names or of OpenAI-format tools, a mapping from name to id, or a JSON file that holds one."


class ToolCallsOptions(LengthOptions, IgnoreOptions):
    tools: Any = Field(description="Names, OpenAI-format tools, a mapping from name to id, or a JSON file of these.")


@transform(ToolCallsOptions, "records")
def tool_calls(
    source: Stage,
    tokenizer: Any,
    *,
    tools: Any = None,
    max_seq_len: int | None = 2048,
    truncate: Truncate = "left",
    ignore: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    accelerate: bool = True,
) -> Stage:
    """Turn `history` into `input_ids` and `role_ids`, with a `decision_label` and a `tool_name_label`.

    `tools` is required, and fixes the tool ids: names or OpenAI-format tools (numbered in sorted order), a mapping from
    name to id, or a saved one. Beyond `max_seq_len` (None: no limit) the oldest tokens go, or the newest with
    `truncate="right"`. The other arguments are as for `chat`.

        sd.source("calls.jsonl").tool_calls("gpt2", tools=["search", "calculator"], max_seq_len=512)
    """
    checked = ToolCallsOptions.from_call("tool_calls", locals())
    if max_seq_len is None:  # here it means no limit, and not the default
        checked = checked.model_copy(update={"max_seq_len": None})
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    names = tool_names_from(checked.tools, "tool_calls", "tools")
    return ToolCalls(
        source, loaded, checked, ConversationEncoder(loaded), names, ColumnRules.of(source, checked.ignore)
    )


@dataclass(frozen=True)
class _Labelled(Collator):
    """Examples to classify: each document has its two labels."""

    tool_names: tuple[str, ...]
    packs = False

    def item(self, document: Documents) -> Arrays:
        mask = {"attention_mask": np.ones_like(document.tokens["input_ids"])}
        return document.tokens | mask | {name: array.reshape(()) for name, array in document.targets.items()}

    def batch(self, documents: Documents, padding_id: int) -> Arrays:
        return super().batch(documents, padding_id) | {f"{name}s": array for name, array in documents.targets.items()}

    def blank(self, like: Documents, padding_id: int) -> Documents:
        values = {"decision_label": np.array([IGNORED_LABEL]), "tool_name_label": np.array([NO_TOOL])}
        return replace(super().blank(like, padding_id), values=values)


@dataclass(frozen=True, eq=False)
class ToolCalls(Encode):
    name = "tool_calls"

    options: ToolCallsOptions
    encoder: ConversationEncoder
    tool_names: list[str]  # index = id
    rules: ColumnRules

    @property
    def collator(self) -> Collator:
        return _Labelled(tuple(self.tool_names))

    def _own_options(self) -> dict[str, Any]:
        # The ids decide the labels, not the form or the file that they were given in.
        return {"tools": self.tool_names} | self.options.changed(leave_out={"tokenizer", "accelerate", "tools"})

    def settings(self) -> dict[str, Any]:
        return self.options.as_settings(super().settings())

    def encode(self, chunk: Records, scope: Scope) -> Documents:
        ids = {name: number for number, name in enumerate(self.tool_names)}
        kept, conversations, tools = [], [], []
        for position, record in enumerate(chunk.records):
            try:
                check_flags(record, self.rules.exempt, labels=False)  # here a label may be the decision
                parts, called = read_example(record)
                if "null" in "".join(parts):  # only then is it worth asking whether a schema filled it in
                    parts = parts_of(as_written(chunk, position, scope)(record["history"]))
                tools.append(tool_id(called, ids))
            except LeftOutError as error:
                scope.drop(chunk.tags[position : position + 1], error.reason)
            except UnreadKeyError as error:
                raise DataError(f"{scope.locate(chunk.tags[position])}: {error}") from None
            except BadExampleError as error:
                scope.reject(chunk.tags[position], error.reason, str(error))
            else:
                kept.append(position)
                conversations.append(parts)
        tags = pick_tags(chunk.tags, np.array(kept, dtype=np.int64))
        encoded = self.encoder.encode(conversations, self.options.max_seq_len, self.options.truncate)
        scope.repair(tags[encoded.truncated], "truncated")
        scope.repair(tags[encoded.mended], "lone_surrogate")
        tokens = {"input_ids": encoded.input_ids, "role_ids": encoded.role_ids}
        labels = np.array(tools, dtype=np.int32)
        values = {"decision_label": (labels != NO_TOOL).astype(np.int32), "tool_name_label": labels}
        return Documents(tags, encoded.offsets, tokens, values)


def read_example(record: Record) -> tuple[Parts, str | None]:
    """A record's conversation, and the tool that it calls next: None for a direct answer."""
    try:
        history, decision = record["history"], record["decision"]
    except KeyError as error:
        raise BadExampleError(missing_column(error.args[0], record, "Add it."), "missing_column") from None
    parts = parts_of(history)
    if decision == "direct_answer":
        return parts, None
    if decision != "tool_call":
        hint = did_you_mean(str(decision), DECISIONS)
        raise BadExampleError(f"unknown decision {decision!r:.60}. {hint}", "unknown_decision")
    if (name := name_of(as_object(record.get("tool")))) is None:
        message = "the decision is a tool call without a name. Write its 'tool' as {name, arguments}."
        raise BadExampleError(message, "no_tool_name")
    return parts, name


def refuse_train_flags(record: Record) -> None:
    """For the indexed form, in which every record is a sample."""
    for key in TRAIN_FLAGS:
        if key in record and (value := flag_value(record[key])) not in (None, key != "masked"):
            raise BadExampleError(
                f"its '{key}' is {value!r:.60}, but this data set trains every record in full. "
                "Remove the record or the key, or use a stream's tool_calls."
            )


def tool_id(name: str | None, ids: Mapping[str, int]) -> int:
    if name is None:
        return NO_TOOL
    if name not in ids:
        hint = f" {did_you_mean(name, ids)}" if ids else ""
        raise BadExampleError(f"unknown tool {name!r:.60}. Add it to the tools, or correct it.{hint}", "unknown_tool")
    return ids[name]


def name_of(tool: Any) -> str | None:
    """Of a tool written as a name, as `{name}` or as `{function: {name}}`."""
    if isinstance(tool, dict):
        inner = tool.get("function")
        tool = (inner if isinstance(inner, dict) else tool).get("name")
    return tool if tool and isinstance(tool, str) else None


def tool_names_from(tools: Any, owner: str, option: str) -> list[str]:
    """The names in the order of their ids."""
    try:
        return _in_order(_saved(tools) if isinstance(tools, str | os.PathLike) else tools)
    except StreamDataError as error:
        raise OptionError(owner, [((option,), str(error))]) from None


def _saved(path: str | os.PathLike[str]) -> Any:
    found = [item.record.get(BARE_VALUE, item.record) for item in read_items(path)]
    if len(found) == 1 and (isinstance(found[0], list) or name_of(found[0]) is None):
        return found[0]
    return found


def _in_order(tools: Any) -> list[str]:
    if isinstance(tools, Mapping):
        for name, number in tools.items():
            if not isinstance(name, str) or isinstance(number, bool) or not isinstance(number, int | np.integer):
                raise ConfigError(f"{name!r:.60}: {number!r:.60} is not a name with its id. {_FORMS}")
        if absent := set(range(len(tools))) - set(tools.values()):
            raise ConfigError(f"no tool has id {min(absent)}. Number them 0 to {len(tools) - 1}, each id once.")
        return sorted(tools, key=tools.__getitem__)
    if not isinstance(tools, list | tuple | set | frozenset):
        raise ConfigError(f"{tools!r:.60} names no tools. {_FORMS}")
    names = set()
    for tool in tools:
        if (name := name_of(tool)) is None:
            raise ConfigError(f"{tool!r:.60} is a tool without a name. {_FORMS}")
        names.add(name)
    return sorted(names)
