"""Data made from the corpus. Each function fills the folder `out`."""

import random
import shutil
import string
from collections.abc import Iterator
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import Any

from benchmarks.inputs.corpus import SUFFIXES, Corpus, kept_texts, records, write_jsonl, write_layouts
from benchmarks.settings import RECORD_CHARS

CHAT_CHARS = 400, 4000


def thinned(out: Path, corpus: Corpus, every: int) -> None:
    for file in corpus.files():
        write_layouts(out, file.parent.name, file.stem, list(islice(records(file), 0, None, every)))


def with_new_words(out: Path, corpus: Corpus, copies: int) -> None:
    """Each copy has its letters swapped in another way, so none of its Latin words is in a word cache."""
    letters = string.ascii_lowercase
    for copy in range(copies):
        swapped = "".join(random.Random(copy).sample(letters, len(letters)))
        table = bytes.maketrans((letters + letters.upper()).encode(), (swapped + swapped.upper()).encode())
        for file in corpus.files():
            texts = (record["text"].encode().translate(table).decode() for record in records(file))
            rows = ({"text": f"{copy} {text}"} for text in texts)  # the number parts copies with no Latin letter
            write_jsonl(out / "jsonl" / file.parent.name / f"{copy}-{file.name}", rows)


def repeated(out: Path, corpus: Corpus, copies: int) -> None:
    """The files again and again under other names, as hard links to one copy."""
    for file in chain.from_iterable(corpus.files(layout=layout) for layout in SUFFIXES):
        folder = out / file.parent.relative_to(corpus.root)
        folder.mkdir(parents=True, exist_ok=True)
        first = shutil.copy(file, folder / f"00-{file.name}")
        for copy in range(1, copies):
            (folder / f"{copy:02}-{file.name}").hardlink_to(first)


def short_records(out: Path, corpus: Corpus) -> None:
    for file in corpus.files():
        texts = (piece for record in records(file) for piece in _pieces(record["text"], RECORD_CHARS))
        write_jsonl(out / "jsonl" / file.parent.name / file.name, ({"text": text} for text in texts))


def _pieces(text: str, chars: int) -> Iterator[str]:
    """Cut at a space, or every record would end in half a word, which is in no word cache."""
    start = 0
    while start < len(text):
        stop = text.find(" ", start + chars, start + 2 * chars)
        stop = start + chars if stop < 0 else stop
        yield text[start:stop]
        start = stop + 1


def snippets(corpus: Corpus, chars: int) -> Iterator[str]:
    for text in corpus.texts():
        yield from (text[start : start + chars] for start in range(0, len(text) - chars + 1, chars))


def small_files(out: Path, corpus: Corpus, files: int) -> None:
    for number, text in enumerate(islice(cycle(snippets(corpus, 500)), files)):
        write_jsonl(out / f"{number // 1000:03}/{number:06}.jsonl", [{"text": text}])


def text_items(out: Path, corpus: Corpus, items: int) -> None:
    write_jsonl(out / "items.jsonl", ({"text": text} for text in islice(cycle(snippets(corpus, 200)), items)))


def token_items(out: Path, items: int, length: int) -> None:
    write_jsonl(out / "items.jsonl", ({"tokens": list(range(first, first + length))} for first in range(items)))


def conversations(out: Path, corpus: Corpus) -> None:
    for file in corpus.files():
        write_jsonl(out / "jsonl" / file.parent.name / file.name, filter(None, map(_conversation, kept_texts(file))))


def uneven_chats(out: Path, corpus: Corpus, count: int) -> None:
    """One file: four fifths short chats, and then long ones."""
    short, long = (filter(None, map(_conversation, cycle(snippets(corpus, chars)))) for chars in CHAT_CHARS)
    write_jsonl(out / "chats.jsonl", chain(islice(short, count - count // 5), islice(long, count // 5)))


def _conversation(text: str) -> dict[str, Any] | None:
    """A text becomes two short questions and two longer answers."""
    edges = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
    turns = [text[start:stop].strip() for start, stop in pairwise(edges)]
    messages = [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]
    return {"messages": messages} if all(turns) else None
