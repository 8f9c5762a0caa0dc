import random
from collections import Counter

import pytest

import streamdata as sd
from tests.helpers.data import byte_ids, naive_rows, rows_of, write_jsonl


def documents_of(tmp_path, texts):
    return sd.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])).tokenize("bytes")


@pytest.mark.parametrize("length", [1, 3, 4, 8, 100])
def test_documents_lie_end_to_end(tmp_path, length):
    texts = ["abc", "", "defghijklmnopqrstuvw", "xy"]
    assert rows_of(documents_of(tmp_path, texts).pack(length)) == naive_rows(map(byte_ids, texts), length)


def test_isolate_restarts_positions_at_each_document_and_row(tmp_path):
    stream = documents_of(tmp_path, ["ab", "cdefg", "h"]).pack(7, isolate=True)
    assert rows_of(stream, "position_ids") == [[0, 1, 2, 0, 1, 2, 3], [0, 1, 0, 1, 0, 1, 2]]
    assert rows_of(stream, "labels")[1] == [ord("g"), 256, ord("h"), 256, -100, -100, -100]


def test_best_fit_keeps_documents_whole_and_wastes_little(tmp_path):
    rng = random.Random(0)
    texts = [f"{n} ".ljust(min(2000, int(rng.lognormvariate(5.5, 0.9)) + 8), "x") for n in range(5000)]
    rows = rows_of(documents_of(tmp_path, texts).pack(2048, strategy="best_fit"), "labels")
    found = Counter()
    for row in rows:
        text = "".join(chr(token) for token in row if token != -100)
        assert text.endswith(chr(256))
        found.update(text.split(chr(256))[:-1])
    assert found == Counter(texts)
    assert sum(row.count(-100) for row in rows) / (len(rows) * 2048) < 0.02


def test_best_fit_splits_text_that_is_longer_than_a_row_unless_told_otherwise(tmp_path):
    documents = documents_of(tmp_path, ["abcdefghij", "k"])
    tokens = [token for row in rows_of(documents.pack(4, strategy="best_fit"), "labels") for token in row]
    assert sorted(token for token in tokens if token >= 0) == sorted(byte_ids("abcdefghij") + byte_ids("k"))
    loader = documents.pack(4, strategy="best_fit", overflow="drop").loader()
    assert len(list(loader)) == 1
    assert loader.stats()["source"]["drops"] == {"too_long": 1}
