"""`chat`: conversations to ids, with labels on the answers only."""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import xxhash
from pydantic import Field

from streamdata.core.chunks import IGNORED_LABEL, Documents, Record, Records
from streamdata.core.cursor import Scope
from streamdata.core.ragged import offsets_of
from streamdata.core.stage import Stage
from streamdata.sources.formats.encodings import SURROGATE_ERRORS, mend_surrogates
from streamdata.support.errors import ConfigError, DataError
from streamdata.tokenization.base import Tokenizer
from streamdata.tokenization.chat.conversations import (
    Conversation,
    is_spread,
    plain_texts,
    read_conversation,
    unwrapped,
)
from streamdata.tokenization.chat.encoder import ChatEncoder, Rendered
from streamdata.tokenization.chat.pairs import agreeing, encode_texts
from streamdata.tokenization.chat.template import ChatTemplate, TemplateRefusalError, lacks_template, template_sources
from streamdata.tokenization.chat.training_keys import LeftOutError, UnreadKeyError
from streamdata.tokenization.chat.turns import AsWritten, BadConversationError
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.records.columns import as_written, without_surrogates
from streamdata.transforms.registry import transform
from streamdata.transforms.tokens.column_rules import ColumnRules, IgnoreOptions
from streamdata.transforms.tokens.tokenize import Encode

TEMPLATE_DATE = datetime.date(2025, 1, 1)
_NO_ANSWER = "the conversation has no answer to learn from. Add a trained assistant turn, or filter it out."

T = TypeVar("T")


class _NoAnswerError(BadConversationError):
    reason = "no_answer"


class ChatOptions(IgnoreOptions):
    template: str | os.PathLike[str] | None = Field(
        None, description="Jinja text, a file, or 'gemma'. Default: the tokenizer's own."
    )
    labels: Literal["all", "last"] = Field("all", description="Which answers are in the loss.")
    column: str | None = Field(None, description="Where the conversation is; found if left out.")
    parse_special: bool | None = Field(
        None, description="Turn special-token strings into their ids. Default: without a template, but not in turns."
    )
    variables: dict[str, Any] = Field({}, description="Further values for the template, such as enable_thinking.")
    date: datetime.date = Field(TEMPLATE_DATE, description="What a template takes for today.")


@transform(ChatOptions, "records")
def chat(
    source: Stage,
    tokenizer: Any,
    *,
    template: str | os.PathLike[str] | None = None,
    labels: Literal["all", "last"] = "all",
    column: str | None = None,
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | str = TEMPLATE_DATE,
    parse_special: bool | None = None,
    ignore: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    accelerate: bool = True,
) -> Stage:
    """Turn a conversation into `input_ids`, with `labels` on its answers (`labels="last"`: on the last one).

    The conversation is in `column`, which is found if left out. `template` is Jinja text, a file or `"gemma"`; the
    default is the tokenizer's own. It gets `variables` too, and takes `date` for today. If there is none, a `prompt`
    and a `completion` of plain text are joined as they are. Special-token strings in turns stay text unless
    `parse_special=True`. A key that may say something about training is honoured or refused, unless `ignore` names it.
    `tokenizer`, `keep` and `accelerate` are as for `tokenize`.

        sd.source("chats.jsonl").chat("HuggingFaceTB/SmolLM2-135M-Instruct", ignore=["label"])
    """
    checked = ChatOptions.from_call("chat", locals())
    loaded, rules = load_tokenizer(tokenizer, accelerate=checked.accelerate), ColumnRules.of(source, checked.ignore)
    if checked.template is None and lacks_template(loaded):
        return Completions(source, loaded, checked, rules)
    return Chat(source, loaded, checked, *encoder_for(loaded, checked), rules)


@dataclass(frozen=True, eq=False)
class Chat(Encode):
    name = "chat"

    options: ChatOptions
    encoder: ChatEncoder
    template_digest: str
    rules: ColumnRules | None = None  # an inserted item is trained whatever its other columns say

    def settings(self) -> dict[str, Any]:
        return self.options.as_settings(super().settings()) | {"template": self.template_digest}

    def _own_options(self) -> dict[str, Any]:
        leave_out = set() if self.options.parse_special else {"parse_special"}  # here false is the default
        return self.options.changed(leave_out={"tokenizer", "accelerate", *leave_out})

    def encode(self, chunk: Records, scope: Scope) -> Documents:
        def warn(message: str) -> None:
            scope.lane.notices.warn(f"chat: {message}")

        def render(record: Record, written: AsWritten) -> Rendered:
            rendered = self.encoder.render(_conversation(record, written, self.options.column, self.rules), warn)
            if not any(stop > start for start, stop in rendered.answers):
                raise _NoAnswerError(_NO_ANSWER)
            return rendered

        chunk, rendered = each_rendered(chunk, scope, render)
        try:
            (ids, offsets), labels = self.encoder.encode(rendered)
        except SURROGATE_ERRORS:
            texts = without_surrogates(chunk, [one.text for one in rendered], scope)
            mended = [one._replace(text=text) for one, text in zip(rendered, texts, strict=True)]
            (ids, offsets), labels = self.encoder.encode(mended)
        return Documents(chunk.tags, offsets, {"input_ids": ids, "labels": labels})


@dataclass(frozen=True, eq=False)
class Completions(Encode):
    """`chat` for a tokenizer without a template: a prompt, its completion and one EOS, as TRL joins them."""

    name = "chat"

    options: ChatOptions
    rules: ColumnRules

    def settings(self) -> dict[str, Any]:
        return self.options.as_settings(super().settings()) | {"template": None}

    def encode(self, chunk: Records, scope: Scope) -> Documents:
        chunk, texts = each_rendered(chunk, scope, self._texts)
        parse_special = self.options.parse_special is not False
        try:
            encoded = encode_texts(self.tokenizer, texts, parse_special=parse_special)
        except SURROGATE_ERRORS:
            wholes = without_surrogates(chunk, [whole for _, whole in texts], scope)
            texts = [(mend_surrogates(prompt), whole) for (prompt, _), whole in zip(texts, wholes, strict=True)]
            encoded = encode_texts(self.tokenizer, texts, parse_special=parse_special)
        offsets = offsets_of([len(whole) for _, whole in encoded])
        ids = np.concatenate([np.empty(0, np.int32), *(whole for _, whole in encoded)])
        labels = ids.copy()
        for (prompt, whole), offset in zip(encoded, offsets.tolist(), strict=False):
            labels[offset : offset + agreeing(prompt, whole)] = IGNORED_LABEL
        return Documents(chunk.tags, offsets, {"input_ids": ids, "labels": labels})

    def _texts(self, record: Record, written: AsWritten) -> tuple[str, str]:
        """The prompt alone, and with its completion."""
        conversation = _conversation(record, written, self.options.column, self.rules)
        texts = plain_texts(record, self.options.column)
        if texts is None or conversation.tools or tuple(turn.content for turn in conversation.turns) != texts:
            raise ConfigError(
                f"chat: Tokenizer {self.tokenizer.name} has no chat template, and only a plain prompt and completion "
                "need none. Use an instruction-tuned model's tokenizer, or give template= as Jinja text or a file."
            )
        return texts[0], "".join(texts)


def _conversation(record: Record, written: AsWritten, column: str | None, rules: ColumnRules | None) -> Conversation:
    if rules is None:
        return read_conversation(record, column, written)
    record = rules.admitted(unwrapped(record, [column], written) if column else record)
    conversation = read_conversation(record, column, written)
    rules.refuse_lost_columns(record, conversation.turns, spread=is_spread(record, column), read=column)
    return conversation


def encoder_for(tokenizer: Tokenizer, options: ChatOptions) -> tuple[ChatEncoder, str]:
    """The encoder, and a digest of its templates."""
    sources = template_sources(tokenizer, None if options.template is None else os.fspath(options.template))
    variables = tokenizer.template_variables | options.variables
    encoder = ChatEncoder(
        tokenizer,
        {name: ChatTemplate(text, variables, options.date) for name, text in sources.items()},
        last_only=options.labels == "last",
        keep_rendered=options.template in {None, "gemma"},
        parse_special=bool(options.parse_special),
        ignored=frozenset(options.ignore),
    )
    return encoder, xxhash.xxh32_hexdigest(ascii(sources).encode())


def each_rendered(chunk: Records, scope: Scope, render: Callable[[Record, AsWritten], T]) -> tuple[Records, list[T]]:
    """The records that can be rendered, and their renders. Any other is a bad record."""
    kept, rendered = [], []
    for position, record in enumerate(chunk.records):
        try:
            rendered.append(render(record, as_written(chunk, position, scope)))
            kept.append(position)
        except LeftOutError as error:
            scope.drop(chunk.tags[position : position + 1], error.reason)
        except UnreadKeyError as error:
            raise DataError(f"{scope.locate(chunk.tags[position])}: {error}") from None
        except BadConversationError as error:
            scope.reject(chunk.tags[position], error.reason, str(error))
        except RecursionError:
            scope.reject(chunk.tags[position], "bad_conversation", "it is nested too deeply. Mend the record.")
        except TemplateRefusalError as error:
            message = f"the chat template refuses it: {error}. Mend the record, or give another template."
            scope.reject(chunk.tags[position], "template_refused", message)
    return chunk.pick(np.array(kept, dtype=np.int64)), rendered
