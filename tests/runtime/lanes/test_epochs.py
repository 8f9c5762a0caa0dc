"""Under `epochs` every record comes exactly once in each, on any layout and across resumes and seeks."""

import json
import math
from collections import Counter
from itertools import accumulate, islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl
from tests.helpers.jobs import ROOT
from tests.helpers.records import ids_in, write_source
from tests.runtime.test_one_stream import in_stream_order, other_chunk_sizes

ROWS = {
    "records": lambda s: s,
    "pad": lambda s: s.tokenize("bytes").pad(64),
    "best_fit": lambda s: s.tokenize("bytes").pack(64, strategy="best_fit"),
    "concat": lambda s: s.tokenize("bytes").pack(23),
}
STAGES = {
    "none": (lambda s: s, lambda ids: ids),
    "filter": (lambda s: s.filter(not_regex="[37]>"), lambda ids: [one for one in ids if one[-1] not in "37"]),
    "multiply": (lambda s: s.multiply(3), lambda ids: ids * 3),
    "take": (lambda s: s.take(9), lambda ids: ids[:9]),
    "shuffle": (lambda s: s.shuffle(5), lambda ids: ids),
}
SOURCES = st.fixed_dictionaries(
    {
        "sizes": st.lists(st.integers(1, 40), min_size=1, max_size=4),
        "sort": st.booleans(),
        "kind": st.sampled_from(["jsonl", "jsonl.gz", "parquet"]),
        "stage": st.sampled_from(sorted(STAGES)),
    }
)
LAYOUTS = st.sampled_from([(1, 1), (1, 12), (2, 3), (3, 2), (4, 1), (6, 2)])


def build(folder, sources, shuffle, rows):
    inputs, expected = {}, []
    for name, source in zip("ab", sources, strict=False):
        ids = write_source(folder / name, source["sizes"], sort=source["sort"], kind=source["kind"])
        apply, oracle = STAGES[source["stage"]]
        inputs[name], expected = apply(sd.source(folder / name)), expected + oracle(ids)
    mix = sd.interleave(inputs)
    return ROWS[rows](mix.shuffle(shuffle) if shuffle else mix), expected


def by_epoch(loader):
    batches = list(loader)
    edges = [0, *accumulate(steps * loader.batches_per_step for steps in loader.steps_per_epoch)]
    assert edges[-1] == len(batches) == len(loader)
    return [batches[start:stop] for start, stop in pairwise(edges)]


def labelled(batches):
    return Counter(label for row in batch_rows(batches, "labels") for label in row if label != -100)


@settings(max_examples=60)
@given(
    st.lists(SOURCES, min_size=1, max_size=2), st.sampled_from([0, 4, 999]), st.sampled_from(sorted(ROWS)), st.data()
)
def test_each_epoch_holds_every_record_once(tmp_path_factory, sources, shuffle, rows, data):
    stream, expected = build(tmp_path_factory.mktemp("data"), sources, shuffle, rows)
    lanes, tail = data.draw(st.sampled_from([1, 3, 8, 32])), "repeat" if rows == "records" else "pad"
    loader = stream.epochs(3, global_batch_size=6, lanes=lanes, tail=tail).loader(3)
    for batches in by_epoch(loader):
        if rows == "records":
            found = ids_in(batches)
            assert Counter(found[: len(expected)]) == Counter(expected)
            assert found[len(expected) :] == (found[: len(expected)] * 6)[: -len(expected) % 6]
        elif rows == "concat":
            assert labelled(batches) == labelled(stream.loader(50))
        else:
            assert Counter(ids_in(batches)) == Counter(expected)
    assert sum(source["delivered"] for source in loader.stats().values()) == 3 * len(expected)


@settings(max_examples=30)
@given(st.lists(SOURCES, min_size=1, max_size=2), st.sampled_from(["concat", "best_fit"]), LAYOUTS, LAYOUTS, st.data())
def test_any_layout_resume_and_seek_gives_the_same_rows(tmp_path_factory, sources, rows, before, after, data):
    stream = build(tmp_path_factory.mktemp("data"), sources, 7, rows)[0]
    options = {
        "global_batch_size": data.draw(st.sampled_from([12, {0: 12, 2: 24}])),
        "lanes": data.draw(st.integers(1, 9)),
    }
    stream = stream.epochs(2.5, tail=data.draw(st.sampled_from(["repeat", "pad"])), **options)
    expected, whole = rows_of(stream), stream.loader(12)
    steps = [0] + [whole.step for _ in whole]
    step = data.draw(st.integers(0, steps[-1]))
    done = 12 * steps.index(step)
    with other_chunk_sizes(data.draw(st.integers(1, 9))):
        loaders = [stream.shard(rank, before[0]).loader(before[1]) for rank in range(before[0])]
        seen = [batch_rows(islice(loader, done // math.prod(before))) for loader in loaders]
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    loaders = [stream.shard(rank, after[0]).loader(after[1]) for rank in range(after[0])]
    for loader in loaders:
        loader.load_state_dict(states)
    assert in_stream_order(seen) + in_stream_order([batch_rows(loader) for loader in loaders]) == expected
    whole.seek(step)
    assert batch_rows(whole) == expected[done:]


@pytest.fixture
def short_then_long(tmp_path):
    texts = [f"<r{i}>" + "." * (2 if i < 1600 else 50) for i in range(2000)]
    return sd.source(
        write_jsonl(tmp_path / "a.jsonl", [{"id": text[1:].partition(">")[0], "text": text} for text in texts])
    )


def test_the_mix_is_steady_and_each_epoch_has_its_own_order(short_then_long):
    stream = short_then_long.shuffle().tokenize("bytes").pad(64).epochs(2, global_batch_size=20, lanes=8)
    first, second = (ids_in(batches) for batches in by_epoch(stream.loader(20)))
    assert sorted(first) == sorted(second) == sorted(f"r{i}" for i in range(2000))
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 20
    for tenth in range(10):
        assert sum(int(one[1:]) >= 1600 for one in first[tenth * 200 :][:200]) == pytest.approx(40, abs=12)


def test_the_loader_tells_its_epoch_and_a_fraction_ends_early(short_then_long):
    stream = short_then_long.epochs(2.25, global_batch_size=300, lanes=4)
    loader = stream.loader(300)
    assert (loader.steps_per_epoch, len(loader), len(stream)) == ([7, 7, 2], 16, 4800)
    assert [loader.epoch for _ in loader] == [0] * 6 + [1] * 7 + [2] * 3
    assert ids_in(loader) == ids_in(islice(short_then_long.epochs(3, global_batch_size=300, lanes=4).loader(300), 16))
    loader.seek(8)
    loader.set_epoch(1)
    with pytest.raises(sd.StateError, match="one loop goes through all"):
        loader.set_epoch(2)
    with pytest.raises(sd.ConfigError, match="with_epoch"):
        stream.with_epoch(1)


def test_a_dropped_tail_is_counted_and_a_finished_run_can_be_made_longer(short_then_long):
    def loader(epochs):
        return short_then_long.shuffle().epochs(epochs, global_batch_size=300, lanes=7, tail="drop").loader(100)

    short, long = loader(2), loader(3)
    assert [len(set(ids_in(batches))) for batches in by_epoch(short)] == [1800, 1800]
    assert {key: short.stats()["source"][key] for key in ("records", "delivered", "drops")} == {
        "records": 4000,
        "delivered": 3600,
        "drops": {"tail": 400},
    }
    long.load_state_dict(short.state_dict())
    assert ids_in(long) == ids_in(loader(3))[3600:]


def test_tool_calls_are_padded_with_ignored_labels():
    data = ROOT / "examples" / "data" / "tool_calls"
    calls = sd.source(data / "validation.jsonl").shuffle().tool_calls(data / "trm.model", tools=data / "tools.json")
    for batches in by_epoch(calls.epochs(2, global_batch_size=32, tail="pad").loader(16)):
        labels = Counter(label for batch in batches for label in batch["decision_labels"].tolist())
        assert labels == Counter(int(item["decision_label"]) for item in calls) + Counter({-100: 8})


def test_a_weighted_mix_ends_by_its_rule_in_each_lane(tmp_path):
    small, _ = write_source(tmp_path / "a", [20, 20]), write_source(tmp_path / "b", [200, 200])
    inputs = {name: sd.source(tmp_path / name) for name in "ab"}
    mix = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents")
    found = ids_in(mix.epochs(1, global_batch_size=1, lanes=2).loader())
    assert sorted(one for one in found if one[0] == "a") == sorted(small)
    assert len(found) == len(set(found)) == 80


def test_insertions_spread_over_the_counted_length_and_verify(tmp_path, cli):
    write_source(tmp_path / "web", [90, 30], sort=True)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "QQQQ"}])
    (tmp_path / "run.yaml").write_text(
        "sources: {web: {path: web}}\ntransforms: [shuffle, tokenize: bytes, pack: 32]\n"
        "experiments: [{type: add-texts-from-file, file: probes.jsonl, repetitions: 40}]\n"
        "training: {epochs: 2, global_batch_size: 8, lanes: 3}\n"
    )
    stream = sd.from_config(tmp_path / "run.yaml")
    loader = stream.loader(4, audit=tmp_path / "audit")
    tokens = [token for row in batch_rows(loader) for token in row]
    assert tokens.count(ord("Q")) == 160
    assert all(tokens[one["position"] + 1] == ord("Q") for one in stream.ledger())
    assert max(one["step"] for one in stream.ledger()) >= loader.steps_per_epoch[0]
    assert "OK: no differences" in cli("verify", tmp_path / "run.yaml", "--audit", tmp_path / "audit")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda s: s.filter(min_chars=999).epochs(1, global_batch_size=2),
            sd.DataError,
            r"dropped: min_chars \(2000\)",
        ),
        (lambda s: s.epochs(1, global_batch_size=4000, tail="drop"), sd.DataError, "less than one step"),
        (lambda s: s.epochs(1, global_batch_size=2, tail="pad"), sd.ConfigError, "needs tokens"),
        (lambda s: s.epochs(0, global_batch_size=2), sd.ConfigError, "greater than 0"),
        (lambda s: s.epochs(1, global_batch_size={5: 2}), sd.ConfigError, "must begin at step 0"),
        (lambda s: s.epochs(1, global_batch_size=2).shuffle(), sd.ConfigError, "cannot follow epochs"),
    ],
)
def test_what_cannot_make_an_epoch_is_refused(short_then_long, make, error, message):
    with pytest.raises(error, match=message):
        len(make(short_then_long))


def test_data_that_changes_after_the_count_stops_the_run(short_then_long):
    limit = [1000]
    loader = (
        short_then_long.filter(lambda r: int(r["id"][1:]) < limit[0]).epochs(1, global_batch_size=10, lanes=1).loader()
    )
    for limit[0] in (900, 1100):
        with pytest.raises(sd.DataError, match="another number of rows than when it was counted"):
            list(loader)
