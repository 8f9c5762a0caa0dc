"""Which of a record's columns must be honoured or refused, and the option `ignore`, which exempts some."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, field_validator

from streamdata.core.chunks import Record
from streamdata.core.stage import Stage
from streamdata.tokenization.chat.conversations import HISTORY_COLUMNS
from streamdata.tokenization.chat.training_keys import check_columns, check_flags
from streamdata.tokenization.chat.turns import Turn
from streamdata.transforms.records.format import Format
from streamdata.transforms.tokens.tokenize import TokenizerOptions


class IgnoreOptions(TokenizerOptions):
    ignore: list[str] = Field([], description="Columns, and keys of turns, that say nothing about training.")

    @field_validator("ignore", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    def as_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A run that stopped at a key can be resumed once `ignore` names it, so a state need not have that setting."""
        others = {key: value for key, value in settings.items() if key != "ignore"}
        return others | {f"ignore@{name}": True for name in sorted(self.ignore)}


@dataclass(frozen=True)
class ColumnRules:
    hidden: frozenset[str]  # taken out of a record before it is read
    exempt: frozenset[str]  # never refused

    @classmethod
    def of(cls, source: Stage, ignore: list[str]) -> Self:
        """A column that a `format` has read is the matter of a conversation, and no word about it."""
        formats = [stage.options for stage in source.walk() if isinstance(stage, Format)]
        read = {name for options in formats for one in options.alternatives() for name in one.names()}
        read -= {options.column for options in formats}
        hidden = {*ignore, *read.intersection(HISTORY_COLUMNS), *(["functions"] if "tools" in ignore else [])}
        return cls(frozenset(hidden), frozenset(read | hidden))

    def admitted(self, record: Record) -> Record:
        """The record without its hidden columns, if its flags let it be trained."""
        check_flags(record, self.exempt)
        return {key: value for key, value in record.items() if key not in self.hidden} if self.hidden else record

    def refuse_lost_columns(self, record: Record, turns: list[Turn], *, spread: bool, read: str | None = None) -> None:
        check_columns(record, turns, self.exempt | {read} if read else self.exempt, spread=spread)
