"""`continue_from` gives exactly the records that the old run had not delivered, whatever else has changed."""

import gzip
import json
import logging
import shutil
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamdata as sd
from tests.golden.golden_streams import HERE, STREAMS
from tests.golden.test_golden import write_large
from tests.helpers.data import batch_rows, rows_of, write_jsonl
from tests.helpers.records import ids_in, lines_begun, write_source
from tests.runtime.test_one_stream import in_stream_order, other_chunk_sizes

SOURCES = {
    "a": {"sizes": [60, 1, 25, 40], "sort": True},
    "b": {"sizes": [70], "kind": "jsonl.gz"},
    "c": {"sizes": [30, 45], "kind": "parquet"},
}
ROWS = {
    "records": lambda s: s,
    "pad": lambda s: s.tokenize("bytes").pad(64),
    "best_fit": lambda s: s.tokenize("bytes").pack(70, strategy="best_fit"),
}
STAGES = {
    "none": (lambda s: s, lambda ids: ids),
    "shuffle": (lambda s: s.shuffle(6), lambda ids: ids),
    "take": (lambda s: s.take(33), lambda ids: ids[:33]),
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return folder, {name: write_source(folder / name, **source) for name, source in SOURCES.items()}


RECIPES = st.fixed_dictionaries(
    {
        "inputs": st.dictionaries(st.sampled_from("abc"), st.sampled_from(sorted(STAGES)), min_size=1),
        "shuffle": st.sampled_from([0, 5, 999]),
        "rows": st.sampled_from(sorted(ROWS)),
        "lanes": st.sampled_from([1, 2, 5, 8]),
        "seed": st.integers(0, 2),
        "chunk": st.sampled_from([1, 4, 256]),
    }
)


def build(corpus, recipe, *, filtered=False):
    folder, ids = corpus
    inputs = {name: STAGES[stage][0](sd.source(folder / name)) for name, stage in recipe["inputs"].items()}
    offered = [one for name, stage in recipe["inputs"].items() for one in STAGES[stage][1](ids[name])]
    stream = sd.interleave(inputs).shuffle(recipe["shuffle"]) if recipe["shuffle"] else sd.interleave(inputs)
    if filtered:
        stream, offered = stream.filter(not_regex="[147]>"), [one for one in offered if one[-1] not in "147"]
    return ROWS[recipe["rows"]](stream).with_seed(recipe["seed"]), offered


def as_stored(state):
    return json.loads(json.dumps(state))


def run_for(stream, batches, batch_size=1):
    loader = stream.loader(batch_size)
    return ids_in(islice(loader, batches)), as_stored(loader.state_dict())


def rest(stream, state, lanes=3):
    return ids_in(stream.epochs(1, global_batch_size=1, lanes=lanes).continue_from(state).loader())


@settings(max_examples=50)
@given(st.lists(RECIPES, min_size=2, max_size=4), st.booleans(), st.data())
def test_a_chain_of_streams_repeats_nothing_and_loses_nothing(corpus, recipes, filtered, data):
    seen, state = Counter(), None
    for recipe in recipes:
        stream, offered = build(corpus, recipe, filtered=filtered)
        left = set(offered) - set(seen)
        if not left:
            return
        stream = stream.epochs(1, global_batch_size=1, lanes=recipe["lanes"])
        stream = stream if state is None else stream.continue_from(state)
        with other_chunk_sizes(recipe["chunk"]):
            assert Counter(ids_in(stream.loader())) == Counter(left)
            delivered, state = run_for(stream, data.draw(st.integers(0, len(stream) - 1)))
        seen.update(delivered)


@settings(max_examples=25)
@given(RECIPES, RECIPES, st.booleans(), st.integers(0, 400), st.sampled_from([1, 2, 4]))
def test_after_steps_the_least_used_records_come_first(corpus, old, new, weighted, steps, world):
    folder, ids = corpus
    names = sorted(old["inputs"])
    options = {"weights": dict.fromkeys(names, 1), "by": "documents"} if weighted else {}
    mix = sd.interleave({name: sd.source(folder / name) for name in names}, **options)
    stream = ROWS[old["rows"]](mix.shuffle(old["shuffle"] or 1)).steps(999, global_batch_size=4, lanes=old["lanes"])
    with other_chunk_sizes(old["chunk"]):
        runs = [run_for(stream.shard(rank, world), steps // 4, 4 // world) for rank in range(world)]
    times = Counter(one for delivered, _ in runs for one in delivered)
    for name in names:
        alone = sd.interleave({name: sd.source(folder / name)}).shuffle(new["shuffle"] or 1).with_seed(new["seed"])
        continued = alone.steps(300, global_batch_size=1, lanes=1).continue_from([state for _, state in runs])
        for one in ids_in(continued.loader(1)):
            assert times[one] == min(times[other] for other in ids[name])
            times[one] += 1


@settings(max_examples=15)
@given(RECIPES, RECIPES, st.integers(0, 20), st.integers(0, 5))
def test_a_continued_stream_is_an_ordinary_one(corpus, old, new, steps, more):
    before = build(corpus, old)[0].steps(99, global_batch_size=4, lanes=old["lanes"])
    alone, ranks = run_for(before, steps, 4)[1], [run_for(before.shard(rank, 2), steps, 2)[1] for rank in range(2)]
    rows = build(corpus, new | {"rows": "records"})[0].tokenize("bytes").pack(31)
    stream, twin = (rows.steps(30, global_batch_size=6, lanes=new["lanes"]).continue_from(s) for s in (alone, ranks))
    expected, loader = rows_of(stream), twin.loader(6)
    assert (loader.step, len(loader)) == (steps, 30)
    with other_chunk_sizes(new["chunk"]):
        seen = batch_rows(islice(loader, more))
    loaders = [twin.shard(rank, 3).loader(2) for rank in range(3)]
    for one in loaders:
        one.load_state_dict(as_stored(loader.state_dict()))
    assert seen + in_stream_order([batch_rows(one) for one in loaders]) == expected


@pytest.mark.parametrize("length", ["steps", "epochs", "sought"])
@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_a_record_is_used_once_any_part_of_it_is_delivered(corpus, length, strategy):
    folder, ids = corpus
    rows = sd.source(folder / "a").shuffle(9).tokenize("bytes").pack(16, strategy=strategy)
    stream = (
        rows.steps(99, global_batch_size=3, lanes=3)
        if length == "steps"
        else rows.epochs(1, global_batch_size=3, lanes=5)
    )
    loader = stream.loader(3)
    begun = lines_begun(loader, 9)
    if length == "sought":
        (loader := stream.loader(3)).seek(9)
    firsts = {"part-00.jsonl": 0, "part-01.jsonl": 60, "part-02.jsonl": 61, "part-03.jsonl": 86}
    used = {ids["a"][firsts[file] + line - 1] for _, file, line in begun}
    assert sorted(rest(sd.source(folder / "a"), loader.state_dict())) == sorted(set(ids["a"]) - used)


@pytest.mark.parametrize("select", [lambda s: s, lambda s: s.sample(40), lambda s: s.flat_map(lambda r: [r])])
@pytest.mark.parametrize("copies", [3, 2.5])
def test_selections_are_kept_and_finished_copies_stay_finished(corpus, select, copies):
    stream = select(sd.source(corpus[0] / "a")).multiply(copies).shuffle(8)
    whole = Counter(ids_in(stream.loader()))
    for part in (0.2, 0.5, 0.9):
        delivered, state = run_for(stream.epochs(1, global_batch_size=1, lanes=4), int(part * whole.total()))
        assert Counter(delivered) + Counter(rest(stream, state)) == whole


def test_a_finished_epoch_is_followed_by_a_whole_one_and_a_finite_stream_can_be_continued(corpus):
    source, ids = sd.source(corpus[0] / "a").shuffle(), corpus[1]["a"]
    for stream in (source, source.epochs(1, global_batch_size=1), source.steps(126, global_batch_size=1, lanes=1)):
        first, state = run_for(stream, 126)
        assert sorted(again := rest(source, state, lanes=1)) == sorted(ids) and again != first
    delivered, state = run_for(source, 50)
    assert sorted(delivered + rest(source, state)) == sorted(ids)


def test_lanes_share_what_is_left_evenly_and_the_mix_is_steady(tmp_path):
    big, _ = write_source(tmp_path / "a", [9000, 3000], longest=900), write_source(tmp_path / "b", [2000])
    inputs = {name: sd.source(tmp_path / name) for name in "ab"}
    delivered, state = run_for(sd.interleave({"a": inputs["a"]}).steps(99, global_batch_size=100, lanes=1), 80, 100)
    found = ids_in(sd.interleave(inputs).steps(50, global_batch_size=100, lanes=8).continue_from(state).loader(100))
    assert len(set(found)) == 5000 and not set(found) & set(delivered) and delivered == big[:8000]
    assert [sum(one[0] == "b" for one in found[i : i + 1000]) for i in range(0, 5000, 1000)] == pytest.approx(
        [333] * 5, abs=50
    )


def test_finished_files_and_units_are_not_read(tmp_path):
    ids = write_source(tmp_path / "a", [3000, 15_000], longest=900)
    delivered, state = run_for(sd.source(tmp_path / "a").steps(999, global_batch_size=100, lanes=1), 160, 100)
    first, second = sorted((tmp_path / "a").iterdir())
    first.write_bytes(b"?" * first.stat().st_size)
    with second.open("r+b") as file:
        file.seek(100_000)
        file.write(b"?" * 1_900_000)
    assert sorted(delivered + rest(sd.source(tmp_path / "a").shuffle(), state, lanes=8)) == sorted(ids)


def test_files_may_come_go_move_and_change(tmp_path, caplog):
    ids = write_source(tmp_path / "old" / "a", [30, 30, 30])
    old = sd.interleave({"web": sd.source(tmp_path / "old" / "a"), "news": sd.source(tmp_path / "old" / "a").take(1)})
    delivered, state = run_for(old.shuffle().steps(99, global_batch_size=1, lanes=2), 40)
    folder = shutil.copytree(tmp_path / "old", tmp_path / "new")
    (folder / "a" / "part-00.jsonl").unlink()
    with (folder / "a" / "part-01.jsonl").open("a") as file:
        file.write('{"id": "added", "text": ""}\n')
    write_jsonl(folder / "more" / "x.jsonl", [{"id": "x", "text": ""}])
    with caplog.at_level(logging.INFO, "streamdata"):
        found = rest(sd.interleave({"web": sd.source(folder)}), state)
    assert sorted(found) == sorted({*ids[30:60], "added", "x"} | set(ids[60:]) - set(delivered))
    assert "Continuing from step 40. web: about" in caplog.text
    assert "news: gone" in caplog.text


def test_a_source_that_is_renamed_or_named_repeats_nothing(corpus, caplog):
    source, ids = sd.source(corpus[0] / "a"), corpus[1]["a"]
    state = run_for(sd.interleave({"web": source}).steps(99, global_batch_size=1, lanes=1), 40)[1]
    with caplog.at_level(logging.INFO, "streamdata"):
        assert sorted(rest(sd.interleave({"crawl": source}), state)) == sorted(ids[40:])
    assert "crawl (with files of web): about" in caplog.text
    state = run_for(source.steps(99, global_batch_size=1, lanes=1), 40)[1]
    mix = sd.interleave({"crawl": source, "b": sd.source(corpus[0] / "b")})
    assert sorted(rest(mix, state)) == sorted(ids[40:] + corpus[1]["b"])


def test_a_state_comes_from_a_file_a_checkpoint_or_a_config(corpus, tmp_path, cli):
    stream = sd.interleave({"a": sd.source(corpus[0] / "a")})
    old = stream.steps(99, global_batch_size=2, lanes=2)
    runs = [run_for(old.shard(rank, 2), 20) for rank in range(2)]
    expected = sorted(set(corpus[1]["a"]) - {one for delivered, _ in runs for one in delivered})
    (tmp_path / "checkpoint-20").mkdir()
    (tmp_path / "checkpoint-20" / "streamdata_state.json").write_text(json.dumps([state for _, state in runs]))
    (tmp_path / "run.yaml").write_text(
        f"sources: {{a: {{path: {corpus[0] / 'a'}}}, b: {{path: {corpus[0] / 'b'}}}}}\n"
        "training: {epochs: 1, global_batch_size: 1, continue_from: checkpoint-20}\n"
    )
    assert sorted(rest(stream, tmp_path / "checkpoint-20" / "streamdata_state.json")) == expected
    assert sorted(ids_in(sd.from_config(tmp_path / "run.yaml").loader())) == sorted(expected + corpus[1]["b"])
    report = cli("check", tmp_path / "run.yaml", "--json")["continues"]
    assert (report["step"], report["new_sources"]) == (20, ["b"])
    assert report["sources"]["a"]["used"] == pytest.approx(40 / 126, abs=0.1)
    assert "b: new" in cli("check", tmp_path / "run.yaml")
    for wrong, message in [(runs[0][1], r"lacks lane.*gather_state"), (tmp_path, "cannot be read"), ({}, "damaged")]:
        with pytest.raises(sd.StateError, match=message):
            rest(stream, wrong)


def test_the_refusal_of_a_state_names_continue_from(corpus):
    source = sd.source(corpus[0] / "a")
    delivered, state = run_for(source.steps(99, global_batch_size=2, lanes=1), 20, 2)
    for changed in (source.shuffle().steps(9, global_batch_size=2), source.steps(9, global_batch_size=4, lanes=1)):
        with pytest.raises(sd.StateError, match=r"continue_from\(state\)"):
            changed.loader(2).load_state_dict(state)
        assert not set(ids_in(changed.continue_from(state).loader(2))[:40]) & set(delivered)


@pytest.mark.parametrize("name", sorted(STREAMS))
def test_every_state_of_format_1_is_read_as_its_translation_is(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LARGE", str(write_large(tmp_path / "golden-large.jsonl")))
    stored = json.loads(gzip.decompress((HERE / "more" / "stored" / f"{name}.json.gz").read_bytes()))
    old, stream = stored["moments"]["gathered from two ranks"]["state"], STREAMS[name]()
    loader = stream.loader()
    loader.load_state_dict(old)
    onward = (stream if stream._run.length else stream.steps(1, global_batch_size=1)).with_edition(1)
    direct, translated = (
        onward.continue_from(state)._run.continued.inherited.histories for state in (old, loader.state_dict())
    )
    assert [(one.listing, one.reaches) for one in direct.values()] == [
        (one.listing, one.reaches) for one in translated.values()
    ]
    assert "Up to a shuffle window or a block in each lane" in caplog.text


@pytest.mark.parametrize("change", ["none", "removed", "repaired", "added"])
def test_a_state_of_format_1_loses_nothing_and_repeats_little(tmp_path, change):
    """Version 1.0.0 saved this state after 60 steps of `old`."""
    state = json.loads((HERE / "more" / "stored" / "numbered.state.json").read_text())
    for part in range(6):
        write_jsonl(tmp_path / f"part-{part}.jsonl", [{"id": 4000 * part + n, "text": "." * 250} for n in range(4000)])
    old = sd.interleave({"web": sd.source(tmp_path)}).shuffle(512).steps(999, global_batch_size=300, lanes=2)
    old = old.with_edition(1)
    used, offered = set(run_for(old, 60, 300)[0]), set(range(24_000))
    if change == "removed":
        (tmp_path / "part-2.jsonl").unlink()
        offered -= set(range(8000, 12_000))
    elif change != "none":
        with (tmp_path / ("part-2.jsonl" if change == "repaired" else "part-6.jsonl")).open("a") as file:
            file.write('{"id": -1}\n')
        offered.add(-1)
        used -= set(range(8000, 12_000)) if change == "repaired" else set()
    found = rest(sd.interleave({"web": sd.source(tmp_path)}), state)
    assert len(found) == len(set(found)) and offered - used <= set(found) <= offered
    # Where the files have changed, the old readers cannot be run again, and each repeats its last block.
    assert len(used & set(found)) <= 2 * 256 if change == "none" else used - set(found)


def test_a_state_of_format_1_that_has_run_on_is_continued_exactly():
    stored = json.loads(gzip.decompress((HERE / "more" / "stored" / "split.json.gz").read_bytes()))
    saved, stream = stored["moments"]["in a window and a step"], STREAMS["split"]()
    loader, fresh = stream.loader(), stream.with_edition(1).loader()
    loader.load_state_dict(saved["state"])
    list(islice(loader, 5))
    list(islice(fresh, saved["row"] + 5))
    assert rows_of(stream.continue_from(loader.state_dict())) == rows_of(stream.continue_from(fresh.state_dict()))


@pytest.mark.parametrize(("before", "after"), [("*", "en"), ("en", "*"), ("en", "de"), ("en", "mirror/en")])
def test_a_file_is_not_taken_for_another_of_the_same_name_and_size(tmp_path, before, after):
    ids = {name: write_source(tmp_path / name, [100], longest=1) for name in ("de", "en")}
    shutil.copytree(tmp_path / "en", tmp_path / "mirror" / "en")
    old, new = (sd.source(tmp_path / folder / "*.jsonl") for folder in (before, after))
    delivered, state = run_for(old.steps(99, global_batch_size=1, lanes=1), 60)
    offered = ids["de"] + ids["en"] if after == "*" else ids[after[-2:]]
    assert sorted(rest(new, state)) == sorted(set(offered) - set(delivered))


def test_a_rest_that_is_less_than_a_step_is_not_dropped_for_a_new_epoch(corpus):
    source = sd.source(corpus[0] / "a")
    state = run_for(source.steps(999, global_batch_size=1, lanes=1), 120)[1]
    with pytest.raises(sd.DataError, match=r"6 row.*tail='repeat'"):
        len(source.epochs(1, global_batch_size=8, tail="drop").continue_from(state))
    assert len(source.epochs(1, global_batch_size=8, tail="repeat").continue_from(state)) == 8
