"""Data made from the corpus. Each function fills the folder `out`."""

import random
import string
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs.corpus import Corpus, kept_texts, records, write_jsonl, write_layouts

TURNS = 4
TOOLS = ("check_bill", "create_ticket", "find_store", "get_customer", "track_order")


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


def dealt(out: Path, corpus: Corpus, files: int) -> None:
    texts = list(corpus.texts())
    for number in range(files):
        write_jsonl(out / f"jsonl/all/{number:03}.jsonl", ({"text": text} for text in texts[number::files]))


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
    """A document becomes two short questions and two longer answers."""
    seen: set[str] = set()
    for file in corpus.files():
        rows = []
        for text in kept_texts(file):
            edges = [len(text) * tenths // 10 for tenths in (0, 1, 5, 6, 10)]
            turns = [text[edges[turn] : edges[turn + 1]].strip() for turn in range(TURNS)]
            if all(turns) and len(set(turns) - seen) == TURNS:
                seen.update(turns)
                roles = cycle(("user", "assistant"))
                rows.append({"messages": [{"role": next(roles), "content": turn} for turn in turns]})
        write_jsonl(out / "jsonl" / file.parent.name / file.name, rows)


def encoded(file: Path, tokenizer: Any, separator: int) -> list[np.ndarray]:
    """The documents of a file by gigatoken, each with its separator."""
    layout = tokenizer.encode_batch(kept_texts(file), parallel=False).layout
    ids, ends = np.asarray(layout.content.data).astype(np.uint16), np.asarray(layout.offsets.data)[1:]
    return np.split(np.insert(ids, ends, separator), ends + np.arange(1, len(ends) + 1))[:-1]


def token_shards(out: Path, corpus: Corpus, tokenizer: Path, separator: int) -> None:
    import gigatoken

    instance = gigatoken.Tokenizer(tokenizer / "tokenizer.json")
    for file in corpus.files():
        np.save(out / f"{file.parent.name}-{file.stem}.npy", np.concatenate(encoded(file, instance, separator)))


def tool_calls(out: Path, corpus: Corpus, count: int) -> None:
    """A million of these repeat the corpus, which flatters nobody: SentencePiece keeps no word cache."""
    texts = cycle(" ".join(text.split()) or "empty" for text in snippets(corpus, 150))

    def conversation(number: int) -> dict[str, Any]:
        tool = {"name": TOOLS[number % len(TOOLS)], "arguments": {"id": number}}
        history: list[Any] = [{"role": role, "content": next(texts)} for role in ("user", "assistant", "user")]
        if number % 3 == 0:
            history += [{"role": "tool_call", "content": tool}, {"role": "tool_response", "content": {"ok": True}}]
        decision = {"decision": "tool_call", "tool": tool} if number % 2 else {"decision": "direct_answer", "tool": {}}
        return {"tools": [], "history": history, **decision, "slots": {}, "content": ""}

    write_jsonl(out / "conversations.jsonl", map(conversation, range(count)))
