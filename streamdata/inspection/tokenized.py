"""`preview --tokenizer`: chooses the stage that turns a file's records into tokens."""

from typing import Any

from streamdata.inspection.preview import preview
from streamdata.pipeline import Pipeline
from streamdata.runtime.lanes.blocks import Position
from streamdata.sources.formats.names import format_named
from streamdata.support.errors import ConfigError
from streamdata.support.log import warn
from streamdata.tokenization.chat.template import lacks_template
from streamdata.tokenization.load import load_tokenizer

_CONVERSATIONS = {"messages", "conversations", "conversation"}
_PLAIN_TURNS = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"


def tokenized(records: Pipeline, path: str, options: dict[str, Any], tokenizer: str, column: str | None) -> Pipeline:
    """Stored ids are decoded, pairs and conversations go through the chat template, and the rest is text."""
    source = records._run.program.sources[0]
    stores_ids = source.kind != "records" or format_named(source.location.catalog.name(0)) == "tokens"
    record = {} if stores_ids else _first_record(records)
    if stores_ids or (column is None and "input_ids" in record and "text" not in record):
        return Pipeline._from_source(path, options | {"format": "tokens", "tokenizer": tokenizer})
    if column is None and "text" in record:
        column = "text"
    pairs = column is None and {"chosen", "rejected"} <= record.keys()
    turns = any(isinstance(record.get(name), list) for name in ([column] if column else [*_CONVERSATIONS, "chosen"]))
    if pairs or turns or (column is None and {"prompt", "completion"} <= record.keys()):
        template = None
        if (turns or isinstance(record.get("prompt"), list)) and lacks_template(load_tokenizer(tokenizer)):
            warn(f"Tokenizer {tokenizer} has no chat template, so each turn is shown as 'role: content'.")
            template = _PLAIN_TURNS
        if pairs:
            return records.preferences(tokenizer, template=template)
        return records.chat(tokenizer, template=template, column=column)
    if column is None and record:
        if not (texts := {name: len(value) for name, value in record.items() if isinstance(value, str)}):
            raise ConfigError(f"{path}: none of the columns {', '.join(record)} holds text. Name one with --column.")
        column = max(texts, key=texts.__getitem__)
        warn(f"There is no column 'text', so '{column}' is shown. Choose another with --column.")
    return records.tokenize(tokenizer, column=column or "text", parse_special=False)


def _first_record(records: Pipeline) -> dict[str, Any]:
    return next((row["record"] for row in preview(records._run, [0], Position())), {})
