"""A batch schedule cuts the same rows into other steps, and a skip throws some away."""

import json
from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.helpers.records import ids_in, write_source
from tests.runtime.test_one_stream import in_stream_order


@pytest.fixture
def rows(tmp_path):
    write_shards(tmp_path / "web", 300, files=3)
    return sd.source(tmp_path / "web").shuffle(40).tokenize("bytes").pack(16)


def state_after(loader, batches):
    list(islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


def test_a_schedule_cuts_the_same_rows_into_other_steps(rows):
    stream = rows.steps(6, global_batch_size={0: 4, 3: 12, 5: 8}, lanes=3, step_offset=1)
    assert rows_of(stream) == rows_of(rows.steps(12, global_batch_size=4, lanes=3))
    loader = stream.shard(1, 2).loader(2)
    assert (len(stream), len(loader), loader.batches_per_step) == (48, 12, 1)
    told = [(loader.step, loader.batches_per_step) for _ in loader]
    assert told == [(2, 1), *[(3, 3)] * 3, *[(4, 3)] * 3, *[(5, 2)] * 2, *[(6, 2)] * 2, (7, 2)]
    with pytest.raises(sd.ConfigError, match="global batch size of 12"):
        rows.steps(6, global_batch_size={0: 8, 3: 12}).loader(8)


@pytest.mark.parametrize("lanes", [1, 4, 5])
def test_a_skip_throws_away_as_many_rows_in_each_lane(rows, lanes):
    plain = rows_of(rows.steps(40, global_batch_size=4, lanes=lanes))
    stream = rows.steps(10, global_batch_size=4, lanes=lanes, skip={3: 2, 7: 1})
    first, second = -(-8 // lanes) * lanes, -(-4 // lanes) * lanes
    expected = plain[:12] + plain[12 + first :][:16] + plain[28 + first + second :][:12]
    assert rows_of(stream) == in_stream_order([rows_of(stream.shard(rank, 2)) for rank in range(2)]) == expected
    whole, loader = stream.loader(4), stream.loader(4)
    for step in (8, 3, 4, 7):
        loader.seek(step)
        assert batch_rows(loader) == expected[4 * step :]
    list(whole)
    assert whole.stats()["source"]["tokens"] == loader.stats()["source"]["tokens"] == 40 * 16


def test_skipped_records_are_counted_and_never_come_back(tmp_path):
    ids = write_source(tmp_path / "a", [100])
    source = sd.source(tmp_path / "a")
    loader = source.steps(5, global_batch_size=4, lanes=1, skip={2: 3}).loader(4)
    assert ids_in(loader) == ids[:8] + ids[20:32]
    assert (loader.stats()["source"]["delivered"], loader.stats()["source"]["drops"]) == (20, {"skip": 12})
    continued = source.epochs(1, global_batch_size=1, lanes=1).continue_from(loader.state_dict())
    assert ids_in(continued.loader()) == ids[32:]


@pytest.mark.parametrize("change", [{"skip": {5: 3}}, {"skip": {6: 1}}, {"global_batch_size": {0: 4, 5: 8}}])
def test_either_may_be_added_ahead_of_a_state_but_not_behind_it(rows, change):
    old, new = (rows.steps(9, **{"global_batch_size": 4, "lanes": 3} | own) for own in ({}, change))
    loader = new.loader(4)
    loader.load_state_dict(state_after(old.loader(4), 5))
    assert batch_rows(loader) == rows_of(new)[20:]
    with pytest.raises(sd.StateError, match=r"behind the cursor differ.*step 7 or later.*continue_from"):
        loader.load_state_dict(state_after(old.loader(4), 7))
    loader.load_state_dict(state_after(new.loader(4), 7))
    assert batch_rows(loader) == rows_of(new)[28:]


def test_weights_change_at_the_step_that_they_name(tmp_path):
    for name in "ab":
        write_source(tmp_path / name, [200])
    weights = {"a": {0: 1, 6: 0}, "b": {0: 0, 6: 1}}
    mix = sd.interleave({name: sd.source(tmp_path / name) for name in "ab"}, weights=weights, by="documents")
    found = ids_in(mix.steps(8, global_batch_size={0: 4, 2: 8}, lanes=2, skip={1: 2, 6: 1}).loader(4))
    assert "".join(one[0] for one in found) == "a" * (2 * 4 + 4 * 8) + "b" * 16


def test_an_input_is_not_opened_while_its_weight_is_zero(tmp_path):
    write_source(tmp_path / "a", [200])
    (tmp_path / "b.jsonl").write_bytes(b"\x00\x01 not data")
    inputs = {"a": sd.source(tmp_path / "a"), "b": sd.source(tmp_path / "b.jsonl").shuffle()}
    mix = sd.interleave(inputs, weights={"a": 1, "b": {0: 0, 500: 1}}, by="documents")
    assert len(ids_in(mix.steps(8, global_batch_size=4, lanes=2).loader(4))) == 32


def test_insertions_the_ledger_and_the_audit_follow_both(tmp_path, cli):
    write_shards(tmp_path / "web", 300)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "QQ"}])
    (tmp_path / "run.yaml").write_text(
        "sources: {web: {path: web}}\ntransforms: [tokenize: bytes, pack: 16]\n"
        "experiments: [{type: add-texts-from-file, file: probes.jsonl, repetitions: 9, mode: random-range,"
        " start_step: 4, end_step: 5}]\n"
        "training: {num_steps: 6, global_batch_size: {0: 2, 3: 8}, skip: {4: 2}, lanes: 2}\n"
    )
    stream = sd.from_config(tmp_path / "run.yaml")
    counts = [row.count(ord("Q")) for row in batch_rows(stream.loader(2, audit=tmp_path / "audit"))]
    assert sum(counts[14:22]) == sum(counts) == 18
    assert {one["step"] for one in stream.ledger()} == {4}
    assert cli("verify", tmp_path / "run.yaml", "--audit", tmp_path / "audit", "--json")["rows"] == 30
    assert cli("preview", tmp_path / "run.yaml", "--step", 4, "--json")["rows"][0]["input_ids"] == rows_of(stream)[14]
