"""Streams that rely on each default of edition 1, as version 1.1.0 could describe them."""

import json
from pathlib import Path

import streamdata as sd

HERE = Path(__file__).parent
DATA = HERE.parent / "data"


def halves(record):
    """Each half of the text as a record of its own."""
    middle = len(record["text"]) // 2
    return [{"text": record["text"][:middle]}, {"text": record["text"][middle:]}]


def web(part=""):
    return sd.source(DATA / "web" / part)


def weighted(**options):
    inputs = {"a": web("4.jsonl"), "b": web("3.jsonl")}
    return sd.interleave(inputs, weights={"a": 1, "b": 4}, **{"by": "documents", **options})


def rows(stream, length=96):
    return stream.tokenize("bytes").pack(length)


def one_a_row(stream):
    return stream.tokenize("bytes").pad(64, overflow="truncate")


def chats(fraction=0.2):
    return sd.source(DATA / "chats.jsonl").holdout(fraction).chat(DATA / "tokenizer")


def prompts():
    return one_a_row(sd.source(HERE / "prompts.jsonl").holdout(0.3).format("{{ prompt }} {{ completion }}"))


def study(length):
    probes = {"type": "add-texts-from-file", "file": DATA / "probes.jsonl", "repetitions": 3}
    return rows(web().flat_map(halves).shuffle(), length).inject(probes)


def stored(name):
    return json.loads((HERE / "stored" / f"{name}.json").read_text())


def streams(large, bookmarks):
    """`large` is a file of several units."""
    nested = sd.interleave({"inner": weighted(by="tokens", until="all_exhausted"), "other": web("2.jsonl")})
    steps = {"global_batch_size": 8, "lanes": 4}
    return {
        "weighted_epochs": lambda: rows(weighted().shuffle()).epochs(3, **steps, bookmarks=bookmarks),
        "weighted_multiplied": lambda: rows(weighted().multiply(2.5)).steps(12, **steps),
        "weighted_nested": lambda: rows(nested.shuffle()).steps(20, **steps),
        "weighted_finite": lambda: rows(weighted().multiply(2)),
        "lane_phases": lambda: one_a_row(weighted().shuffle()).steps(12, global_batch_size=16, lanes=16),
        "shares": lambda: one_a_row(sd.source(large)).steps(12, **steps),
        "shuffle": lambda: rows(sd.source(large).shuffle(10_000), 16384).steps(20, **steps, bookmarks=bookmarks),
        "sample": lambda: rows(sd.source(large).sample(500), 1024).steps(15, **steps),
        "holdout": lambda: prompts().epochs(2, **steps),
        "validation": lambda: prompts().validation().epochs(1, **steps),
        "chat_pack": lambda: chats().pack(128).steps(10, **steps),
        "study": lambda: study(96).steps(20, **steps),
        "study_continued": lambda: study(128).steps(10, **steps).continue_from(stored("study")["state"]),
        "study_continued_twice": lambda: (
            study(96).epochs(1, **steps, bookmarks=bookmarks).continue_from(stored("study_continued")["state"])
        ),
    }
