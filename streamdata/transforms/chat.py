"""`chat`: conversations to ids, with labels on the answers only."""

import datetime
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, Unpack

import numpy as np
import xxhash
from pydantic import Field

from streamdata.core.chaining import transform
from streamdata.core.chunks import Documents, Record, Records
from streamdata.core.cursor import Scope
from streamdata.core.stage import Stage
from streamdata.core.surrogates import SURROGATE_ERRORS
from streamdata.tokenization.base import Tokenizer
from streamdata.tokenization.chat import ChatEncoder, Rendered
from streamdata.tokenization.chat_template import ChatTemplate, TemplateRefusalError, template_sources
from streamdata.tokenization.conversations import read_conversation
from streamdata.tokenization.load import load_tokenizer
from streamdata.tokenization.turns import AsWritten, BadConversationError
from streamdata.transforms.columns import as_written, without_surrogates
from streamdata.transforms.tokenize import Encode, TokenizerKeywords, TokenizerOptions

_NO_ANSWER = "the conversation has no answer to learn from. Add a trained assistant turn, or filter it out."

T = TypeVar("T")


class _NoAnswerError(BadConversationError):
    reason = "no_answer"


class ChatOptions(TokenizerOptions):
    template: str | os.PathLike[str] | None = Field(
        None, description="Jinja text, a file, or 'gemma'. Default: the tokenizer's own."
    )
    labels: Literal["all", "last"] = Field("all", description="Which answers are in the loss.")
    column: str | None = Field(None, description="Where the conversation is; found if left out.")
    parse_special: bool = Field(
        False, description="Turn special-token strings in messages into their ids. Turn markers, BOS and EOS stay text."
    )
    variables: dict[str, Any] = Field({}, description="Further values for the template, such as enable_thinking.")
    date: datetime.date = Field(datetime.date(2025, 1, 1), description="What a template takes for today.")


class _Keywords(TokenizerKeywords, total=False):
    template: str | os.PathLike[str] | None
    labels: Literal["all", "last"]
    column: str | None
    parse_special: bool
    variables: dict[str, Any]
    date: datetime.date | str


@transform(ChatOptions, "records")
def chat(source: Stage, tokenizer: Any, **options: Unpack[_Keywords]) -> Stage:
    """Turn a conversation into `input_ids`, with `labels` on its answers (`labels="last"`: on the last one).

    `template=` is Jinja text, a file or `"gemma"`; the default is the tokenizer's own.
    """
    checked = ChatOptions.checked("chat", {"tokenizer": tokenizer, **options})
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    return Chat(source, loaded, checked, *encoder_for(loaded, checked))


@dataclass(frozen=True, eq=False)
class Chat(Encode):
    name = "chat"

    options: ChatOptions
    encoder: ChatEncoder
    template_digest: str

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"template": self.template_digest}

    def apply(self, chunk: Records, scope: Scope) -> Documents:
        def warn(message: str) -> None:
            scope.lane.notices.warn(f"chat: {message}")

        def render(record: Record, written: AsWritten) -> Rendered:
            rendered = self.encoder.render(read_conversation(record, self.options.column, written), warn)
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


def encoder_for(tokenizer: Tokenizer, options: ChatOptions) -> tuple[ChatEncoder, str]:
    """The encoder, and a digest of its templates."""
    sources = template_sources(tokenizer, None if options.template is None else os.fspath(options.template))
    variables = tokenizer.template_variables | options.variables
    encoder = ChatEncoder(
        tokenizer,
        {name: ChatTemplate(text, variables, options.date) for name, text in sources.items()},
        last_only=options.labels == "last",
        keep_rendered=options.template in {None, "gemma"},
        parse_special=options.parse_special,
    )
    return encoder, xxhash.xxh32_hexdigest(ascii(sources).encode())


def each_rendered(chunk: Records, scope: Scope, render: Callable[[Record, AsWritten], T]) -> tuple[Records, list[T]]:
    """The records that can be rendered, and their renders. Any other is a bad record."""
    kept, rendered = [], []
    for position, record in enumerate(chunk.records):
        try:
            rendered.append(render(record, as_written(chunk, position, scope)))
            kept.append(position)
        except BadConversationError as error:
            scope.reject(chunk.tags[position], error.reason, str(error))
        except RecursionError:
            scope.reject(chunk.tags[position], "bad_conversation", "it is nested too deeply. Mend the record.")
        except TemplateRefusalError as error:
            message = f"the chat template refuses it: {error}. Mend the record, or give another template."
            scope.reject(chunk.tags[position], "template_refused", message)
    return chunk.pick(np.array(kept, dtype=np.int64)), rendered
