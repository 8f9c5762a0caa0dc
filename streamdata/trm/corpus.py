"""The sentences that a tokenizer is trained on: a seeded sample of bounded size, taken in one pass."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from streamdata.core.chunks import Record
from streamdata.core.cursor import Cursor
from streamdata.core.keyed import draw, make_key
from streamdata.core.ragged import offsets_of
from streamdata.pipeline import Pipeline
from streamdata.sources.formats.shaping import missing_column
from streamdata.support.errors import ConfigError, DataError
from streamdata.tokenization.chat.tool_conversations import BadExampleError, parts_of

SENTENCE_CHARS = 1000  # at four bytes each, still below the length at which SentencePiece leaves a sentence out
SAMPLE_CHARS = 50_000_000


class Sample:
    """The sentences with the lowest lots that fit both limits. How they arrive in chunks changes nothing."""

    def __init__(self, max_sentences: int) -> None:
        self.seen = 0
        self._max_sentences = max_sentences
        self._lots: list[int] = []
        self._sentences: list[str] = []
        self._chars = 0
        self._bar = 1 << 64  # the lowest lot that did not fit

    def add(self, sentences: list[str]) -> None:
        lots = draw(make_key("tokenizer sample"), self.seen + np.arange(len(sentences)))
        self.seen += len(sentences)
        for lot, sentence in zip(lots.tolist(), sentences, strict=True):
            if lot < self._bar:
                self._lots.append(lot)
                self._sentences.append(sentence)
                self._chars += len(sentence)
        if len(self._lots) > 1.5 * self._max_sentences or self._chars > 1.5 * SAMPLE_CHARS:
            self._prune()

    def sentences(self) -> list[str]:
        self._prune()
        return self._sentences

    def _prune(self) -> None:
        order = np.argsort(np.array(self._lots, dtype=np.uint64)).tolist()
        chars = offsets_of([len(self._sentences[i]) for i in order])
        fitting = min(self._max_sentences, int(np.searchsorted(chars, SAMPLE_CHARS, side="right")) - 1)
        if fitting < len(order):
            self._bar = self._lots[order[fitting]]
        self._lots = [self._lots[i] for i in order[:fitting]]
        self._sentences = [self._sentences[i] for i in order[:fitting]]
        self._chars = int(chars[fitting])


def sample_of(data: Any, column: str, max_sentences: int) -> Sample:
    pipeline = data if isinstance(data, Pipeline) else Pipeline._from_source(data, {})
    if pipeline._run.root.kind != "records":
        raise ConfigError(
            "train_tokenizer needs text, and this stream is tokenized. Give the stream before that stage."
        )
    run = pipeline._run.of_tree(pipeline._run.root)  # one pass over all of it, whatever steps and shard say
    run.prepare()
    sample = Sample(max_sentences)
    with closing(Cursor(run.program.root, run.lane(0))) as cursor:
        while (chunk := cursor.next()) is not None:
            sentences: list[str] = []
            for tag, record in zip(chunk.tags, chunk.records, strict=True):
                try:
                    sentences += [sentence for text in _texts(record, column) for sentence in _sentences(text)]
                except BadExampleError as error:
                    cursor.scope.reject(tag, error.reason, str(error))
            sample.add(sentences)
    if not sample.seen:
        raise DataError("train_tokenizer: the data holds no text. Check its files and filters.")
    return sample


def _texts(record: Record, column: str) -> list[str]:
    text = record.get(column)
    if isinstance(text, str):
        return [text]
    if column == "text" and "history" in record:
        return parts_of(record["history"])[1::2]
    if column not in record:
        raise BadExampleError(missing_column(column, record, "Name the right one with column=."), "missing_column")
    raise BadExampleError(f"its '{column}' is {text!r:.60}, not text. Mend it, or filter it out.", "not_text")


def _sentences(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        start = 0
        while len(line) - start > SENTENCE_CHARS:
            space = line.rfind(" ", start + 1, start + SENTENCE_CHARS)
            stop = space if space > 0 else start + SENTENCE_CHARS
            yield line[start:stop]
            start = stop + (space > 0)
        if line[start:].strip():
            yield line[start:]
