"""A checkpoint is enough: continuing repeats and loses nothing, and a change is noticed by what is replayed."""

import json
import random
import re
from collections import Counter
from itertools import islice
from types import ModuleType

import pytest

import streamdata as sd
from tests.golden.edition1.streams import halves, stored, study, web
from tests.golden.golden_streams import HERE
from tests.helpers.data import batch_rows, write_jsonl
from tests.helpers.records import ids_in

LEAST_LENGTH = 0


def source_of(path, count, seed=0):
    rng = random.Random(seed)
    texts = (f"<{path.stem}{n:05}>" + rng.randbytes(n % 20).hex() for n in range(count))
    records = [{"id": f"{path.stem}{n}", "n": n, "text": text} for n, text in enumerate(texts)]
    return sd.source(write_jsonl(path, records))


def endless(stream, lanes=4):
    return stream.steps(10_000, global_batch_size=20, lanes=lanes)


def run_for(stream, steps, batch_size=20):
    loader = stream.loader(batch_size)
    return ids_in(islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))


def rest(stream, state):
    return ids_in(stream.epochs(1, global_batch_size=1, lanes=3).continue_from(state).loader())


def split(record):
    return [record | {"id": f"{record['id']}-{k}"} for k in range(1 + record["n"] % 10)]


def split_otherwise(record):
    return [record | {"id": f"{record['id']}+{k}"} for k in range(1 + record["n"] % 10)]


@pytest.mark.parametrize("depth", [1, 2])
def test_no_child_of_flat_map_is_lost_or_repeated(tmp_path, depth):
    stream = source_of(tmp_path / "a.jsonl", 2000 // 5**depth * 5).flat_map(split)
    stream = (stream.flat_map(split) if depth == 2 else stream).shuffle()
    first, state = run_for(endless(stream), 50)
    second, state = run_for(endless(stream, 3).continue_from(state), 50)
    assert sorted(first + second + rest(stream, state)) == sorted(record["id"] for record in stream)


def test_a_parent_that_is_split_in_another_way_comes_again_and_is_not_lost(tmp_path):
    source = source_of(tmp_path / "a.jsonl", 400)
    used, state = run_for(endless(source.flat_map(split).shuffle()), 50)
    unused = {record["id"] for record in source.flat_map(split)} - set(used)
    assert {name.replace("-", "+") for name in unused} <= set(rest(source.flat_map(split_otherwise), state))
    assert {name.partition("-")[0] for name in unused} <= set(rest(source, state))


def test_a_parent_whose_children_have_all_come_is_used_whatever_changes(tmp_path):
    source = source_of(tmp_path / "a.jsonl", 400)
    used, state = run_for(endless(source.shuffle().flat_map(split), 1), 50)
    unused = {record["id"] for record in source.flat_map(split)} - set(used)
    assert sorted(rest(source, state)) == sorted({name.partition("-")[0] for name in unused})


@pytest.mark.parametrize("factors", [(1.5, 2), (2, 0.5), (0.5, 2.5)])
def test_several_multiplies_leave_what_is_left(tmp_path, factors):
    stream = source_of(tmp_path / "a.jsonl", 400).multiply(factors[0]).multiply(factors[1])
    epoch = stream.epochs(1, global_batch_size=1)
    used, state = run_for(epoch, len(epoch) * 4 // 5, 1)
    assert Counter(used + rest(stream, state)) == Counter(record["id"] for record in stream)


@pytest.mark.parametrize("repeats", ["multiply", "mix"])
def test_a_selection_that_holds_copies_leaves_what_is_left(tmp_path, repeats):
    inputs = {"a": source_of(tmp_path / "a.jsonl", 30), "b": source_of(tmp_path / "b.jsonl", 300)}
    mix = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents", until="all_exhausted")
    stream = (mix if repeats == "mix" else inputs["a"].multiply(9)).sample(200)
    used, state = run_for(endless(stream, 1), 13)
    assert Counter(used + rest(stream, state)) == Counter(2 * [record["id"] for record in stream])


def is_low(record):
    return record["n"] % 3 == 0


def test_a_source_that_is_split_repeats_nothing(tmp_path):
    web = source_of(tmp_path / "web.jsonl", 3000)
    used, state = run_for(endless(sd.interleave({"web": web}).shuffle()), 40)
    halves = sd.interleave({"low": web.filter(is_low), "high": web.filter(lambda record: not is_low(record))})
    more, state = run_for(endless(halves.shuffle()).continue_from(state), 40)
    assert sorted(used + more + rest(halves, state)) == sorted(record["id"] for record in web)


def test_sources_that_filter_the_same_files_keep_their_own_use_under_other_names(tmp_path, caplog):
    web = source_of(tmp_path / "web.jsonl", 30_000)
    low, high = web.filter(is_low), web.filter(lambda record: not is_low(record))
    mix = sd.interleave({"low": low, "high": high}, weights={"low": 1, "high": 9}, by="documents")
    used, state = run_for(mix.steps(99, global_batch_size=1000, lanes=1), 15, 1000)
    swapped = sd.interleave({"high": low, "best": high}).epochs(1, global_batch_size=1000, lanes=1)
    assert len({*used, *ids_in(swapped.continue_from(state).loader(1000))}) == 30_000 and not caplog.text
    joined = ids_in(web.steps(1, global_batch_size=1000, lanes=1).continue_from(state).loader(1000))
    assert not set(joined) & set(used) and "had other filters" in caplog.text


def test_ranks_may_find_the_same_files_at_different_paths(tmp_path):
    streams = [endless(source_of(tmp_path / node / "a.jsonl", 500)) for node in ("first", "second")]
    states = [run_for(stream.shard(rank, 2), 5, 10)[1] for rank, stream in enumerate(streams)]
    loader = streams[0].loader(20)
    loader.load_state_dict(states)
    assert ids_in(islice(loader, 3)) == run_for(streams[1], 8)[0][100:]


def test_shards_of_another_corpus_are_not_taken_for_used_ones(tmp_path):
    for corpus, files in [("a", 4), ("b", 2)]:
        for number in range(files):
            write_jsonl(tmp_path / corpus / f"{number}.jsonl", [{"id": f"{corpus}{number}{n:02}"} for n in range(100)])
    state = run_for(endless(sd.interleave({"a": sd.source(tmp_path / "a")}), 1), 17)[1]
    assert len(rest(sd.interleave({"b": sd.source(tmp_path / "b")}), state)) == 200
    assert rest(
        sd.interleave({"part": sd.source(tmp_path / "a" / "[12].jsonl"), "b": sd.source(tmp_path / "b")}), state
    ) == rest(
        sd.interleave({"part": sd.source(tmp_path / "a" / "3.jsonl").take(0), "b": sd.source(tmp_path / "b")}), state
    )


def test_a_file_that_was_left_out_for_a_while_goes_on_where_it_was(tmp_path):
    everything = [record["id"] for name in "abc" for record in source_of(tmp_path / f"{name}.jsonl", 600)]
    whole, part = sd.source(tmp_path / "*.jsonl").shuffle(), sd.source(tmp_path / "[ab].jsonl").shuffle()
    used, state = run_for(endless(whole), 15)
    for lanes in (2, 3):
        more, state = run_for(endless(part, lanes).continue_from(state), 10)
        used += more
    assert sorted(used + rest(whole, state)) == sorted(everything)


def test_insertions_and_positions_go_on_and_verify_covers_the_chain(tmp_path, cli):
    source_of(tmp_path / "a.jsonl", 3000)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "@one@"}, {"text": "@two@"}])
    write_jsonl(tmp_path / "pinned.jsonl", [{"text": "@pin@", "position": position} for position in (100, 4000)])
    experiments = [
        {"type": "add-texts-from-file", "file": "probes.jsonl", "repetitions": 20},
        {"type": "add-texts-from-file", "file": "pinned.jsonl", "mode": "explicit"},
    ]
    tokens, config = [], tmp_path / "run.yaml"
    for number, (length, steps) in enumerate([(64, 10), (100, 7), (48, 20)]):
        training = {"num_steps": 20, "global_batch_size": 4, "lanes": 2}
        training |= {"continue_from": f"{number - 1}.json"} if number else {}
        stages = {"sources": {"a": {"path": "a.jsonl"}}, "transforms": [{"tokenize": "bytes"}, {"pack": length}]}
        config.write_text(json.dumps(stages | {"training": training, "experiments": experiments, "seed": number}))
        loader = sd.from_config(config).loader(4, audit=tmp_path / "audit")
        batches = iter(loader)
        tokens += [token for row in batch_rows(islice(batches, steps)) for token in row]
        (tmp_path / f"{number}.json").write_text(json.dumps(loader.state_dict()))
        list(islice(batches, 3))  # the job ran on after its last checkpoint
    text = "".join(map(chr, tokens))
    assert Counter(re.findall(r"@\w+@", text)) == {"@one@": 20, "@two@": 20, "@pin@": 2}
    assert [found.start() for found in re.finditer("@pin@", text)] == [100, 4000]
    ledger = list(sd.from_config(config).ledger())
    assert [one["position"] for one in ledger] == [found.start() for found in re.finditer("Ā?@\\w+@Ā?", text)]
    cli("plan", config, "--out", tmp_path / "ledger.csv")
    report = cli("verify", config, "--audit", tmp_path / "audit", "--ledger", tmp_path / "ledger.csv", "--json")
    assert [one["received_by_item"] for one in report["experiments"]] == [[20, 20], [1, 1]]

    first_log = min((tmp_path / "audit").iterdir())
    first_log.write_text("".join(first_log.read_text().splitlines(keepends=True)[:3]))
    assert "was received" in cli("verify", config, "--audit", tmp_path / "audit", code=1)
    write_jsonl(tmp_path / "probes.jsonl", [{"text": "@two@"}, {"text": "@one@"}])
    with pytest.raises(sd.StateError, match=r"items of experiment 'probes'.*another name"):
        sd.from_config(config).ledger()


def test_an_old_state_is_saved_again_to_count_its_insertions():
    old, onward = stored("study")["state"], study(128).steps(10, global_batch_size=8)
    with pytest.raises(sd.StateError, match="save it again"):
        list(onward.continue_from(old).loader(8))
    loader = study(96).steps(20, global_batch_size=8, lanes=4).loader(8)
    loader.load_state_dict(old)
    assert Counter(one["item"] for one in onward.continue_from(loader.state_dict()).ledger()) == dict.fromkeys(
        range(5), 3
    )


@pytest.mark.parametrize("saved_again", [False, True])
def test_an_old_state_loses_no_child(saved_again):
    children = web().flat_map(halves).shuffle().tokenize("bytes")
    old, state = children.pack(96).steps(20, global_batch_size=8, lanes=4).with_edition(1), stored("study")["state"]
    trained = bytes(token % 256 for row in batch_rows(islice(old.loader(8), 8)) for token in row)
    if saved_again:
        (loader := study(96).steps(20, global_batch_size=8, lanes=4).loader(8)).load_state_dict(state)
        state = loader.state_dict()
    onward = children.epochs(1, global_batch_size=1).continue_from(state)
    unused = {tuple(row["input_ids"].tolist()) for row in children} - {
        tuple(row["input_ids"].tolist()) for row in onward
    }
    assert all(bytes(ids[:3]) in trained for ids in unused)


def test_holdout_may_not_withhold_what_was_trained_on(tmp_path):
    source = source_of(tmp_path / "a.jsonl", 1000)
    state = run_for(endless(source.holdout(0.05)), 20)[1]
    smaller = run_for(endless(source.holdout(0.02)).continue_from(state), 1)[1]
    edited = [source.map(fn).holdout(0.05) for fn in (lambda r: r | {"a": 1}, lambda r: r | {"text": r["text"] + "!"})]
    for stream, old, cause in [
        (source.holdout(0.2), state, "its fraction is 0.2, and an earlier run withheld 0.05"),
        (source.holdout(0.05), smaller, "withheld 0.02"),
        (sd.interleave({"renamed": source.holdout(0.05, column="id")}), state, "it hashes id"),
        (source.format("{{ text }}!").holdout(0.05), state, "stages before it have changed"),
        (edited[1], run_for(endless(edited[0]), 1)[1], "stages before it have changed"),
        (source.holdout(0.05), run_for(endless(source), 1)[1], "withheld nothing"),
    ]:
        with pytest.raises(sd.StateError, match=cause):
            endless(stream).continue_from(old)
    assert rest(source.filter(is_low).holdout(0.05).format("{{ text }}!"), state)
    other = source_of(tmp_path / "b.jsonl", 900).holdout(0.2)
    assert rest(other, run_for(endless(other).continue_from(state), 1)[1])


@pytest.mark.parametrize("ending", [endless, lambda stream: stream.epochs(2, global_batch_size=20)])
def test_the_newest_state_is_all_that_a_resume_needs(tmp_path, ending):
    bare, path = ending(source_of(tmp_path / "a.jsonl", 600).shuffle()), tmp_path / "old.json"
    path.write_text(json.dumps(old := run_for(bare, 7)[1]))
    expected, state = run_for(bare.continue_from(path), 30)[0], run_for(bare.continue_from(path), 10)[1]
    with pytest.raises(sd.StateError, match="continue_from: "):
        bare.continue_from(run_for(bare, 8)[1]).loader(20).load_state_dict(state)
    path.unlink()
    for stream in (bare, bare.continue_from(path)):
        loader = stream.loader(20)
        assert loader.state_dict().keys() == state.keys()
        loader.load_state_dict(state)
        assert loader.step == 17 and ids_in(islice(loader, 20)) == expected[200:]
    for start in (list, lambda loader: loader.load_state_dict(old), lambda loader: loader.seek(3)):
        with pytest.raises(sd.StateError, match=r"old\.json cannot be read"):
            start(bare.continue_from(path).loader(20))


def test_a_long_chain_repeats_nothing_and_its_state_stays_small(tmp_path):
    stream = sd.interleave({name: source_of(tmp_path / f"{name}.jsonl", 3000) for name in "abc"}).shuffle()
    used, state = run_for(endless(stream, 8), 10)
    for _ in range(30):
        more, state = run_for(endless(stream, 8).continue_from(state), 10)
        used += more
    assert len(json.dumps(state)) < 64_000
    assert sorted(used + rest(stream, state)) == sorted(record["id"] for record in stream)


@pytest.mark.parametrize("edition", [1, 2])
def test_a_source_of_empty_files_is_continued(tmp_path, edition):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "nothing.jsonl").touch()
    inputs = {name: sd.source(tmp_path / f"{name}.jsonl") for name in ("empty", "nothing")}
    stream = sd.interleave(inputs | {"a": source_of(tmp_path / "a.jsonl", 100)}).with_edition(edition)
    used, state = run_for(endless(stream, 1), 2)
    assert len({*used, *rest(stream, state)}) == 100


def test_an_unshuffled_state_of_format_1_repeats_nothing_where_its_stages_are_still_there(tmp_path):
    """Version 1.0.0 saved this state after 20 steps of `old`."""
    state = json.loads((HERE / "more" / "stored" / "unshuffled.state.json").read_text())
    path = write_jsonl(tmp_path / "plain.jsonl", [{"text": f"<r{n}>" + "." * (n % 9)} for n in range(2000)])
    documents = sd.source(path).filter(min_chars=6).tokenize("bytes")
    old = documents.pack(64).steps(99, global_batch_size=4, lanes=2).with_edition(1).loader(4)
    used = {piece["line"] for _ in islice(old, 20) for piece in old.documents()}
    new = documents.pad(32).epochs(1, global_batch_size=1).continue_from(state).loader()
    offered = {n + 1 for n in range(2000) if len(f"<r{n}>") + n % 9 >= 6}
    assert sorted(piece["line"] for _ in new for piece in new.documents()) == sorted(offered - used)


STREAMS = {
    "records": lambda source: source,
    "shuffled": lambda source: source.shuffle(),
    "packed": lambda source: source.shuffle().tokenize("bytes").pack(32),
    "sampled": lambda source: source.sample(500).tokenize("bytes").pack(64, strategy="best_fit"),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("same_start", [False, True])
def test_other_bytes_of_the_same_size_are_refused_by_the_first_batch(tmp_path, name, same_start):
    path = tmp_path / "a.jsonl"
    state = run_for(endless(STREAMS[name](source_of(path, 9000)), 8), 300)[1]
    start = path.read_bytes()[: 20_000 * same_start]
    source_of(path, 9000, seed=1)
    path.write_bytes(start + path.read_bytes()[len(start) :])
    loader = endless(STREAMS[name](sd.source(path)), 8).loader(20)
    loader.load_state_dict(state)
    with pytest.raises(sd.StateError, match=r"other content.*continue_from"):
        next(iter(loader))


def is_long(record):
    return len(record["text"]) >= LEAST_LENGTH


def test_a_function_is_judged_by_what_it_does(tmp_path, monkeypatch):
    source, functions = source_of(tmp_path / "a.jsonl", 1000), []
    for docstring in ('"""One."""', '"""Another."""', ""):
        exec(
            f"def kept(record):\n    {docstring}\n    return record.get('n') is not None and is_long(record)",
            scope := {"is_long": is_long},
        )
        functions.append(scope["kept"])
    expected, state = (
        run_for(endless(source.filter(functions[0])), 20)[0],
        run_for(endless(source.filter(functions[0])), 10)[1],
    )

    def resumed(function):
        loader = endless(source.filter(function)).loader(20)
        loader.load_state_dict(state)
        return ids_in(islice(loader, 10))

    assert resumed(functions[1]) == resumed(functions[2]) == expected[200:]
    monkeypatch.setitem(globals(), "LEAST_LENGTH", 10)
    with pytest.raises(sd.StateError, match="a function now gives other results"):
        resumed(functions[0])


class MinLength:
    def __init__(self, least):
        self.least = least

    def __call__(self, record):
        return record["n"] < 2900 or len(record["text"]) >= self.least


class Blocking:
    def __call__(self, record):
        return record["id"] not in settings.lists["blocked"]


settings = ModuleType("settings")


def by_settings(record):
    return len(record["text"]) >= settings.least


@pytest.mark.parametrize("change", ["attribute", "list", "global", "module", "file"])
def test_stale_bookmarks_change_no_row_and_no_length(tmp_path, monkeypatch, change):
    path = tmp_path / "a.jsonl"
    source_of(path, 3000)

    def stream(least, bookmarks):
        monkeypatch.setitem(globals(), "LEAST_LENGTH", least)
        settings.least, settings.lists = least, {"blocked": {f"a{n}" for n in range(least)}}
        kept = {"attribute": MinLength(least), "list": Blocking(), "global": is_long, "module": by_settings}.get(change)
        source = sd.source(path).filter(kept) if kept else sd.source(path).filter(not_regex="[<x]x")
        return source.epochs(1, global_batch_size=4, lanes=2, bookmarks=bookmarks)

    before = len(stream(0, tmp_path / "kept"))
    if change == "file":
        path.write_text(path.read_text().replace("<a02", "<x02"))
    fresh, loader = stream(20, None), stream(20, tmp_path / "kept").loader(4)
    assert len(loader) * 4 == len(fresh) < before
    loader.seek(400)
    assert ids_in(loader) == ids_in(fresh.loader(4))[1600:]


def test_a_function_that_edits_in_place_sees_each_record_once(tmp_path):
    def marked(record):
        record["text"] += "!"
        return record

    records = [{"text": "a"}] * 50 + [{"text": None}]
    found = []
    with pytest.raises(sd.DataError, match="line 51"):
        found.extend(
            record["text"] for record in sd.source(write_jsonl(tmp_path / "a.jsonl", records)).map(marked).take(51)
        )
    assert set(found) <= {"a!"}
    assert [record["text"] for record in sd.source(tmp_path / "a.jsonl").map(marked).take(50)] == ["a!"] * 50


@pytest.mark.parametrize("edition", [1, 2])
def test_a_weighted_mix_has_the_same_counts_after_a_resume(tmp_path, edition):
    inputs = {"a": source_of(tmp_path / "a.jsonl", 60), "b": source_of(tmp_path / "b.jsonl", 3000)}
    mix = sd.interleave(inputs, weights={"a": 1, "b": 1}, by="documents").shuffle().with_edition(edition)
    stream = mix.steps(100, global_batch_size=20, lanes=4)
    whole, resumed = stream.loader(20), stream.loader(20)
    resumed.load_state_dict(run_for(stream, 60)[1])
    assert ids_in(whole)[1200:] == ids_in(resumed)
    assert whole.stats() == resumed.stats() and whole.stats()["a"]["passes"] == pytest.approx(1000 / 60, abs=0.2)
