"""A validation stream is read once."""

import threading
from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.integrations.tiny import warnings_in

READ = []


def noted(record):
    READ.append(record["id"])
    return record


@pytest.fixture
def records(tmp_path):
    READ.clear()
    write_shards(tmp_path / "web", 600, files=3)
    return sd.source(tmp_path / "web").map(noted).holdout(0.2).shuffle()


@pytest.mark.parametrize("ending", [lambda rows: rows, lambda rows: rows.epochs(1, global_batch_size=4, lanes=2)])
def test_later_loops_read_nothing_and_are_as_the_first(records, ending):
    validation = ending(records.tokenize("bytes").pack(32).validation())
    loader, expected = validation.loader(4), []
    for batch in loader:
        expected += batch["input_ids"].tolist()
        batch["input_ids"].zero_()
    first = loader.stats(), loader.documents()
    READ.clear()
    for batch in loader:
        batch["input_ids"].zero_()
    assert (loader.stats(), loader.documents()) == first
    other = validation.loader(2, source_ids=True, num_workers=1)
    assert batch_rows(loader) == batch_rows(other) == expected
    assert not READ
    assert rows_of(validation) == expected
    READ.clear()
    assert rows_of(validation) == expected and not READ
    list(islice(other, 6))
    loader.load_state_dict(other.state_dict())
    assert batch_rows(loader) == expected[12:] and batch_rows(loader) == expected


def test_records_that_are_edited_in_place_come_again_as_they_were(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"t{n}", "tags": [n]} for n in range(50)])
    loader = sd.source(path).holdout(0.5).validation().loader(4, collate_fn=list)
    for _ in range(3):
        records = [record for batch in loader for record in batch]
        assert len(records) > 10 and all(record["tags"] == [int(record["text"][1:])] for record in records)
        for record in records:
            record["tags"].append("seen")


def test_a_loop_that_is_cut_short_or_another_epoch_or_rank_is_not_taken_for_it(records):
    validation = records.validation()
    next(iter(validation.loader()))
    for variant in (lambda s: s, lambda s: s.with_epoch(1), lambda s: s.shard(1, 2), lambda s: s):
        assert list(variant(validation).loader(8)) == list(variant(records.validation()).loader(8))


def test_rows_that_are_too_many_or_cannot_be_copied_are_read_again(records, monkeypatch, caplog):
    locked = records.map(lambda record: record | {"lock": threading.Lock()}).validation().loader(500)
    assert [batch["id"] for batch in locked] == [batch["id"] for batch in locked] and len(READ) == 1200
    monkeypatch.setattr("streamdata.runtime.loading.kept_rounds.MOST_KEPT_BYTES", 5000)
    loader = records.validation().loader(8)
    assert list(loader) == list(loader) and len(READ) == 2400
    (warning,) = warnings_in(caplog)
    assert "validation(limit=)" in warning


@pytest.mark.parametrize("edition", [1, 2])
def test_a_limit_reads_no_more_than_the_window_of_a_shuffle_after_the_holdout(tmp_path, edition):
    write_shards(tmp_path, 12_000, files=2, longest=3)
    READ.clear()
    stream = sd.source(tmp_path).map(noted).holdout(0.05).shuffle(1000).with_edition(edition)
    limited = [record["id"] for record in stream.validation(limit=20)]
    read, withheld = len(READ), [record["id"] for record in stream.validation()]
    assert len(set(limited)) == 20 and set(limited) < set(withheld)
    assert read < 6000 if edition == 2 else limited == withheld[:20]
