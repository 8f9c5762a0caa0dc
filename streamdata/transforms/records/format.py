"""`format`: writes a record's `text` or `messages` from Jinja templates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Self

import jinja2
import numpy as np
from pydantic import AfterValidator, Field, model_validator

from streamdata.core.chunks import Record, Records
from streamdata.core.cursor import Scope
from streamdata.core.keyed import draw, make_key, stratified
from streamdata.core.stage import PerItem, Stage
from streamdata.support.options import Options
from streamdata.transforms.records.templates import RENDER_ERRORS, compiled, names_in, nan_as_null
from streamdata.transforms.registry import transform

_WHOLE_RECORD = "record"  # for columns whose names are not identifiers


def _compiles(source: str) -> str:
    try:
        compiled(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
    return source


Template = Annotated[str, AfterValidator(_compiles)]


class Turn(Options):
    role: Template
    content: Template


def template_sources(template: str | None, messages: list[Turn] | None) -> list[str]:
    return [template or ""] + [text for turn in messages or () for text in (turn.role, turn.content)]


def refuse_single_braces(sources: list[str]) -> None:
    """Written as for `str.format`, a template would turn every record into the same text."""
    written = "\n".join(sources)
    if not re.search(r"\{[{%]", written) and (found := re.search(r"\{\s*([^\W\d][\w.]*)\s*\}", written)):
        raise ValueError(f"templates are Jinja, so {found[0]} would stay as it is. Write {{{{ {found[1]} }}}}")


class Alternative(Options):
    template: Template | None = Field(None, description="Writes text.")
    messages: list[Turn] | None = Field(None, min_length=1, description="Writes messages.")
    weight: float = Field(1, ge=0)

    @model_validator(mode="after")
    def _one_output(self) -> Self:
        if (self.template is None) == (self.messages is None):
            raise ValueError("give either template or messages")
        refuse_single_braces(self.sources())
        return self

    def sources(self) -> list[str]:
        return template_sources(self.template, self.messages)

    @property
    def usual_column(self) -> str:
        return "text" if self.messages is None else "messages"

    def names(self) -> frozenset[str]:
        return frozenset().union(*map(names_in, self.sources()))

    def render(self, record: Record, names: frozenset[str]) -> Any:
        given = {_WHOLE_RECORD: record, **record}
        values = {name: nan_as_null(given[name]) for name in names if name in given}
        if self.messages is None:
            return compiled(self.template or "").render(values)
        turns = [(compiled(turn.role), compiled(turn.content)) for turn in self.messages]
        return [{"role": role.render(values), "content": content.render(values)} for role, content in turns]


class FormatOptions(Options):
    template: Template | None = Field(None, description="Writes text.")
    messages: list[Turn] | None = Field(None, min_length=1, description="Writes messages.")
    one_of: list[Alternative] | None = Field(None, min_length=1, description="One is drawn for each record and pass.")
    column: str | None = Field(None, min_length=1, description="Where to write. Default: text, or messages.")

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.template, self.messages, self.one_of)) != 1:
            raise ValueError("give exactly one of template, messages and one_of")
        if self.one_of and not any(alternative.weight for alternative in self.one_of):
            raise ValueError("at least one weight must be above 0")
        if not self.one_of:
            refuse_single_braces(template_sources(self.template, self.messages))
        return self

    def alternatives(self) -> list[Alternative]:
        return self.one_of or [Alternative(template=self.template, messages=self.messages)]


@transform(FormatOptions, "records")
def format(
    source: Stage,
    template: str | None = None,
    *,
    messages: Sequence[Mapping[str, str]] | None = None,
    one_of: Sequence[Mapping[str, object]] | None = None,
    column: str | None = None,
) -> Stage:
    """Write `text` from a Jinja template, or `messages=` from a list of `role` and `content` templates.

    `one_of=` lists such alternatives, each with a `weight`; one is drawn for each record, anew on each pass.
    `column=` names another column to write.

        sd.source("articles.jsonl").format("{{ title }}: {{ body }}")
    """
    return Format(source, FormatOptions.from_call("format", locals()))


@dataclass(frozen=True, eq=False)
class Format(PerItem[Records, Records]):
    name = "format"
    changes_records = True

    options: FormatOptions

    @property
    def redrawn(self) -> bool:
        return bool(self.options.one_of) or self.input.redrawn

    @property
    def written_columns(self) -> set[str]:
        return {self.options.column or one.usual_column for one in self.options.alternatives()}

    def settings(self) -> dict[str, Any]:
        return self.options.changed()

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        alternatives = self.options.alternatives()
        read = {name for one in alternatives for name in one.names()}
        if later is None or _WHOLE_RECORD in read:
            return None
        written = self.written_columns
        return (later - written if len(written) == 1 else later) | read

    def apply(self, chunk: Records, scope: Scope) -> Records:
        alternatives, lane = self.options.alternatives(), scope.lane
        edges = np.array(list(accumulate(one.weight for one in alternatives)))
        key = make_key(lane.seed, lane.names, self.name, self.ordinal, lane.pass_number)
        lots = stratified(draw(key, chunk.tags["group"] + chunk.tags["copy"].astype(np.uint64)), chunk.tags["index"])
        chosen = np.searchsorted(edges[:-1], lots * edges[-1], side="right").tolist()
        names, kept, records = [one.names() for one in alternatives], [], []
        for position, (record, choice) in enumerate(zip(chunk.records, chosen, strict=True)):
            one = alternatives[choice]
            try:
                records.append({**record, self.options.column or one.usual_column: one.render(record, names[choice])})
                kept.append(position)
            except RENDER_ERRORS as error:
                columns = ", ".join(map(str, record))
                message = f"format failed: {error}. The record's columns are: {columns}. Mend the template."
                scope.reject(chunk.tags[position], "format_failed", message)
        return Records(chunk.tags[kept], records)
