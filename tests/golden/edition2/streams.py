"""Streams that rely on each default of edition 2, and on each feature of version 2.0.0 that decides rows."""

import json
import os
from pathlib import Path

import streamdata as sd
from tests.golden.edition1 import streams as first
from tests.golden.edition1.streams import DATA, halves, rows, web, weighted
from tests.golden.test_golden import write_large

HERE = Path(__file__).parent


def with_length(batch):
    return {"length": [len(text) for text in batch["text"]]}


def sums(shard):
    for n in range(30):
        yield {"text": f"{shard} + {n} = {shard + n}"}


def read_backwards(file):
    for line in file:
        yield {"text": json.loads(line)["text"][::-1]}


def study(length):
    probes = {"type": "add-texts-from-file", "file": DATA / "probes.jsonl", "repetitions": 3}
    return rows(web().flat_map(halves).shuffle(), length).inject(probes)


def stored(name):
    return json.loads((HERE / "stored" / f"{name}.json").read_text())


def streams(large, bookmarks):
    """`large` is a file of several units."""
    steps = {"global_batch_size": 8, "lanes": 4}
    inner = weighted(by="tokens", max_passes={"a": 1.5})
    ramped = {"inner": {0: 1, 15: 4}, "other": 2}
    capped = sd.interleave({"inner": inner, "other": web("2.jsonl")}, weights=ramped, by="tokens", ramp=True)
    by_length = web().map(with_length, batched=True).multiply(by="length", factors={0: 0.5, 100: 1, 200: 2.5})
    scored = sd.source(DATA / "web/3.jsonl", attach={"q": HERE / "3.jsonl"}).filter(field="q.scores.0", ge=2)
    own = {
        "generator": sd.source(sums, shards=range(5), version="1"),
        "object": sd.source([{"text": f"entry {n}"} for n in range(50)], version="1"),
        "reader": sd.source(DATA / "web/[12].jsonl", reader=read_backwards),
    }
    mixed_own = sd.interleave(own, weights=dict.fromkeys(own, 1), by="documents").shuffle()
    uneven = sd.interleave({"a": web("4.jsonl").multiply(2), "b": web("3.jsonl")}).shuffle()
    kept = web().tokenize("bytes", keep=["text"], prefix=0).filter(min_tokens=60).pack(128, strategy="best_fit")
    earlier = {name: made for name, made in first.streams(large, bookmarks).items() if "study" not in name}
    return earlier | {
        "caps": lambda: rows(capped.shuffle(), 64).steps(num_tokens=10_000, **steps),
        "caps_continued": lambda: rows(capped.shuffle()).steps(10, **steps).continue_from(stored("caps")["state"]),
        "multiply_by": lambda: rows(by_length.shuffle()).steps(12, **steps),
        "attach": lambda: rows(scored.shuffle()).steps(8, **steps),
        "own_sources": lambda: rows(mixed_own, 32).steps(12, **steps),
        "uneven_epochs": lambda: rows(uneven).epochs(3, **steps),
        "keep": lambda: kept.steps(8, **steps),
        "study": lambda: study(96).steps(20, **steps),
        "study_continued": lambda: study(128).steps(10, **steps).continue_from(stored("study")["state"]),
        "study_continued_twice": lambda: study(96).epochs(1, **steps).continue_from(stored("study_continued")["state"]),
        "edition_1_continued": lambda: study(128).steps(10, **steps).continue_from(first.stored("holdout")["state"]),
    }


def bookmarked(folder, bookmarks):
    """Bookmarks go by the times of the files, so those are fixed."""
    os.utime(large := write_large(folder / "golden-large.jsonl"), (0, 0))
    packed, size = rows(sd.source(large).shuffle(2000), 8192), {"global_batch_size": 8, "lanes": 2}
    return {
        "steps": packed.steps(24, **size, bookmarks=bookmarks).with_edition(2),
        "epochs": packed.epochs(1, **size, bookmarks=bookmarks).with_edition(2),
    }
