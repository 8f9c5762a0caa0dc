"""`holdout`: withholds records by a hash of their content, so that copies land on the same side."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from pydantic import Field

from streamdata.core.chunks import Records
from streamdata.core.cursor import Scope
from streamdata.core.edition import FIRST, Edition, HoldoutRule
from streamdata.core.stage import PerItem, Stage
from streamdata.sources.formats.shaping import missing_column
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.tokenization.chat.content import as_text, content_of
from streamdata.transforms.records.columns import as_written, with_column
from streamdata.transforms.records.format import Format
from streamdata.transforms.registry import transform

_RECORD_COLUMNS = ("messages", "conversations", "history", "text")  # that the rule "record" looks at first
_NAME_THE_COLUMN = "holdout goes by what a record says, so name the column that holds that: holdout(..., column=)."


class HoldoutOptions(Options):
    fraction: float = Field(gt=0, lt=1, description="The share to withhold.")
    column: str | None = Field(None, description="What to hash. Default: the conversation, the prompt or the text.")


@transform(HoldoutOptions, "records")
def holdout(source: Stage, fraction: float, *, column: str | None = None) -> Stage:
    """Withhold `fraction` of the records, by a hash of their content or of `column`. `validation` gives them.

    train = sd.source("corpus/").holdout(0.01).tokenize("gpt2").pack(1024)
    valid = train.validation()
    """
    if source.has("holdout"):
        raise ConfigError("holdout: these records already have one. Use one on each source, or one on the mix.")
    return Holdout(source, HoldoutOptions.from_call("holdout", locals()))


@dataclass(frozen=True, eq=False)
class Holdout(PerItem[Records, Records]):
    """The seed plays no part: runs that differ in it must be judged on the same records."""

    name = "holdout"

    options: HoldoutOptions
    withheld: bool = False  # deliver the withheld records instead of the others
    rule: HoldoutRule = FIRST.holdout

    def in_edition(self, edition: Edition) -> "Holdout":
        return replace(self, rule=edition.holdout)

    def settings(self) -> dict[str, Any]:
        return self.options.changed() | ({"withheld": True} if self.withheld else {})

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        return with_column(later, self.options.column) if self.options.column else None

    def apply(self, chunk: Records, scope: Scope) -> Records:
        texts = [self._hashed_text(chunk, position, scope) for position in range(len(chunk))]
        hashes = [xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts if text is not None]
        if len(hashes) < len(chunk):
            chunk = chunk.pick(np.flatnonzero([text is not None for text in texts]))
        limit = self.options.fraction * 2**64
        kept = np.array([(value < limit) == self.withheld for value in hashes], dtype=bool)
        scope.drop(chunk.tags[~kept], "training" if self.withheld else "holdout")
        return chunk.pick(np.flatnonzero(kept))

    def _hashed_text(self, chunk: Records, position: int, scope: Scope) -> str | None:
        """None for a bad record that is skipped."""
        record, column = chunk.records[position], self.options.column
        if column and column not in record:
            scope.reject(
                chunk.tags[position], "missing_column", missing_column(column, record, "Correct holdout's column.")
            )
            return None
        if self.rule == "record":
            column = column or next((name for name in _RECORD_COLUMNS if record.get(name) is not None), None)
            tag = chunk.tags[position]
            value = record[column] if column else scope.lane.origins[int(tag["source"])].as_in_file(tag, record)
            return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        without_nulls = as_written(chunk, position, scope)
        text = as_text(record[column], without_nulls) if column else content_of(record, without_nulls)
        if text is None:
            scope.reject(chunk.tags[position], "missing_column", missing_column("text", record, _NAME_THE_COLUMN))
        return text


def _is_redrawn(stage: Holdout) -> bool:
    """Whether what it hashes may differ from pass to pass. Any stage after a `one_of` may copy what that wrote."""
    later = [inner for inner in stage.input.walk() if inner.changes_records and inner.redrawn]
    column = stage.options.column
    return any(column is None or not isinstance(inner, Format) or column in inner.written_columns for inner in later)


def leak_in(root: Stage) -> ConfigError | None:
    """The refusal of stages that would put one content on both sides."""
    stages = [stage for stage in root.walk() if isinstance(stage, Holdout) and stage.rule == "content"]
    for stage in stages:
        if _is_redrawn(stage):
            return ConfigError(
                "holdout: format(one_of=) before it words a record anew on each pass, so the record would change "
                "sides. Put holdout before that format, or name a column that it leaves alone with column=."
            )
    if len(fractions := sorted({stage.options.fraction for stage in stages})) > 1:
        return ConfigError(
            f"holdout: the sources have different fractions ({', '.join(map(str, fractions))}), so a text that two of "
            "them share could be validated in one and trained on in the other. Give all the same fraction; "
            "validation(source=, limit=) takes less of a large source."
        )
    return None
