"""take, sample, multiply, holdout, shuffle and the user's functions."""

from collections import Counter

import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl, write_shards


@pytest.fixture
def web(tmp_path):
    write_shards(tmp_path / "web", 1000, files=5, tag="")
    return sd.source(tmp_path / "web")


def ids(stream):
    return [int(record["id"]) for record in stream]


def test_take_gives_the_first_records_whatever_follows(web):
    assert ids(web.take(30)) == list(range(30))
    assert sorted(ids(web.take(30).shuffle().with_epoch(3))) == list(range(30))
    assert set(ids(web.take(30).shuffle().steps(20, global_batch_size=16))) == set(range(30))
    assert ids(web.take(0)) == []


def test_sample_is_seeded_and_the_same_in_every_epoch_and_mix(web):
    chosen = set(ids(web.sample(100)))
    assert len(chosen) == 100
    assert len({number // 100 for number in chosen}) == 10
    assert set(ids(web.sample(100).shuffle().with_epoch(2))) == chosen
    assert set(ids(web.sample(100).multiply(3).steps(20, global_batch_size=32))) == chosen
    assert set(ids(sd.interleave({"a": web.sample(100), "b": web.take(0)}))) == chosen
    assert len(set(ids(web.sample(100).with_seed(1))) & chosen) < 30


def test_a_shortfall_is_reported(web, caplog):
    loader = web.sample(1200).loader(100)
    assert sum(len(batch["id"]) for batch in loader) == 1000
    assert loader.stats()["source"]["shortfall"] == 200
    assert caplog.text.count("sample(1200) found only 1000") == 1


def test_multiply_makes_whole_passes_and_then_a_seeded_part(web):
    order = ids(web.multiply(2.5))
    assert order[:2000] == list(range(1000)) * 2
    assert Counter(Counter(order).values()) == {2: 500, 3: 500}
    tenth = set(ids(web.multiply(0.1)))
    assert len(tenth) == 100
    assert set(ids(web.multiply(0.1).shuffle().steps(30, global_batch_size=16))) == tenth
    assert len(set(ids(web.multiply(0.1).with_seed(7))) & tenth) < 30


def test_shuffle_permutes_by_seed_and_epoch(web):
    orders = [ids(s) for s in (web, web.shuffle(), web.shuffle().with_seed(1), web.shuffle().with_epoch(1))]
    assert all(sorted(order) == list(range(1000)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert ids(web.filter(min_chars=0).shuffle()) == orders[1]


def test_the_shuffle_window_is_capped_in_bytes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": "x" * 1000} for n in range(100)])
    order = ids(sd.source(tmp_path).shuffle(max_bytes=10_000))
    assert [sorted(order[start : start + 10]) for start in range(0, 100, 10)] == [
        list(range(start, start + 10)) for start in range(0, 100, 10)
    ]


def test_validation_is_exactly_what_holdout_withholds(web):
    stream = web.holdout(0.1).multiply(3).shuffle()
    trained, withheld = set(ids(stream)), ids(stream.steps(5, global_batch_size=8).validation())
    assert sorted([*trained, *withheld]) == list(range(1000))
    assert 70 < len(withheld) < 130
    assert set(ids(stream.with_seed(5).validation())) == set(withheld)


def test_copies_of_a_text_fall_on_the_same_side(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": f"text {n % 50}"} for n in range(200)])
    stream = sd.source(tmp_path).holdout(0.3)
    assert not {r["text"] for r in stream} & {r["text"] for r in stream.validation()}


def test_validation_leaves_out_inputs_without_a_holdout(web):
    mix = sd.interleave({"a": web.holdout(0.1), "b": web}, weights={"a": 1, "b": 5}, by="documents")
    assert ids(mix.validation()) == ids(web.holdout(0.1).validation())
    with pytest.raises(sd.ConfigError, match="Add holdout"):
        web.validation()


def test_flat_map_spreads_its_records_and_counts_those_that_give_none(web):
    def children(record):
        return ({"id": -1} for _ in range(100 * (record["id"] == "0")))

    loader = sd.interleave({"many": web.take(1).flat_map(children), "web": web.take(100)}).loader(20)
    assert [batch["id"].count(-1) for batch in loader] == [10] * 10
    loader = web.flat_map(children).loader(50)
    assert len(list(loader)) == 2
    assert loader.stats()["source"]["drops"] == {"flat_map:children": 999}


def test_a_failing_function_is_named_with_its_record(web):
    with pytest.raises(sd.DataError, match=r"part-001.jsonl, line 6: map\(<lambda>\) failed with ZeroDivisionError"):
        list(web.map(lambda record: {"x": 1 / (int(record["id"]) - 205)}))
    with pytest.raises(sd.DataError, match="must be a dict, and it gave NoneType"):
        list(web.map(lambda record: None))


def test_a_filter_cannot_starve_a_lane_but_nothing_at_all_is_an_error(web):
    assert set(ids(web.filter(lambda r: r["id"] == "7").steps(2, global_batch_size=8))) == {7}
    with pytest.raises(sd.DataError, match="every record was dropped: min_chars"):
        list(web.filter(min_chars=10_000).steps(2, global_batch_size=8))


def test_a_record_that_is_never_reached_cannot_fail_the_run(web):
    assert ids(web.map(lambda record: {**record, "x": 1 / (int(record["id"]) - 30)}).take(30)) == list(range(30))


@pytest.mark.parametrize("seed", range(4))
def test_a_part_pass_cannot_starve_a_lane(web, seed):
    assert ids(web.take(1).multiply(1.5).steps(2, global_batch_size=8).with_seed(seed)) == [0] * 16


@pytest.mark.parametrize("select", ["take", "sample"])
def test_the_lanes_of_a_process_read_a_selection_once(tmp_path, select):
    write_shards(tmp_path, 3000, files=3)
    looked_at = []
    source = sd.source(tmp_path).filter(lambda record: looked_at.append(record["id"]) or True)
    loader = getattr(source, select)(2400).steps(20, global_batch_size=80, lanes=8).loader(80)
    assert len({name for batch in loader for name in batch["id"]}) == 1600
    assert len(looked_at) == len(set(looked_at))
