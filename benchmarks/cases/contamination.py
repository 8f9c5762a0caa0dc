"""`decontaminate` against datatrove's n-gram filter: one core each, the same items, and the same English records."""

import os
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import numpy as np
import xxhash

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.inputs.corpus import Corpus, records, write_jsonl
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.settings import KOREAN, Figures

ITEMS, RECORDS, N = 100_000, 2000, 13
WORDS, SHORT_WORDS, SHORT_SHARE = (20, 80), (6, 12), 0.05
TIMEOUT_S = 600


def _write_texts(out: Path, corpus: Corpus, items: int, scanned: int) -> None:
    """The items are cut from other records than those that are scanned, so they share only what such texts share."""
    rng = random.Random(0)
    texts = [text for source in corpus.sources if source != KOREAN for text in corpus.texts(source)]
    rng.shuffle(texts)
    write_jsonl(out / "records.jsonl", ({"id": number, "text": text} for number, text in enumerate(texts[:scanned])))

    def excerpt() -> str:
        words, length = (
            rng.choice(texts_left).split(),
            rng.randint(*SHORT_WORDS if rng.random() < SHORT_SHARE else WORDS),
        )
        start = rng.randint(0, max(0, len(words) - length))
        return " ".join(words[start : start + length])

    texts_left = texts[scanned:]
    write_jsonl(out / "items.jsonl", ({"text": excerpt()} for _ in range(items)))


def _write_index(out: Path, texts: Path) -> None:
    """What datatrove's indexer writes. That class cannot be made without lighteval, which only fetches benchmarks."""
    from datatrove.utils.text import ngrams, simplify_text

    peer = _peer(out)
    words = (peer.tokenizer.word_tokenize(simplify_text(item["text"])) for item in records(texts / "items.jsonl"))
    hashes = {peer.hash_func(" ".join(ngram)) for own in words for ngram in ngrams(own, N)}
    np.array(list(hashes), dtype=peer.config.hash_config.np_descr).tofile(out / "items.index.hashes")


def _peer(index: Path) -> Any:
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter

    peer = NGramsDecontFilter(str(index), NGramsDecontConfig(n_grams=N))
    peer.hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())  # its own gives xxhash 4 a str, which fails
    return peer


def inputs(bench: Bench) -> tuple[Path, Path]:
    texts = bench.made("contamination", _write_texts, bench.corpus, bench.scaled(ITEMS), bench.scaled(RECORDS))
    return texts, bench.made("contamination-index", _write_index, texts)


def _measured(build: Callable[[], Callable[[], set[int]]]) -> Figures:
    """`build` loads the index, and gives a function that reads the records and returns those that it keeps."""

    def run() -> Figures:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        began = perf_counter()
        scan = build()
        started, cpu = perf_counter(), process_time()
        kept = scan()
        return {
            "kept": kept,
            "total_s": perf_counter() - started,
            "cpu_s": process_time() - cpu,
            "setup_s": started - began,
        }

    return with_memory(run, TIMEOUT_S)


def _ours(folder: Path, **options: Any) -> Callable[[], set[int]]:
    stream = sd.source(folder / "records.jsonl").decontaminate(folder / "items.jsonl", n=N, **options)
    return lambda: {record["id"] for record in stream}


def _theirs(folder: Path, index: Path) -> Callable[[], set[int]]:
    from datatrove.data import Document

    peer = _peer(index)
    peer.load_index_hashes()
    peer.filter(Document("This loads spaCy.", "0"))
    file = folder / "records.jsonl"
    return lambda: {one["id"] for one in records(file) if peer.filter(Document(one["text"], str(one["id"]))) is True}


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+([.,]\d+)?", "0", text)


def _without_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", _without_numbers(text)) if not unicodedata.combining(c))


def _kinds(texts: Path, ours: set[int], theirs: set[int]) -> dict[str, int]:
    """Each record with two verdicts goes under the first of datatrove's rules that makes us agree with it."""
    kinds: Counter[str] = Counter()
    left = ours ^ theirs

    def count(kind: str, settled: set[int]) -> None:
        kinds.update(f"only {'datatrove' if one in ours else 'streamdata'} drops: {kind}" for one in settled)
        left.difference_update(settled)

    for kind, change in (("short item", str), ("numbers", _without_numbers), ("accents", _without_accents)):
        with TemporaryDirectory() as folder:
            for name in ("records.jsonl", "items.jsonl"):
                write_jsonl(Path(folder, name), (one | {"text": change(one["text"])} for one in records(texts / name)))
            count(kind, left - (_ours(Path(folder), min_words=N)() ^ theirs))
    count("what a word is", set(left))
    return dict(kinds)


def against_datatrove(made: tuple[Path, Path], _: Bench) -> Figures:
    """Rates are in bytes of JSONL a second. Our set-up builds the index; datatrove's only loads it."""
    texts, index = made
    ours, theirs = _measured(lambda: _ours(texts)), _measured(lambda: _theirs(texts, index))
    kept, kept_by_peer = ours.pop("kept"), theirs.pop("kept")
    size, total = (texts / "records.jsonl").stat().st_size, sum(1 for _ in records(texts / "records.jsonl"))
    return {
        **ours,
        **{f"datatrove_{key}": value for key, value in theirs.items()},
        "rate": size / ours["total_s"],
        "datatrove_rate": size / theirs["total_s"],
        "records": total,
        "both_drop": total - len(kept | kept_by_peer),
        "differences": isolated(lambda: _kinds(texts, kept, kept_by_peer), TIMEOUT_S),
    }
