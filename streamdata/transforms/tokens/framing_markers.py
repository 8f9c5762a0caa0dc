"""Tells markers that open or close every text from those that a text only mentions.

A text that begins or ends with one raises the question, and the first texts of its file answer it. So the answer is
the same however the records fall into chunks, lanes and workers.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from streamdata.core.chunks import TAG, Records
from streamdata.core.cursor import Cursor, Scope
from streamdata.core.lane import Lane
from streamdata.core.stage import Anchor, Kind, Output, Stage
from streamdata.sources.formats.base import Need, UnreadableError, stands
from streamdata.sources.formats.shaping import shape
from streamdata.sources.source import Source
from streamdata.support.errors import DataError
from streamdata.tokenization.base import Tokenizer, stems_of

_SAMPLE_RECORDS = 256
_FEWEST_RECORDS = 16  # a shorter file is judged together with those that follow it
_EDGE_CHARACTERS = 256
_STAGES_THAT_WRITE_TEXT = {"map", "flat_map", "format"}
_PLAIN_TEXT = re.compile(r"\.te?xt(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class FramingMarkers:
    markers: tuple[str, ...]  # every string that would be spelled out
    separators: tuple[str, ...]  # those among them that part documents
    _verdicts: dict[tuple[int, str], str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: Tokenizer, *markers: tuple[int, ...]) -> "FramingMarkers":
        parting = {tokenizer.eos_id, tokenizer.bos_id, *(ids[0] for ids in markers if len(ids) == 1)}
        separators = tuple(text for text, token_id in tokenizer.added.items() if token_id in parting and text.strip())
        return cls(tuple(dict.fromkeys(filter(str.strip, [*separators, *tokenizer.special]))), separators)

    def refuse(self, texts: list[str], chunk: Records, column: str, stages: Stage, scope: Scope) -> None:
        """Raises if one of these texts, which `stages` gave, holds a marker that was put there as a marker."""
        for initial, stem in self._stems.items():
            for position in [i for i, text in enumerate(texts) if initial in text and stem in text]:
                text = texts[position]
                suspect = self._at_edges(text) or any(map(text.__contains__, self.separators))
                if suspect and (verdict := self._verdict(stages, column, chunk.tags[position], scope)):
                    raise DataError(f"{scope.locate(chunk.tags[position])}: {verdict}")

    @cached_property
    def _stems(self) -> dict[str, str]:
        return stems_of(self.markers)

    def _at_edges(self, text: str) -> list[tuple[str, str]]:
        start, end = text[:_EDGE_CHARACTERS].lstrip(), text[-_EDGE_CHARACTERS:].rstrip()
        if not (start.startswith(self.markers) or end.endswith(self.markers)):
            return []
        opening = [("begin", marker) for marker in self.markers if start.startswith(marker)]
        return [("end", marker) for marker in self.markers if end.endswith(marker)] + opening

    def _verdict(self, stages: Stage, column: str, tag: np.void, scope: Scope) -> str | None:
        source: Any = scope.lane.origins[int(tag["source"])]
        shown = source.location.catalog.show(int(tag["file"]))
        if (key := (int(tag["source"]), shown)) not in self._verdicts:
            texts = _first_texts(stages, source, column, tag, scope)
            plain = source.options.format == "text" or _PLAIN_TEXT.search(shown) is not None
            self._verdicts[key] = (self._parting(texts) if plain else None) or self._framing(texts)
        return self._verdicts[key]

    def _framing(self, texts: list[str]) -> str | None:
        """Most will do, as a text that was cut short has lost its end."""
        for (side, marker), times in Counter(edge for text in texts for edge in self._at_edges(text)).most_common(1):
            if times > max(1, len(texts) / 2):
                return (
                    f"the texts {side} with {marker}, which would be trained as ordinary characters. Set tokenize's "
                    "parse_special to true to make it that token, or to false to keep it as text."
                )
        return None

    def _parting(self, texts: list[str]) -> str | None:
        lines = [line.strip() for text in texts for line in text.splitlines()]
        for marker in self.separators:
            if sum(line.startswith(marker) or line.endswith(marker) for line in lines) > 1:
                return (
                    f"{marker} parts this file's documents, and would be trained as ordinary characters. To read them "
                    f"as documents, set the source's separator to {marker!r}. Or set tokenize's parse_special to true "
                    "to make it that token, or to false to keep it as text."
                )
        return None


@dataclass(frozen=True, eq=False)
class _Sample(Stage[Records, None]):
    name = "first_records"

    records: Records

    @property
    def kind(self) -> Kind:
        return "records"

    def run(self, scope: Scope, state: None) -> Output[None, Records]:
        yield Anchor(None)
        yield self.records


def _first_texts(stages: Stage, source: Source, column: str, tag: np.void, scope: Scope) -> list[str]:
    """Those of the file that `tag` is of, as they are when they reach `tokenize`."""
    files, records = len(source.location.catalog.sizes), list[Any]()
    for step in range(min(files, _FEWEST_RECORDS)):
        if len(records) < _FEWEST_RECORDS:
            with suppress(UnreadableError):  # for the file's own reader to report
                records.extend(islice(_records_of(source, (int(tag["file"]) + step) % files), _SAMPLE_RECORDS))
    tags = np.zeros(len(records), dtype=TAG)
    for name in ("source", "file", "unit", "place"):
        tags[name] = tag[name]
    tags["index"] = np.arange(len(records))
    sample = _text_stages(stages, source.number, _Sample(Records(tags, records)))
    texts: list[Any] = []
    with suppress(DataError), closing(Cursor(sample, Lane(seed=0, origins=scope.lane.origins))) as cursor:
        while (chunk := cursor.next()) is not None:
            texts += [record.get(column) for record in chunk.records]
    return [text for text in texts if isinstance(text, str) and text.strip()]


def _records_of(source: Source, file: int) -> Iterator[Any]:
    data_file = source.location.catalog.open(file)
    for unit in np.flatnonzero(data_file.weights).tolist():
        for parcel in shape(data_file, unit, Need(), source.location.reading):
            if count := min(len(parcel.starts), _SAMPLE_RECORDS):
                records, faults = parcel.decode(np.arange(count))
                yield from (record for position, record in enumerate(records) if stands(faults.get(position)))


def _text_stages(stage: Stage, source_number: int, sample: Stage, *, guarded: bool = False) -> Stage:
    """The stages on the way from that source which can change a text, with `sample` in the source's place.

    A filter stays only where such a stage follows, which may not be able to take what the filter drops.
    """
    kept = stage.name in _STAGES_THAT_WRITE_TEXT or (guarded and stage.name == "filter")
    for inner in stage.inputs.values():
        if any(isinstance(leaf, Source) and leaf.number == source_number for leaf in inner.walk()):
            below = _text_stages(inner, source_number, sample, guarded=guarded or kept)
            return stage.with_inputs(below) if kept else below
    return sample
