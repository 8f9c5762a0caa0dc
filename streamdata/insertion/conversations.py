"""Conversations as items. They get the ids and the labels that the stream's own `chat` would give them."""

from streamdata.core.chunks import Documents, Record, Records
from streamdata.core.stage import Stage
from streamdata.insertion.experiments import Declared, Experiment
from streamdata.insertion.items import RENDERED, scope_of
from streamdata.sources.source import Source
from streamdata.support.errors import ConfigError, DataError
from streamdata.tokenization.base import Tokenizer
from streamdata.transforms.tokens.chat import Chat, ChatOptions, encoder_for

_COLUMNS = ("prompt", "text", "messages", "conversations", "conversation")


def holds_conversations(options: Experiment, first: Record) -> bool:
    if options.type == "add-conversations-from-file" or options.messages is not None:
        return True
    columns = [options.key] if options.key else _COLUMNS
    value = next((first[name] for name in columns if first.get(name) is not None), None)
    turns = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return turns and options.holds_text and options.template is None


def chat_for(declared: Declared, root: Stage, tokenizer: Tokenizer) -> Chat:
    options, own = declared.options, [stage for stage in root.walk() if isinstance(stage, Chat)]
    alike = all(_rules(stage) == _rules(own[0]) for stage in own)
    if not alike and options.chat is None:
        raise ConfigError(
            f"Experiment '{declared.name}': the stream's chat stages differ in their options. "
            "Say which hold for these items, as in chat: {template: ..., labels: all}."
        )
    column = options.key if options.messages is None else RENDERED
    inherited = dict(own[0].options) if own and alike else {}
    given = {**inherited, "column": column, **(options.chat or {}), "tokenizer": tokenizer}
    try:
        checked = ChatOptions.checked("chat", given)
        return Chat(root, tokenizer, checked, *encoder_for(tokenizer, checked))
    except ConfigError as error:
        raise ConfigError(f"Experiment '{declared.name}': {error} Its options go under the key chat.") from None


def encode_conversations(chat: Chat, chunk: Records, source: Source) -> Documents:
    try:
        return chat.apply(chunk, scope_of(source))
    except DataError as error:  # an experiment has other names for the options that the remedy gives
        raise DataError(str(error).replace("column=", "key").replace("format(messages=)", "messages")) from None


def _rules(stage: Chat) -> dict[str, object]:
    return stage.settings() | {"column": None}
