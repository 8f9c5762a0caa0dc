import csv
import json
import pickle
import random
import re
import unicodedata
from unittest.mock import patch

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import streamdata as sd
from streamdata.contamination.hashes import SpanHashes
from streamdata.contamination.words import Words
from tests.helpers.data import batch_rows, rows_of, write_jsonl
from tests.tokenization.helpers import source_of, with_stats

ITEM = "A ferry doesn't leave the well-known pier at 9 unless the café's owner has counted all twelve crates twice"
OTHER = "Which of these seven rivers freezes first when the north wind blows for three days and nights?"


def dropped(folder, items, texts, **options):
    """For each text, whether it is dropped."""
    benchmark = write_jsonl(folder / "bench.jsonl", [{"question": item} for item in items])
    source = source_of(folder, [{"text": text, "number": number} for number, text in enumerate(texts)])
    records, stats = with_stats(source.decontaminate(benchmark, columns=["question"], **options))
    kept = {record["number"] for record in records}
    assert stats["drops"] == ({"decontaminate": len(texts) - len(kept)} if len(kept) < len(texts) else {})
    return [number not in kept for number in range(len(texts))]


def test_n_words_in_a_row_match_and_one_fewer_do_not(tmp_path):
    words = OTHER.split()
    texts = [f"so {' '.join(words[i : i + size])} then" for size in (13, 12) for i in range(len(words) - size + 1)]
    halves = [" ".join(words[:8]), " ".join(words[8:])]
    within_words = ["x" + " ".join(words[:13]), " ".join(words[:13]) + "x"]
    assert dropped(tmp_path, [OTHER], [*texts, *halves, *within_words, ""]) == [True] * 5 + [False] * 11


def test_case_punctuation_and_white_space_do_not_count(tmp_path):
    spellings = [
        ITEM.upper(),
        ITEM.replace(" ", ",\r\n\t"),
        ITEM.replace(" ", "\xa0").replace("'", "’").replace("-", "—"),
        ITEM.replace(" ", "_"),
        re.sub("['-]", "", ITEM),
        re.sub("['-]", " ", ITEM),
        ITEM.replace("unless", "un-\nless").replace("owner", "ow\xadner"),
        unicodedata.normalize("NFD", ITEM),
        "".join(chr(ord(c) + 0xFEE0) if c.isascii() and c.isalnum() else c for c in ITEM),
        f"🙂{ITEM}\U0001fae8",
    ]
    others = [ITEM.replace("9", "8"), ITEM.replace("é", "e").replace("ferry", "barge")]
    assert dropped(tmp_path, [ITEM], spellings + others) == [True] * len(spellings) + [False] * 2


@pytest.mark.parametrize(
    ("item", "same", "other"),
    [
        ("Die Straße führt am Fluß entlang", "DIE STRASSE FÜHRT AM FLUSS ENTLANG", "Die Straße fuhrt am Fluß entlang"),
        ("ο δρόμος πάει προς τους λόφους", "Ο ΔΡΌΜΟΣ ΠΆΕΙ ΠΡΟΣ ΤΟΥΣ ΛΌΦΟΥΣ", "ο δρόμος πάει προς τους"),
        ("ılık bir içecek için iki lira", "ILIK BİR İÇECEK İÇİN İKİ LİRA", "ılık bir içecek için üç lira"),
        ("강물은 밤새 조용히 바다로 흘러 간다", "강물은 밤새 조용히 바다로 흘러간다", "강물은 밤새 조용히 바다로"),
        ("नदी रात भर चुपचाप बहती रही", "नदी, रात भर चुपचाप बहती रही।", "नदी रात भर चुपचाप बहता रहा"),
        ("渡船每天早上九点离开码头，傍晚回来", "说船每天早上 九点离开码头傍晚就到", "说每天早上九点离开码头傍晚就到"),
        ("ふねはまいあさガラスをはこぶ", "あのふねはまいあさｶﾞﾗｽをはこんだ", "あのふねはまいあさカラスをはこぶ"),
        ("เรือออกจากท่าทุกเช้าตรู่", "เขาว่าเรือออกจากท่าทุกเช้าเลย", "เขาว่าเรือออกจากท่าเลย"),
    ],
)  # fmt: skip
def test_other_scripts(tmp_path, item, same, other):
    assert dropped(tmp_path, [item], [same, other]) == [True, False]


def test_a_short_item_matches_whole_down_to_the_least_length(tmp_path, caplog):
    items = ["Who rowed the last ferry?", "None of the above"]
    texts = ["Ask: who rowed the LAST ferry, then.", "who rowed the last", "none of the above"]
    assert dropped(tmp_path, items, texts) == [True, False, False]
    assert "1 of 2 items have fewer than 5 words" in caplog.text
    assert dropped(tmp_path, items, texts, min_words=4) == [True, False, True]


@pytest.mark.parametrize("colliding", [False, True])
@pytest.mark.parametrize("n", [1, 2, 5, 13])
def test_verdicts_equal_a_plain_search_even_if_all_hashes_collide(tmp_path, n, colliding):
    rng = random.Random(n)
    vocabulary = ["a", "b", "ab", "ba", "강물", "é", "q" * 40, *(f"w{i}" for i in range(300 // n**2))]
    items = [rng.choices(vocabulary, k=rng.randint(min(n, 3), 18)) for _ in range(8)]
    texts = [
        [
            *rng.choices(vocabulary, k=rng.randint(0, 3)),
            *rng.choice(items)[rng.randint(0, 9) :][: rng.randint(0, 2 * n)],
        ]
        for _ in range(80)
    ]
    phrases = {"".join(item[i : i + n]) for item in items for i in range(max(1, len(item) - n + 1))}
    expected = [any("".join(t[a:b]) in phrases for b in range(len(t) + 1) for a in range(b)) for t in texts]
    hashing = (lambda _, starts, stops: np.zeros(len(starts), np.uint64)) if colliding else SpanHashes.of
    with patch.object(SpanHashes, "of", hashing), patch("streamdata.contamination.index._WINDOW_WORDS", 7):
        found = dropped(tmp_path, map(" ".join, items), list(map(" ".join, texts)), n=n, min_words=3)
    assert found == expected
    assert 0 < sum(found) < len(found)


def test_every_code_point_is_read_as_it_was_under_unicode_14():
    points = [*range(0x3500), *range(0x9F00, 0xAD00), *range(0xD700, 0x20100), *range(0xE0000, 0xE0200), 0x10FFFF]
    words = Words.of(["".join(f"a{chr(point)}b" for point in points)])
    assert xxhash.xxh3_64_hexdigest(words.letters + words.starts.astype("<i8").tobytes()) == "9ad7da9b95db608d"
    # Unicode 15 decomposes the first, and Unicode 16 gives the second a lower case.
    assert Words.of(["\U0001e030\ua7cb"]).letters.decode() == "\U0001e030\ua7cb"


@pytest.mark.parametrize(
    "shape",
    [
        lambda a, b: {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]},
        lambda a, b: {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}], "text": "x"},
        lambda a, b: {"messages": json.dumps([{"role": "user", "content": f"{a}\n{b}"}])},
        lambda a, b: {"messages": [{"role": "user", "content": [{"type": "text", "text": f"{a} {b}"}]}]},
        lambda a, b: {"messages": [{"tool_calls": [{"name": "f", "arguments": json.dumps({"q": f"{a}\n{b}"})}]}]},
        lambda a, b: {"completion": b, "prompt": a},
        lambda a, b: {"prompt": "x", "chosen": "y", "rejected": f"{a} {b}"},
        lambda a, b: {"question": a, "chosen": b, "rejected": "y"},
        lambda a, b: {"riddle": f"{a} {b}", "chosen": "x", "rejected": "y"},
        lambda a, b: {"messages": [{"role": "user", "content": "x"}], "rejected_response": f"{a} {b}"},
        lambda a, b: {"chosen": json.dumps({"messages": [{"role": "user", "content": f"{a}\n{b}"}]})},
    ],
)
@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_conversations(tmp_path, shape, extension):
    benchmark = write_jsonl(tmp_path / "bench.jsonl", [{"question": OTHER}])
    records = [shape(OTHER[:42], OTHER[42:]), shape(OTHER[:42], "No idea.")]
    path = write_jsonl(tmp_path / f"chats.{extension}", records)
    if extension == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    assert list(sd.source(path).decontaminate(benchmark)) == records[1:]
    assert len(list(sd.source(path).decontaminate(benchmark).format("x").tokenize("bytes"))) == 1


def test_several_benchmarks_in_any_form_from_python_and_yaml(tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file).writerows([["problem", "note"], [ITEM, "this note is not a part of it"]])
    choices = ["the first of the boats", "the second"]
    (tmp_path / "b.json").write_text(json.dumps({"data": [{"q": OTHER, "choices": {"text": choices}}]}))
    texts = [ITEM, OTHER, " ".join(choices), "this note is not a part of it"]
    source = sd.source(write_jsonl(tmp_path / "web.jsonl", [{"text": text} for text in texts]))
    (tmp_path / "run.yaml").write_text(
        "sources: {web: {path: web.jsonl}}\n"
        "transforms:\n"
        "  - decontaminate:\n"
        "      file: [a.csv, {file: b.json, records: data, columns: [q, choices.text]}]\n"
        "      columns: problem\n"
        "      encoding: cp1252\n"
    )
    assert [record["text"] for record in sd.from_config(tmp_path / "run.yaml")] == texts[3:]
    table = datasets.DatasetDict({"test": datasets.Dataset.from_list([{"q": OTHER}])})
    assert len(list(source.decontaminate(table, split="test"))) == 3
    (tmp_path / "c.txt").write_text(f"{ITEM}\n{OTHER}\n")
    assert [record["text"] for record in source.decontaminate(tmp_path / "c.txt")] == texts[2:]


def test_it_pickles_and_a_state_knows_the_items_but_not_their_file(tmp_path):
    source = source_of(tmp_path, [{"text": text} for text in ("one", ITEM, "two " * 9, OTHER)])

    def stream(name, items, **options):
        benchmark = write_jsonl(tmp_path / name, [{"question": item} for item in items])
        return source.decontaminate(benchmark, **options).tokenize("bytes").pack(8)

    first = stream("a.jsonl", [ITEM])
    assert rows_of(pickle.loads(pickle.dumps(first))) == rows_of(first)
    next(iter(loader := first.loader(1)))
    moved = stream("b.jsonl", [ITEM.upper()]).loader(1)
    moved.load_state_dict(loader.state_dict())
    assert batch_rows(moved) == rows_of(first)[1:]
    for changed in (stream("a.jsonl", [OTHER]), stream("a.jsonl", [ITEM], n=12)):
        with pytest.raises(sd.StateError, match="decontaminate"):
            changed.loader(1).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"q": ITEM}, {"p": ITEM}], {"columns": ["q"]}, r"line 2: the record has no 'q'\. Its columns are: p\."),
        ([{"q": ITEM}], {"columns": ["q", "anser"]}, "No item of bench has 'anser'"),
        ([{"q": "Yes"}, {"q": 7}], {}, "no item has 5 words"),
        ([{"q": ITEM}], {"n": 0}, r"decontaminate\.n: "),
        ([{"q": ITEM}], {"format": "tokens"}, "must be text"),
        ([{"q": ITEM}], {"column": "body"}, r"line 1: the record has no 'body'.*column="),
    ],
)
def test_mistakes_are_named(tmp_path, items, options, message):
    benchmark = write_jsonl(tmp_path / "bench.jsonl", items)
    with pytest.raises(sd.StreamDataError, match=message):
        list(source_of(tmp_path, [{"text": "x"}]).decontaminate(benchmark, **options))
