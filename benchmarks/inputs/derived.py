"""Data made from the corpus. Each function fills the folder `out`."""

import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import Any

from benchmarks.inputs.corpus import LAYOUTS, Corpus, records, write_jsonl
from benchmarks.settings import MIN_CHARS, SHORT_RECORD_CHARS

Record = dict[str, Any]

SCORED_SPANS = 8


def repeated(out: Path, corpus: Corpus, copies: int) -> None:
    """The files again and again under other names, as hard links to one copy."""
    for file in chain.from_iterable(corpus.files(layout=layout) for layout in LAYOUTS):
        folder = out / file.parent.relative_to(corpus.root)
        folder.mkdir(parents=True, exist_ok=True)
        first = shutil.copy(file, folder / f"00-{file.name}")
        for copy in range(1, copies):
            (folder / f"{copy:02}-{file.name}").hardlink_to(first)


def _rewrite(out: Path, corpus: Corpus, change: Callable[[Record], Iterable[Record]]) -> None:
    for file in corpus.files():
        write_jsonl(out / file.relative_to(corpus.root), chain.from_iterable(map(change, records(file))))


def thinned(out: Path, corpus: Corpus, every: int) -> None:
    for file in corpus.files():
        write_jsonl(out / file.relative_to(corpus.root), islice(records(file), 0, None, every))


def short_records(out: Path, corpus: Corpus) -> None:
    _rewrite(out, corpus, _pieces)


def _pieces(record: Record) -> Iterator[Record]:
    """Cut at a space, or every record would end in half a word, which is in no word cache."""
    text, start = record["text"], 0
    while start < len(text):
        stop = text.find(" ", start + SHORT_RECORD_CHARS, start + 2 * SHORT_RECORD_CHARS)
        stop = start + SHORT_RECORD_CHARS if stop < 0 else stop
        yield {"text": text[start:stop]}
        start = stop + 1


def nested_records(out: Path, corpus: Corpus) -> None:
    _rewrite(out, corpus, _with_metadata)


def _with_metadata(record: Record) -> Iterator[Record]:
    """Made-up fields of the kinds that corpora of web pages have: where a page is from, and scores for its parts."""
    rng, length = random.Random(record["id"]), len(record["text"])
    site, crawl = f"site-{rng.randrange(10_000)}.example", f"crawl-{rng.randrange(100):02}"
    edges = [length * part // SCORED_SPANS for part in range(SCORED_SPANS + 1)]
    metadata = {
        "url": f"https://{site}/pages/{record['id']}.html",
        "fetched": f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}T{rng.randrange(24):02}:00:00Z",
        "archive": {"crawl": crawl, "file": f"{crawl}/{rng.getrandbits(128):032x}.warc.gz", "offset": length * 997},
        "headers": {"content_type": "text/html", "length": length, "digest": f"{rng.getrandbits(160):040x}"},
        "language": {"code": "en", "score": rng.random()},
        "topics": [f"topic-{rng.randrange(24)}" for _ in range(3)],
    }
    spans = [[start, stop, round(rng.random(), 5)] for start, stop in pairwise(edges)]
    yield record | {"source": site, "metadata": metadata, "attributes": {"quality": spans}}


def scores(out: Path, corpus: Corpus) -> None:
    """A line for each record, laid out as Dolma's attributes are."""

    def scored(record: Record) -> Iterator[Record]:
        span = [0, len(record["text"]), round(random.Random(record["id"]).random(), 5)]
        yield {"id": record["id"], "attributes": {"score": [span]}}

    _rewrite(out, corpus, scored)


def conversations(out: Path, corpus: Corpus) -> None:
    _rewrite(out, corpus, _conversation)


def _conversation(record: Record) -> Iterator[Record]:
    """A text becomes two short questions and two longer answers."""
    text = record["text"]
    edges = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
    turns = [text[start:stop].strip() for start, stop in pairwise(edges)]
    if len(text) >= MIN_CHARS and all(turns):
        yield {"messages": [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]}
