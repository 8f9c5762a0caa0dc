"""`filter` by rules. A record must pass all that are given, and is counted under the first that it fails."""

import operator
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Any, Self, TypedDict, Unpack

import ahocorasick
import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import Field, model_validator

from streamdata.core.chunks import Documents, Record, Records
from streamdata.core.cursor import Scope
from streamdata.core.stage import PerItem, Stage
from streamdata.sources.formats.base import BARE_VALUE
from streamdata.sources.formats.shaping import missing_column
from streamdata.sources.items import read_items
from streamdata.support.errors import ConfigError
from streamdata.support.options import Options
from streamdata.transforms.records.batched import BatchedKeep
from streamdata.transforms.records.columns import NoSuchFieldError, field_columns, field_of, texts_of, with_column
from streamdata.transforms.records.functions import Keep
from streamdata.transforms.records.map import BatchOptions, Function
from streamdata.transforms.records.repeats import repeating
from streamdata.transforms.records.scripts import Script, share_of_script, translation_pattern
from streamdata.transforms.registry import ORDER_OF_STAGES, transform

Ratio = Annotated[float, Field(ge=0, le=1)]

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "is_in": lambda value, allowed: value in allowed,
    "not_in": lambda value, refused: value not in refused,
}
_NOT_FOR_RULES = {"fn", "batched", "batch_size", "min_tokens", "max_tokens"}
_FOLD_ASCII = bytes.maketrans(bytes(range(65, 91)), bytes(range(97, 123)))


class _FunctionFirst(Options):
    fn: Function | None = Field(None, description="Keep the records for which this is true; in YAML, module:name.")


class FilterOptions(BatchOptions, _FunctionFirst):
    column: str = Field("text", description="The text that the rules look at.")
    min_chars: int | None = Field(None, ge=0)
    max_chars: int | None = Field(None, ge=0)
    max_repeats: int | None = Field(None, ge=2, description="Drop text in which a short period repeats this often.")
    script: Script | None = None
    min_script_ratio: Ratio | None = Field(None, description="Of all characters, spaces included.")
    max_script_ratio: Ratio | None = None
    regex: re.Pattern[str] | None = Field(None, description="Must match somewhere.")
    not_regex: re.Pattern[str] | None = None
    terms: list[Annotated[str, Field(min_length=1)]] | None = Field(None, min_length=1, description="Any must occur.")
    terms_file: str | os.PathLike[str] | None = Field(None, description="A term a line, or records.")
    terms_column: str = Field("term", description="Where the records of terms_file hold their term.")
    ignore_case: bool = Field(False, description="For terms, in the letters A to Z.")
    translation_pair: tuple[Script, Script] | None = Field(None, description="A term beside its translation.")
    field: str | None = Field(None, description="The field to compare; dots reach into objects and lists.")
    eq: Any = None
    ne: Any = None
    gt: int | float | str | None = None
    ge: int | float | str | None = None
    lt: int | float | str | None = None
    le: int | float | str | None = None
    is_in: list[Any] | None = None
    not_in: list[Any] | None = None
    min_tokens: int | None = Field(None, ge=0, description="After tokenizing; a document's separator counts.")
    max_tokens: int | None = Field(None, ge=0)

    @property
    def comparisons(self) -> dict[str, Any]:
        given = (name for name in _COMPARISONS if name in self.model_fields_set)
        return {name: getattr(self, name) for name in given if name in {"eq", "ne"} or getattr(self, name) is not None}

    @property
    def has_rules(self) -> bool:
        return bool(self.changed(leave_out={*_NOT_FOR_RULES, "column", "terms_column", "ignore_case"}))

    @property
    def counts_tokens(self) -> bool:
        return self.min_tokens is not None or self.max_tokens is not None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.script is None) != (self.min_script_ratio is None and self.max_script_ratio is None):
            raise ValueError("script goes together with min_script_ratio or max_script_ratio")
        if (self.field is None) == bool(self.comparisons):
            raise ValueError(f"field goes together with a comparison: {', '.join(_COMPARISONS)}")
        if self.max_chars is not None and (self.min_chars or 0) > self.max_chars:
            raise ValueError("min_chars is above max_chars, so nothing would pass")
        if self.max_script_ratio is not None and (self.min_script_ratio or 0) > self.max_script_ratio:
            raise ValueError("min_script_ratio is above max_script_ratio, so nothing would pass")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens, so nothing would pass")
        if self.batched and self.fn is None:
            raise ValueError("batched is for a function")
        if self.fn is None and not self.has_rules and not self.counts_tokens:
            raise ValueError("give a function or a rule, such as min_chars")
        return self


class _Keywords(TypedDict, total=False):
    """Not parameters, since `eq=None` is a rule, and differs from leaving `eq` out."""

    batched: bool
    batch_size: int
    min_tokens: int | None
    max_tokens: int | None
    column: str
    min_chars: int | None
    max_chars: int | None
    max_repeats: int | None
    script: Script | None
    min_script_ratio: float | None
    max_script_ratio: float | None
    regex: str | re.Pattern[str] | None
    not_regex: str | re.Pattern[str] | None
    terms: Collection[str] | None
    terms_file: str | os.PathLike[str] | None
    terms_column: str
    ignore_case: bool
    translation_pair: Sequence[Script] | None
    field: str | None
    eq: object
    ne: object
    gt: float | str | None
    ge: float | str | None
    lt: float | str | None
    le: float | str | None
    is_in: Collection[object] | None
    not_in: Collection[object] | None


@transform(FilterOptions, "records", "documents")
def filter(source: Stage, fn: Callable[[Record], Any] | str | None = None, **rules: Unpack[_Keywords]) -> Stage:
    """Keep the records for which the pure function `fn` is true, and that pass every rule.

    Rules look at the text in `column`, or compare a `field`. Each rule counts its own drops. With `batched=True`, `fn`
    gets a dict of lists and gives a list of verdicts. After tokenizing, the rules are `min_tokens` and `max_tokens`.

        sd.source("corpus/").filter(min_chars=200, field="score", ge=3).tokenize("gpt2").filter(min_tokens=64)
    """
    return filtered(source, FilterOptions.checked("filter", {"fn": fn, **rules}))


def filtered(source: Stage, options: FilterOptions) -> Stage:
    if source.kind == "documents":
        if options.has_rules or options.fn:
            raise ConfigError(f"filter cannot follow tokenizing, but for min_tokens and max_tokens. {ORDER_OF_STAGES}")
        return TokenFilter(source, options.min_tokens, options.max_tokens)
    if options.counts_tokens:
        raise ConfigError("filter: min_tokens and max_tokens need tokens. Put that filter after tokenize or chat.")
    if options.has_rules:
        source = Filter(source, options, Terms(options) if options.terms or options.terms_file else None)
    if options.fn is None:
        return source
    return BatchedKeep(source, options.fn, options.batch_size) if options.batched else Keep(source, options.fn)


class Terms:
    """Finds whether any of many terms occurs, in one pass over the text."""

    def __init__(self, options: FilterOptions) -> None:
        self._ignore_case = options.ignore_case
        terms = [*(options.terms or ()), *(_read_terms(options) if options.terms_file else ())]
        self._automaton = ahocorasick.Automaton(ahocorasick.STORE_LENGTH)
        for term in terms:
            self._automaton.add_word(self._folded(term))
        self._automaton.make_automaton()
        self.digest = f"{len(set(terms))}, {xxhash.xxh32_hexdigest(ascii(sorted(set(terms))).encode())}"

    def _folded(self, text: str) -> str:
        if not self._ignore_case:
            return text
        return text.encode(errors="surrogatepass").translate(_FOLD_ASCII).decode(errors="surrogatepass")

    def occur_in(self, text: str) -> bool:
        return next(self._automaton.iter(self._folded(text)), None) is not None


def _read_terms(options: FilterOptions) -> list[str]:
    terms = []
    for item in read_items(options.terms_file):
        record = item.record
        column = next((c for c in (options.terms_column, BARE_VALUE, "text") if c in record), options.terms_column)
        if not isinstance(record.get(column), str):
            raise ConfigError(f"{item.locate()}: {missing_column(column, record, 'Set terms_column to a text one.')}")
        terms.append(record[column].strip())
    if not any(terms):
        raise ConfigError(f"{options.terms_file} holds no terms. Write one on each line.")
    return [term for term in terms if term]


def _each(passes: Callable[[str], Any], texts: list[str]) -> NDArray[np.bool_]:
    return np.array([bool(passes(text)) for text in texts], dtype=bool)


@dataclass(frozen=True, eq=False)
class Filter(PerItem[Records, Records]):
    name = "filter"
    filters_records = True

    options: FilterOptions
    terms: Terms | None

    def settings(self) -> dict[str, Any]:
        settings = self.options.changed(leave_out={*_NOT_FOR_RULES, "terms", "terms_file", "terms_column"})
        nulls = {name: None for name, value in self.options.comparisons.items() if value is None}
        patterns = {"regex": self.options.regex, "not_regex": self.options.not_regex}
        flags = {f"{name}_flags": int(p.flags) for name, p in patterns.items() if p and p.flags != re.UNICODE}
        return settings | nulls | flags | ({"terms": self.terms.digest} if self.terms else {})

    def columns_needed(self, later: frozenset[str] | None) -> frozenset[str] | None:
        field = self.options.field
        fields = field_columns(field) if field else ()
        return with_column(later, *fields, *([self.options.column] if any(self._text_rules()) else []))

    def _text_rules(self) -> Iterator[tuple[str, Callable[[list[str]], NDArray[np.bool_]]]]:
        if (least := self.options.min_chars) is not None:
            yield "min_chars", lambda texts: np.fromiter(map(len, texts), np.int64, len(texts)) >= least
        if (most := self.options.max_chars) is not None:
            yield "max_chars", lambda texts: np.fromiter(map(len, texts), np.int64, len(texts)) <= most
        for reason, passes in self._rules_for_one_text():
            yield reason, partial(_each, passes)
        if (times := self.options.max_repeats) is not None:
            yield "max_repeats", lambda texts: ~repeating(texts, times)

    def _rules_for_one_text(self) -> Iterator[tuple[str, Callable[[str], Any]]]:
        rules, script = self.options, self.options.script or ""
        if (least_share := rules.min_script_ratio) is not None:
            yield "min_script_ratio", lambda text: share_of_script(text, script) >= least_share
        if (most_share := rules.max_script_ratio) is not None:
            yield "max_script_ratio", lambda text: share_of_script(text, script) <= most_share
        if rules.regex is not None:
            yield "regex", rules.regex.search
        if (refused := rules.not_regex) is not None:
            yield "not_regex", lambda text: not refused.search(text)
        if self.terms is not None:
            yield "terms", self.terms.occur_in
        if rules.translation_pair is not None:
            yield "translation_pair", translation_pattern(*rules.translation_pair).search

    def apply(self, chunk: Records, scope: Scope) -> Records:
        for name, wanted in self.options.comparisons.items():
            outcomes = [self._compare(record, name, wanted) for record in chunk.records]
            for tag, outcome in zip(chunk.tags, outcomes, strict=True):
                if isinstance(outcome, str):
                    scope.reject(tag, "not_comparable", outcome)
            scope.drop(chunk.tags[[outcome is False for outcome in outcomes]], f"{self.options.field}:{name}")
            chunk = chunk.pick(np.flatnonzero([outcome is True for outcome in outcomes]))
        for reason, passes in self._text_rules():
            chunk, texts = texts_of(chunk, self.options.column, scope)
            if not (kept := passes(texts)).all():
                scope.drop(chunk.tags[~kept], reason)
                chunk = chunk.pick(np.flatnonzero(kept))
        return chunk

    def _compare(self, record: Record, name: str, wanted: Any) -> bool | str:
        """Whether the record passes, or why it cannot be compared."""
        field = self.options.field or ""
        try:
            value = field_of(record, field, "Correct the filter's field.")
        except NoSuchFieldError as error:
            return str(error)
        example = next(iter(wanted), None) if name in {"is_in", "not_in"} else wanted
        if isinstance(value, str) and type(example) in {int, float}:  # numbers in CSV are text, and a null is blank
            with suppress(ValueError):
                value = int(value) if value.lstrip("-").isdecimal() else float(value) if value.strip() else None
        elif isinstance(value, date) and isinstance(example, str):  # dates in Parquet are not
            value = value.isoformat()
        if value is None and name in {"gt", "ge", "lt", "le"}:
            return False
        try:
            return bool(_COMPARISONS[name](value, wanted))
        except TypeError:
            return f"its '{field}' is {value!r:.60}, which cannot be compared with {wanted!r}. Mend it or the rule."


@dataclass(frozen=True, eq=False)
class TokenFilter(PerItem[Documents, Documents]):
    name = "filter"
    filters_records = True

    least: int | None
    most: int | None

    @property
    def counts_tokens(self) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        return {name: n for name, n in (("min_tokens", self.least), ("max_tokens", self.most)) if n is not None}

    def apply(self, chunk: Documents, scope: Scope) -> Documents:
        lengths = self.collator.lengths(chunk)
        short, long = lengths < (self.least or 0), lengths > (np.inf if self.most is None else self.most)
        scope.drop(chunk.tags[short], "min_tokens")
        scope.drop(chunk.tags[long], "max_tokens")
        return chunk.pick(np.flatnonzero(~(short | long))) if short.any() or long.any() else chunk
