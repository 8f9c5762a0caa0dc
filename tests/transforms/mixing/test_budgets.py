"""Token budgets, caps on repeats, ramps, and copies by a field."""

import json
import math
import random
import re
from collections import Counter
from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, write_jsonl
from tests.helpers.jobs import ROOT


@pytest.fixture
def source(tmp_path):
    """Each text repeats the source's one-letter name, and is 2 to 18 tokens long with its EOS."""

    def make(name, count, **columns):
        rng = random.Random(name)
        records = [
            {"id": f"{name}{n}", "text": name * rng.randint(1, 17)} | {key: fn(n) for key, fn in columns.items()}
            for n in range(count)
        ]
        return sd.source(write_jsonl(tmp_path / f"{name}.jsonl", records))

    return make


def ids(stream, steps=None, state=None, size=20):
    loader = stream.loader(size)
    if state:
        loader.load_state_dict(state)
    given = [name for batch in islice(loader, steps) for name in batch["id"]]
    return given, json.loads(json.dumps(loader.state_dict()))


def of(letter, names):
    return Counter(name for name in names if name[0] == letter)


def fifths(items):
    return [items[len(items) * part // 5 : len(items) * (part + 1) // 5] for part in range(5)]


def capped(inputs, weights, caps, steps, lanes=1):
    mix = sd.interleave(inputs, weights=weights, by="documents", max_passes=caps)
    return mix.shuffle().steps(steps, global_batch_size=20, lanes=lanes)


@pytest.mark.parametrize(("tokens", "steps"), [(1, 1), (64, 1), (65, 2), (128.0, 2), (128 + 3 * 128, 5), (513, 6)])
def test_a_budget_takes_the_fewest_steps_that_hold_it(source, tokens, steps):
    rows = source("a", 50).tokenize("bytes").pack(16)
    by_tokens = rows.steps(num_tokens=tokens, global_batch_size={0: 4, 2: 8}, lanes=2)
    assert batch_rows(by_tokens.loader(4)) == batch_rows(
        rows.steps(steps, global_batch_size={0: 4, 2: 8}, lanes=2).loader(4)
    )


def test_a_budget_needs_rows_and_one_length(source):
    with pytest.raises(sd.ConfigError, match="pack"):
        source("a", 5).steps(num_tokens=100, global_batch_size=2)
    with pytest.raises(sd.ConfigError, match="one of num_steps and num_tokens"):
        source("a", 5).tokenize("bytes").pack(8).steps(3, num_tokens=100, global_batch_size=2)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("cap", [0.5, 2, 2.5])
def test_a_capped_source_is_spread_evenly_and_the_others_share_the_rest(source, cap, lanes):
    inputs = {"a": source("a", 3000), "b": source("b", 3000), "m": source("m", 200)}
    given, _ = ids(capped(inputs, {"a": 3, "b": 1, "m": 4}, {"m": cap}, 200, lanes))
    times = of("m", given)
    assert max(times.values()) == math.ceil(cap)
    assert times.total() == pytest.approx(cap * 200, abs=8 * lanes)
    for part in fifths(given):
        assert of("m", part).total() == pytest.approx(cap * 40, abs=4 + 3 * lanes)
        assert of("a", part).total() / of("b", part).total() == pytest.approx(3, abs=0.1)


def test_a_cap_that_does_not_bind_leaves_the_shares(source):
    inputs = {"a": source("a", 500), "b": source("b", 500)}
    mix = sd.interleave(inputs, weights={"a": 3, "b": 1}, by="tokens", max_passes=4).tokenize("bytes", separator=False)
    rows = batch_rows(mix.pack(32).steps(30, global_batch_size=8, lanes=2).loader(8))
    tokens = Counter(token for row in rows for token in row)
    assert tokens[ord("b")] / tokens.total() == pytest.approx(0.25, abs=0.01)


def test_a_cap_holds_within_another_mix_and_on_one(source):
    inner = sd.interleave(
        {"m": source("m", 50), "n": source("n", 100)}, weights={"m": 1, "n": 1}, by="documents", max_passes={"m": 2}
    )
    given, _ = ids(capped({"a": source("a", 3000), "inner": inner}, {"a": 1, "inner": 1}, {"inner": 3}, 100))
    assert Counter(of("m", given).values()).keys() <= {1, 2} and of("m", given).total() >= 97
    assert Counter(of("n", given).values()).keys() <= {2, 3} and of("n", given).total() >= 295


@pytest.mark.parametrize("steps", [100, 60, 160])
def test_a_resume_spreads_what_is_left_of_a_cap_over_what_is_left_of_the_run(source, steps):
    def run(length):
        return capped({"a": source("a", 3000), "m": source("m", 100)}, {"a": 1, "m": 1}, {"m": 3}, length, lanes=2)

    first, state = ids(run(100), 40)
    more, later = ids(run(steps), 7, state)
    rest, _ = ids(run(steps), None, later)
    assert more + rest == ids(run(steps), None, state)[0]
    assert steps != 100 or first + more + rest == ids(run(100))[0]
    times = of("m", first + more + rest)
    assert max(times.values()) == 3 and times.total() >= 292
    assert all(of("m", part).total() == pytest.approx(36, abs=8) for part in fifths(more + rest))


@pytest.mark.parametrize("stop", [10, 45, 100])
@pytest.mark.parametrize("cap", [3, 4.5])
def test_a_cap_counts_over_continued_runs(source, stop, cap):
    inputs = {"a": source("a", 3000), "m": source("m", 100)}
    first, state = ids(capped(inputs, {"a": 1, "m": 1}, {"m": 3}, 100, lanes=2), stop)
    second, state = ids(capped(inputs, {"a": 1, "m": 2}, {"m": cap}, 60, lanes=4).continue_from(state), 30)
    third, _ = ids(capped(inputs, {"a": 1, "m": 2}, {"m": cap}, 50).continue_from(state))
    times = of("m", first + second + third)
    assert max(times.values()) == math.ceil(cap) and min(times.values()) >= 2
    assert times.total() == pytest.approx(cap * 100, abs=12)


def test_caps_that_cannot_fill_the_run_stop_it_early_with_a_budget_that_fits(source):
    inputs = {"a": source("a", 3000), "b": source("b", 1000)}
    rows = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="tokens", max_passes=2).shuffle().tokenize("bytes")
    available = 2 * sum(len(record["text"]) + 1 for stream in inputs.values() for record in stream)
    loader = rows.pack(16).steps(num_tokens=1.5 * available, global_batch_size=4, lanes=2).loader(4)
    with pytest.raises(sd.DataError, match="largest budget that fits") as caught:
        for _ in loader:
            pass
    assert loader.step * 64 <= 0.15 * available
    fitting = int(re.search(r"about ([\d,]+) tokens", str(caught.value))[1].replace(",", ""))
    assert fitting == pytest.approx(available, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_passes": {"c": 2}}, "no such input"),
        ({"max_pases": 2}, "Did you mean 'max_passes'"),
        ({"max_passes": 0}, "greater than 0"),
        ({"ramp": True}, "needs a schedule"),
        ({"max_passes": 2}, "needs steps"),
    ],
)
def test_caps_and_ramps_that_have_no_meaning_are_refused(source, options, message):
    with pytest.raises(sd.ConfigError, match=message):
        inputs = {"a": source("a", 5), "b": source("b", 5)}
        list(sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents", **options))


def test_a_cap_needs_a_source_whose_size_is_known(source):
    inputs = {"a": source("a", 5), "b": sd.source(lambda shard: [{"text": "b"}], shards=[0], version="1")}
    sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents", max_passes={"a": 2})
    with pytest.raises(sd.ConfigError, match="size of 'b' is unknown"):
        sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents", max_passes=2)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_ramp_follows_its_line_also_for_a_small_weight(source, lanes):
    inputs = {name: source(name, 500) for name in "abc"}
    weights = {"a": {0: 0.9, 100: 0.9, 500: 0.18}, "b": {0: 0.1, 100: 0.1, 500: 0.8}, "c": {0: 0, 100: 0, 500: 0.02}}
    stream = sd.interleave(inputs, weights=weights, by="documents", ramp=True)
    stream = stream.steps(600, global_batch_size=20, lanes=lanes)
    given, _ = ids(stream)
    for start in range(0, 600, 50):
        along, part = min(1, max(0, (start + 25 - 100) / 400)), given[start * 20 :][:1000]
        assert of("b", part).total() / 1000 == pytest.approx(0.1 + 0.7 * along, abs=0.01)
        assert of("c", part).total() / 1000 == pytest.approx(0.02 * along, abs=0.005)
    assert ids(stream, None, ids(stream, 333)[1])[0] == given[333 * 20 :]


FACTORS = {0: 0, 2: 0.5, 3: 1, 4: 2.5}


def test_each_record_comes_by_its_factor_and_every_part_has_the_same_make_up(source):
    scores = [0, 1.9, 2, 3, 3.5, 4, 7]
    given = list(source("a", 2100, score=lambda n: scores[n % 7]).multiply(by="score", factors=FACTORS))
    factors = dict(zip(scores, [0, 0, 0.5, 1, 1, 2.5, 2.5], strict=True))
    for score, factor in factors.items():
        times = Counter(record["id"] for record in given if record["score"] == score)
        assert set(times.values()) <= {math.floor(factor), math.ceil(factor)}
        assert times.total() == pytest.approx(300 * factor, abs=30)
    assert all(
        sum(r["score"] >= 4 for r in part) / len(part) == pytest.approx(2 / 3, abs=0.07) for part in fifths(given)
    )
    last = {}
    for place, record in enumerate(given):
        assert place - last.get(record["id"], -1000) > 500
        last[record["id"]] = place


def test_text_takes_its_own_factor_and_a_value_without_one_is_a_bad_record(source):
    topics = source("a", 9, topic=lambda n: ["law", "art", "spam"][n % 3])
    given = topics.multiply(by="topic", factors={"law": 2, "art": 1, "spam": 0})
    assert Counter(record["topic"] for record in given) == {"law": 6, "art": 3}
    with pytest.raises(sd.DataError, match=r"a\.jsonl.*3.*'spam'.*'law', 'art'"):
        list(topics.multiply(by="topic", factors={"law": 2, "art": 1}))
    with pytest.raises(sd.DataError, match="-1"):
        list(source("b", 3, score=lambda n: n - 1).multiply(by="score", factors=FACTORS))


def test_a_second_stage_with_factors_counts_the_copies_that_the_first_gave(source):
    records = source("a", 400, score=lambda n: n % 2)
    first, state = ids(records.shuffle().steps(10, global_batch_size=20, lanes=2))
    upsampled = records.multiply(by="score", factors={0: 1, 1: 3}).shuffle()
    rest, _ = ids(upsampled.epochs(1, global_batch_size=1, lanes=2).continue_from(state), size=1)
    assert Counter(first + rest) == {f"a{n}": 1 + 2 * (n % 2) for n in range(400)}


def test_a_config_says_all_of_it(source, tmp_path):
    inputs = {"a": source("a", 300, score=lambda n: n % 5).multiply(by="score", factors=FACTORS), "b": source("b", 20)}
    (tmp_path / "run.yaml").write_text("""
sources:
  a: {path: a.jsonl, transforms: [{multiply: {by: score, factors: {0: 0, 2: 0.5, 3: 1, 4: 2.5}}}]}
  b: {path: b.jsonl}
mix: {weights: {a: 1, b: {0: 0.1, 20: 1}}, by: tokens, max_passes: {b: 2}, ramp: true}
transforms: [{tokenize: bytes}, {pack: 16}]
training: {num_tokens: 2e3, global_batch_size: 4, lanes: 2}
""")
    mix = sd.interleave(inputs, weights={"a": 1, "b": {0: 0.1, 20: 1}}, by="tokens", max_passes={"b": 2}, ramp=True)
    expected = mix.tokenize("bytes").pack(16).steps(32, global_batch_size=4, lanes=2)
    assert batch_rows(sd.from_config(tmp_path / "run.yaml").loader(4)) == batch_rows(expected.loader(4))


def test_an_audit_verifies_after_a_capped_run_was_made_longer(source, tmp_path, cli):
    source("a", 300), source("b", 40)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "probe", "position": 100}])
    (config := tmp_path / "run.yaml").write_text("""
sources: {a: {path: a.jsonl}, b: {path: b.jsonl}}
mix: {weights: {a: 1, b: 1}, by: tokens, max_passes: {b: 2}}
transforms: [{tokenize: bytes}, {pack: 16}]
training: {num_steps: 30, global_batch_size: 4, lanes: 2}
experiments: [{type: add-texts-from-file, file: probes.jsonl, mode: explicit}]
""")
    with sd.from_config(config).loader(4, audit=tmp_path / "audit") as short:
        list(islice(short, 20))
    longer = sd.from_config(config, ["training.num_steps=60"]).loader(4, audit=tmp_path / "audit")
    longer.load_state_dict(short.state_dict())
    assert len(list(longer)) == 40
    report = cli("verify", config, "--set", "training.num_steps=60", "--audit", tmp_path / "audit", "--json")
    assert report["ok"] and report["rows"] == 240


def test_the_bundled_recipe_keeps_its_caps_over_both_stages(tmp_path):
    def lines_in(loader):
        starts = (piece for _ in loader for piece in loader.documents() if piece["start"])
        return Counter((piece["source"], piece["file"], piece["line"]) for piece in starts)

    first = sd.from_config(ROOT / "configs/two_stage/stage1.yaml").loader(8)
    times = lines_in(first)
    assert first.step * 8 * 64 == 102_400
    assert max(count for (name, _, _), count in times.items() if name == "code") == 2
    (tmp_path / "state.json").write_text(json.dumps(first.gather_state()))
    second = sd.from_config(ROOT / "configs/two_stage/stage2.yaml", [f"training.continue_from={tmp_path}/state.json"])
    times += lines_in(second.loader(8))
    assert max(count for (name, _, _), count in times.items() if name == "code") == 3
    assert max(count for (name, _, _), count in times.items() if name == "math") == 4
    rows = "".join(path.read_text() for path in (ROOT / "examples/data/recipe/web/quality").iterdir()).splitlines()
    scores = {row["id"]: row["attributes"]["score"] for row in map(json.loads, rows)}
    trained = {scores[f"page-{file[-7]}-{line - 1}"] for name, file, line in times if name == "web"}
    assert trained == {1, 2, 3, 4}


def letters_by_fifth(stream, letter):
    tokens = [token for row in batch_rows(stream.loader(8)) for token in row]
    return [part.count(ord(letter)) / len(part) for part in fifths(tokens)]


@pytest.mark.parametrize("longest_first", [False, True])
def test_a_shuffled_source_that_is_sorted_by_length_is_spread_evenly(source, tmp_path, longest_first):
    lengths = sorted((1 + n % 50 * 4 for n in range(800)), reverse=longest_first)
    inputs = {
        "a": source("a", 30_000),
        "m": sd.source(write_jsonl(tmp_path / "m.jsonl", [{"text": "m" * n} for n in lengths])),
    }
    mix = sd.interleave(inputs, weights={"a": 1, "m": 5}, by="tokens", max_passes={"m": 1}).shuffle()
    stream = mix.tokenize("bytes", separator=False).pack(256).steps(150, global_batch_size=8, lanes=2)
    assert letters_by_fifth(stream, "m") == pytest.approx([sum(lengths) / (150 * 8 * 256)] * 5, abs=0.015)


def test_a_source_that_joins_late_spreads_its_cap_from_there(source):
    inputs = {"a": source("a", 3000), "m": source("m", 200)}
    given, _ = ids(capped(inputs, {"a": 1, "m": {0: 0, 100: 10}}, {"m": 2}, 200, lanes=2))
    assert not of("m", given[:2000])
    assert [of("m", part).total() for part in fifths(given[2000:])] == pytest.approx([80] * 5, abs=8)


def test_a_last_phase_that_its_caps_cannot_fill_stops_the_run_early(source):
    inputs = {"a": source("a", 3000), "m": source("m", 2000)}
    loader = capped(inputs, {"a": {0: 1, 800: 0}, "m": 1}, {"m": 2}, 1000).loader(20)
    with pytest.raises(sd.DataError, match=r"fits is about (799|800) steps"):  # a cap is never used early
        list(loader)
    assert loader.step <= 100


def test_a_ramp_whose_weights_grow_manyfold_follows_its_line(source):
    weights = {"a": 1, "m": {0: 0, 100_000: 100}}
    mix = sd.interleave({name: source(name, 500) for name in weights}, weights=weights, by="documents", ramp=True)
    given, _ = ids(mix.steps(400, global_batch_size=20, lanes=1))
    expected = [step / (1000 + step) for step in range(40, 400, 80)]
    assert [of("m", part).total() / len(part) for part in fifths(given)] == pytest.approx(expected, abs=0.01)


def test_minus_infinity_catches_the_lowest_values(source):
    stream = source("a", 6, score=lambda n: n - 3).multiply(by="score", factors={-math.inf: 1, 2: 2})
    assert len(list(stream)) == 7 and json.dumps(stream.loader().state_dict(), allow_nan=False)
