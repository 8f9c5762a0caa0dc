from collections import Counter
from itertools import islice, pairwise

import datasets
import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.helpers.jobs import ROOT


@pytest.fixture
def source(tmp_path):
    """A source whose texts are its one-letter name, `size` tokens long with their EOS."""

    def make(name, count, size=10, files=1):
        for file in range(files):
            own = range(count * file // files, count * (file + 1) // files)
            records = [{"text": name * (size - 1), "name": name, "n": n} for n in own]
            write_jsonl(tmp_path / name / f"{file:03}.jsonl", records)
        return sd.source(tmp_path / name)

    return make


def names(stream):
    return "".join(record["name"] for record in stream)


def letters(rows):
    return Counter(chr(token) for row in rows for token in row if token < 256)


def test_every_record_comes_once_in_order_and_evenly_spread(source):
    mixed = list(sd.interleave({"b": source("b", 900, files=3), "a": source("a", 100, size=80)}))
    assert [r["n"] for r in mixed if r["name"] == "a"] == list(range(100))
    assert [r["n"] for r in mixed if r["name"] == "b"] == list(range(900))
    assert {names(mixed[start : start + 100]).count("a") for start in range(0, 1000, 100)} <= {9, 10, 11}


def test_inputs_are_ordered_by_name(source):
    a, b = source("a", 5), source("b", 5)
    assert names(sd.interleave({"b": b, "a": a})) == names(sd.interleave({"a": a, "b": b})) == "ab" * 5


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("rule", "counts"),
    [({}, (3, 4, 3)), ({"until": "first_exhausted"}, (3, 3, 3)), ({"until": "all_exhausted"}, (4, 4, 4))],
)
def test_stopping_rules(source, rule, counts, shuffled):
    inputs = {name: source(name, count) for name, count in zip("abc", (3, 4, 3), strict=True)}
    inputs = {name: stream.shuffle() if shuffled else stream for name, stream in inputs.items()}
    weights = {"weights": dict.fromkeys("abc", 1), "by": "documents"} if rule else {}
    mix = sd.interleave(inputs, **weights, **rule)
    assert Counter(names(mix.shuffle() if shuffled else mix)) == dict(zip("abc", counts, strict=True))


def test_equal_weights_by_tokens_give_equal_tokens(source):
    inputs = {"a": source("a", 1000, size=10), "b": source("b", 1000, size=100)}
    mix = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="tokens").shuffle().tokenize("bytes")
    assert Counter(len(document["input_ids"]) for document in mix) == {10: 1000, 100: 100}


def test_token_shares_are_within_half_a_point_over_a_million_tokens_a_lane(tmp_path):
    for seed, (name, longest) in enumerate([("a", 20), ("b", 400), ("c", 90)]):
        write_shards(tmp_path / name, 1500, files=3, seed=seed, longest=longest)
    weights = {"a": 0.5, "b": 0.35, "c": 0.15}
    mix = sd.interleave({name: sd.source(tmp_path / name) for name in weights}, weights=weights, by="tokens")
    loader = mix.shuffle().tokenize("bytes").pack(1000).steps(250, global_batch_size=8, lanes=2).loader(8)
    assert len(list(loader)) == 250
    tokens = {name: counts["tokens"] for name, counts in loader.stats().items()}
    assert sum(tokens.values()) == 2_000_000
    assert {name: count / 2_000_000 for name, count in tokens.items()} == pytest.approx(weights, abs=0.005)


@pytest.mark.parametrize("lanes", [8, 256])
def test_a_small_multiplied_source_is_spread_over_the_whole_run(source, lanes):
    mix = sd.interleave({"s": source("s", 89).multiply(5), "w": source("w", 20035, files=7)})
    order = names(mix.steps(80, global_batch_size=256, lanes=lanes))
    tenths = [order[start : start + 2048].count("s") for start in range(0, 20480, 2048)]
    assert min(tenths) >= 30
    assert max(tenths) <= 60
    assert max(order[start : start + 256].count("s") for start in range(0, 20480, 256)) <= 16


def test_three_records_get_their_full_share_on_eight_lanes(source):
    mix = sd.interleave({"a": source("a", 3), "b": source("b", 500)}, weights={"a": 1, "b": 3}, by="documents")
    records = list(mix.steps(30, global_batch_size=32))
    assert Counter(names(records)) == {"a": 240, "b": 720}
    assert Counter(r["n"] for r in records if r["name"] == "a") == {0: 80, 1: 80, 2: 80}


def test_one_topic_files_larger_than_the_buffer_are_mixed(tmp_path):
    for topic in range(10):
        write_jsonl(tmp_path / f"{topic}.jsonl", [{"topic": topic, "n": n} for n in range(1000)])
    topics = [record["topic"] for record in sd.source(tmp_path).shuffle(buffer=300)]
    assert min(len(set(topics[start : start + 200])) for start in range(0, 10_000, 200)) >= 8


def test_nested_mixes_keep_their_shares(source):
    inner = sd.interleave({"a": source("a", 40), "b": source("b", 9)}, weights={"a": 1, "b": 1}, by="documents")
    outer = sd.interleave({"in": inner, "c": source("c", 200)}, weights={"in": 1, "c": 1}, by="documents")
    assert Counter(names(outer.steps(10, global_batch_size=64))) == {"a": 160, "b": 160, "c": 320}
    even = names(sd.interleave({"in": inner, "c": source("c", 180)}))
    assert Counter(even) == {"a": 9, "b": 9, "c": 180}
    assert {even[start : start + 66].count("c") for start in (0, 66, 132)} <= {58, 59, 60, 61, 62}


def annealed(source, schedule):
    inputs = {"a": source("a", 300), "b": source("b", 300)}
    mix = sd.interleave(inputs, weights={"a": 1, "b": schedule}, by="tokens")
    return mix.shuffle().tokenize("bytes").pack(100).steps(20, global_batch_size=8, lanes=4)


def test_a_schedule_changes_the_shares_at_its_step(source):
    rows = rows_of(annealed(source, {0: 0, 5: 1, 10: 4}))
    shares = [letters(rows[start:stop]) for start, stop in pairwise([0, 40, 80, 160])]
    assert [counts["b"] / counts.total() for counts in shares] == pytest.approx([0, 0.5, 0.8], abs=0.01)


def test_weights_may_change_ahead_of_the_cursor_but_not_behind_it(source):
    loader = annealed(source, 1).loader(8)
    seen = batch_rows(islice(loader, 10))
    branch = annealed(source, {0: 1, 10: 9})
    resumed = branch.loader(8)
    resumed.load_state_dict(loader.state_dict())
    assert seen + batch_rows(resumed) == rows_of(branch) != rows_of(annealed(source, 1))
    with pytest.raises(sd.StateError, match="weights behind the cursor"):
        annealed(source, {0: 1, 9: 9}).loader(8).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1, "b": 1}}, "by='tokens' or by='documents'"),
        ({"weights": {"a": 1}, "by": "tokens"}, "'b' has no weight"),
        ({"weights": {"a": 1, "b": 1, "aa": 1}, "by": "tokens"}, "Did you mean 'a'"),
        ({"weights": {"a": 0, "b": 0}, "by": "tokens"}, "every weight is 0"),
        ({"weights": {"a": 1, "b": {5: 1}}, "by": "tokens"}, "must begin at step 0"),
        ({"weights": {"a": 1, "b": {0: 1, 5: 2}}, "by": "documents"}, "schedule needs steps"),
        ({"weights": {"a": 1, "b": 1}, "by": "tokens"}, "needs tokens to count"),
        ({"until": "all_exhausted"}, "need weights"),
    ],
)
def test_wrong_mixes_are_refused(source, options, message):
    with pytest.raises(sd.ConfigError, match=message):
        list(sd.interleave({"a": source("a", 2), "b": source("b", 2)}, **options))


def test_an_input_of_unknown_size_needs_take_or_weights(source):
    unknown = sd.source(datasets.Dataset.from_dict({"name": ["u"] * 9}).to_iterable_dataset())
    with pytest.raises(sd.ConfigError, match="size of 'u' is unknown"):
        sd.interleave({"u": unknown, "a": source("a", 4)})
    assert names(sd.interleave({"u": unknown.take(4), "a": source("a", 4)})) == "au" * 4


def test_inputs_with_different_tokenizers_are_refused(source):
    inputs = {"a": source("a", 2).tokenize("bytes"), "b": source("b", 2).tokenize("openai-community/gpt2")}
    with pytest.raises(sd.ConfigError, match="different tokenizers"):
        sd.interleave(inputs)


def test_tool_calls_mix_only_with_their_like():
    data = ROOT / "examples" / "data" / "tool_calls"
    records, model = sd.source(data / "train.jsonl"), data / "trm.model"
    calls = records.tool_calls(model, tools=data / "tools.json")
    assert len(list(sd.interleave({"a": calls.take(2), "b": calls.take(3)}))) == 5
    for other in (records.format("text").tokenize(model), records.tool_calls(model, tools=["other"])):
        with pytest.raises(sd.ConfigError, match="differ in their tool_calls"):
            sd.interleave({"a": calls, "b": other})
    filler = list(calls.take(3).shard(1, 2, tail="pad"))[-1]
    assert (filler["decision_label"], filler["tool_name_label"]) == (-100, -1)
