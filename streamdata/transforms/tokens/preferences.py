"""`preferences`: a prompt with a chosen and a rejected completion, to the ids that TRL gives them."""

import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from pydantic import Field

from streamdata.core.chunks import IGNORED_LABEL, Documents, Record, Records, Tags, pick_tags
from streamdata.core.collator import Arrays, Collator
from streamdata.core.cursor import Scope
from streamdata.core.ragged import Ids, offsets_of
from streamdata.core.stage import Output, Stage
from streamdata.sources.formats.encodings import SURROGATE_ERRORS, mend_surrogates
from streamdata.support.errors import ConfigError, DataError
from streamdata.tokenization.chat.conversations import HISTORY_COLUMNS, conversation_of, with_history
from streamdata.tokenization.chat.encoder import ChatEncoder, Rendered
from streamdata.tokenization.chat.pairs import Pair, encode_texts, read_pair, with_both_sides
from streamdata.tokenization.chat.prompts import said_in
from streamdata.tokenization.chat.training_keys import UnreadKeyError
from streamdata.tokenization.chat.turns import AsWritten, Turn
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.registry import transform
from streamdata.transforms.tokens.chat import TEMPLATE_DATE, ChatOptions, each_rendered, encoder_for
from streamdata.transforms.tokens.column_rules import ColumnRules, IgnoreOptions
from streamdata.transforms.tokens.tokenize import Encode


def pair_documents(tags: Tags, pairs: list[Pair]) -> Documents:
    pieces = [ids for pair in pairs for ids in (pair.prompt, pair.chosen, pair.prompt, pair.rejected)]
    lengths = np.array(list(map(len, pieces)), dtype=np.int64).reshape(-1, 4)
    ids = np.concatenate([np.zeros(0, np.int32), *pieces])
    completes = np.repeat(np.tile([False, True], 2 * len(pairs)), lengths.ravel())
    tokens = {"input_ids": ids, "labels": np.where(completes, ids, IGNORED_LABEL)}
    return Documents(tags, offsets_of(lengths.sum(axis=1)), tokens, {"rejected_start": lengths[:, :2].sum(axis=1)})


@dataclass(frozen=True)
class PairCollator(Collator):
    """A document is the prompt and the chosen completion, then from `rejected_start` the prompt and the other."""

    packs = False

    def lengths(self, documents: Documents) -> np.ndarray:
        """Of the prompt with the longer completion."""
        middles = documents.values["rejected_start"]
        return np.asarray(np.maximum(middles, documents.lengths - middles))

    def item(self, document: Documents) -> Arrays:
        """As TRL's collator takes it."""
        ids, middle = document.tokens["input_ids"], int(document.values["rejected_start"][0])
        end = int(np.count_nonzero(document.tokens["labels"][:middle] == IGNORED_LABEL))
        return {"prompt_ids": ids[:end], "chosen_ids": ids[end:middle], "rejected_ids": ids[middle + end :]}

    def batch(self, documents: Documents, padding_id: int) -> Arrays:
        starts, stops = documents.offsets[:-1], documents.offsets[1:]
        middles = starts + documents.values["rejected_start"]
        owners = np.tile(np.arange(len(documents)), 2)
        batch = super().batch(documents.excerpts(owners, np.r_[starts, middles], np.r_[middles, stops]), padding_id)
        labels = batch.pop("labels")
        return batch | {"completion_mask": labels != IGNORED_LABEL}

    def blank(self, like: Documents, padding_id: int) -> Documents:
        """Two tokens a half, as a loss needs one to predict."""
        empty = np.zeros(0, np.int32)
        return pair_documents(like.tags[:1], [Pair(np.full(2, padding_id, np.int32), empty, empty)])


_Overflow = Literal["drop", "truncate", "error"]


class PreferencesOptions(IgnoreOptions):
    max_length: int | None = Field(None, ge=2, description="The most tokens in a prompt with either completion.")
    overflow: _Overflow | None = Field(None, description="What becomes of a longer pair. Default: drop, and warn.")
    as_turns: bool = Field(False, description="Put pairs of plain text through the chat template.")
    template: str | os.PathLike[str] | None = Field(None, description="As for chat.")
    variables: dict[str, Any] = Field({}, description="As for chat.")
    date: datetime.date = Field(TEMPLATE_DATE, description="As for chat.")
    parse_special: bool | None = Field(
        None, description="Turn special-token strings into their ids. Default: in plain text, but not in turns."
    )


@transform(PreferencesOptions, "records")
def preferences(
    source: Stage,
    tokenizer: Any,
    *,
    max_length: int | None = None,
    overflow: _Overflow | None = None,
    as_turns: bool = False,
    template: str | os.PathLike[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    date: datetime.date | str = TEMPLATE_DATE,
    parse_special: bool | None = None,
    ignore: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    accelerate: bool = True,
) -> Stage:
    """Turn `prompt`, `chosen` and `rejected`, as turns or text, into the pairs that `loader()` batches for DPO.

    Without a `prompt`, it is what the two share. A pair of more than `max_length` tokens is dropped, unless `overflow`
    is `"truncate"` or `"error"`. `as_turns=True` puts pairs of plain text through the chat template. The other
    arguments are as for `chat`.

        sd.source("pairs.jsonl").preferences("HuggingFaceTB/SmolLM2-135M-Instruct", max_length=1024)
    """
    checked = PreferencesOptions.from_call("preferences", locals())
    if checked.overflow and checked.max_length is None:
        raise ConfigError("preferences: overflow needs a max_length to go by. Give one, or remove overflow.")
    loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
    shared = {name: getattr(checked, name) for name in ("tokenizer", "template", "variables", "date", "ignore")}
    rules = ColumnRules.of(source, checked.ignore)
    try:
        encoder, digest = encoder_for(loaded, ChatOptions(**shared, parse_special=bool(checked.parse_special)))
    except ConfigError as error:
        if checked.template is not None or checked.as_turns:
            raise
        return Preferences(source, loaded, checked, str(error), "", rules)  # pairs of plain text need no template
    return Preferences(source, loaded, checked, encoder, digest, rules)


@dataclass(frozen=True, eq=False)
class Preferences(Encode):
    name = "preferences"

    options: PreferencesOptions
    encoder: ChatEncoder | str  # or why there is none
    template_digest: str
    rules: ColumnRules

    @property
    def collator(self) -> Collator:
        return PairCollator()

    def settings(self) -> dict[str, Any]:
        return self.options.as_settings(super().settings()) | {"template": self.template_digest}

    def run(self, scope: Scope, state: None) -> Output[None, Documents]:
        yield from super().run(scope, state)
        seen = {key.reason if key.what == "drop" else key.what for key in scope.counts}
        if scope.lane.count == 1 and "fitted" not in seen and seen & {"too_long", "answer_cut_off"}:
            raise DataError(f"Every pair was dropped: none fits {self.options.max_length} tokens. Raise max_length.")

    def encode(self, chunk: Records, scope: Scope) -> Documents:
        def warn(message: str) -> None:
            scope.lane.notices.warn(f"preferences: {message}")

        def render(record: Record, written: AsWritten) -> list[Any]:
            record = self.rules.admitted(with_both_sides(record, written))
            three: list[Any] = read_pair(record, written, as_turns=self.options.as_turns)
            plain = isinstance(three[0], str)
            turns = [Turn("user", three[1], {})] if plain else three[1].turns
            self.rules.refuse_lost_columns(record, turns, spread=record.get("prompt") is not None)
            if plain:
                self._refuse_what_needs_turns(record, turns, written)
                return three
            if isinstance(self.encoder, str):
                raise ConfigError(f"preferences: the pairs are conversations. {self.encoder}")
            return self.encoder.render_pair(three, warn)

        chunk, rendered = each_rendered(chunk, scope, render)
        try:
            pairs = self._encode(rendered)
        except SURROGATE_ERRORS:
            mended = [list(map(_mended, three)) for three in rendered]
            scope.repair(chunk.tags[[a != b for a, b in zip(rendered, mended, strict=True)]], "lone_surrogate")
            pairs = self._encode(mended)
        return self._fitted(chunk.tags, pairs, scope)

    def _refuse_what_needs_turns(self, record: Record, text: list[Turn], written: AsWritten) -> None:
        for column in ("system", "tools", "functions", *HISTORY_COLUMNS):
            if record.get(column) and column not in self.rules.exempt:
                beside = {column: record[column]}
                more = conversation_of(with_history(text, beside, written), beside, written)
                if more.tools or not said_in([turn.content for turn in more.turns[:-1]], text):
                    raise UnreadKeyError(
                        f"a pair of plain text has no place for its '{column}'. "
                        f'Set as_turns to write it, or ignore=["{column}"] to train without it.'
                    )

    def _encode(self, rendered: list[list[Any]]) -> list[Pair]:
        texts = [three for three in rendered if isinstance(three[0], str)]
        turns = [one for three in rendered for one in three if not isinstance(one, str)]
        of_texts = iter(encode_texts(self.tokenizer, texts, parse_special=self.options.parse_special is not False))
        of_turns: Iterator[Ids] = iter(())
        if turns and not isinstance(self.encoder, str):
            of_turns = map(self.encoder.encode(turns)[0].document, range(len(turns)))
        return [Pair.of(*(next(of_texts) if isinstance(three[0], str) else islice(of_turns, 3))) for three in rendered]

    def _fitted(self, tags: Tags, pairs: list[Pair], scope: Scope) -> Documents:
        limit, overflow, kept = self.options.max_length, self.options.overflow, []
        for i, pair in enumerate(pairs):
            if limit is None or pair.length <= limit:
                kept.append(i)
            elif overflow == "error":
                raise DataError(
                    f"{scope.locate(tags[i])}: its {pair.length} tokens are more than the max_length of {limit}. "
                    "Raise it, or set overflow to drop or truncate."
                )
            elif overflow == "truncate" and len(pair.prompt) < limit:
                kept.append(i)
                pairs[i] = pair.cut_to(limit)
                scope.repair(tags[i : i + 1], "truncated")
            else:
                scope.drop(tags[i : i + 1], "answer_cut_off" if overflow == "truncate" else "too_long")
                if overflow is None:
                    scope.lane.notices.warn(
                        f"Pairs longer than {limit} tokens are dropped; `streamdata stats` and loader.stats() count "
                        "them. Raise max_length, or set overflow to drop (no warning), truncate or error."
                    )
        tags = pick_tags(tags, np.array(kept, dtype=np.int64))
        scope.count_each(tags, "fitted")
        return pair_documents(tags, [pairs[i] for i in kept])


def _mended(one: str | Rendered) -> str | Rendered:
    return mend_surrogates(one) if isinstance(one, str) else one._replace(text=mend_surrogates(one.text))
