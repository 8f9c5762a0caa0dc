"""Later epochs are foreseen from the first, where they hold the same shares."""

from collections import Counter

import pytest

import streamdata as sd
from tests.helpers.data import write_shards

CALLS = Counter()


def noted(record):
    CALLS[record["id"]] += 1
    return record


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("rows", ["pack", "pad"])
@pytest.mark.parametrize("copies", [1, 2])
def test_ten_epochs_are_counted_in_one_pass_and_hold_every_token(tmp_path, lanes, rows, copies):
    a, b = write_shards(tmp_path / "a", 70, files=3, tag="a"), write_shards(tmp_path / "b", 40, tag="b")
    inputs = {"a": sd.source(tmp_path / "a").map(noted), "b": sd.source(tmp_path / "b").take(30).multiply(copies)}
    documents = sd.interleave(inputs).shuffle().tokenize("bytes", separator=False)
    shaped = {"pack": documents.pack(64), "pad": documents.pad(512)}
    CALLS.clear()
    loader = shaped[rows].epochs(10, global_batch_size=4, lanes=lanes, tail="pad").loader(4)
    assert len(loader) == sum(loader.steps_per_epoch)
    assert set(CALLS.values()) == {1}
    given = Counter(token for batch in loader for token in batch["labels"].flatten().tolist() if token >= 0)
    assert given == Counter("".join(record["text"] for record in a + b[:30] * copies).encode() * 10)
