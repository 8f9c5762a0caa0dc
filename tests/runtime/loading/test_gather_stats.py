"""The counts of a whole job, and of a chain of runs. The ranks' part is in test_relay.py."""

import json
from collections import Counter
from itertools import islice

import pytest

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.jobs import ROOT

SIZES = {"web": 400, "terms": 40}


@pytest.fixture
def sources(tmp_path):
    for name, size in SIZES.items():
        write_shards(tmp_path / name, size, files=2, tag=name)
    return {name: sd.source(tmp_path / name) for name in SIZES}


def names_in(batches):
    return Counter(name.rstrip("0123456789") for batch in batches for name in batch["id"])


def column(stats, what):
    return {name: counts[what] for name, counts in stats.items()}


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.parametrize("length", ["steps", "epochs"])
def test_counts_go_on_through_continued_and_resumed_runs(sources, tmp_path, length, edition):
    mix = sd.interleave(sources).shuffle().with_edition(edition)
    path, seen, stats = tmp_path / "state.json", Counter(), None
    for lanes in (4, 2, 5):
        stream = getattr(mix, length)(99 if length == "steps" else 2, global_batch_size=20, lanes=lanes)
        first = (stream.continue_from(path) if stats else stream).loader(20)
        assert stats is None or first.gather_stats() == stats
        own = names_in(islice(first, 3))
        path.unlink(missing_ok=True)
        resumed = stream.loader(10)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert resumed.gather_stats() == first.gather_stats()
        own += names_in(islice(resumed, 6))
        seen, stats = seen + own, resumed.gather_stats()
        assert column(resumed.stats(), "delivered") == own
        assert column(stats, "delivered") == seen
        if edition == 2:  # passes go by bytes, and edition 1 has only a rough idea of how many are left
            assert column(stats, "passes") == pytest.approx({name: seen[name] / SIZES[name] for name in SIZES}, rel=0.1)
        path.write_text(json.dumps(resumed.gather_state()))


def test_counts_follow_a_renamed_source_and_stay_for_one_that_is_gone_or_split(sources):
    def after(inputs, state=None):
        stream = sd.interleave(inputs).steps(5, global_batch_size=20, lanes=2)
        loader = (stream.continue_from(state) if state else stream).loader(20)
        return names_in(loader), column(loader.gather_stats(), "delivered"), loader.state_dict()

    first, _, state = after(sources)
    _, delivered, state = after({"crawl": sources["web"]}, state)
    assert delivered == {"crawl": first["web"] + 100, "terms": first["terms"]}
    halves = {"long": sources["web"].filter(min_chars=90), "short": sources["web"].filter(max_chars=89)}
    _, later, _ = after(halves, state)
    assert later.pop("long") + later.pop("short") == 100 and later == delivered


def test_a_hundred_continuations_under_new_names_keep_one_small_entry(sources):
    state, sizes = None, []
    for number in range(100):
        stream = sd.interleave({f"name{number}": sources["terms"]}).steps(1, global_batch_size=10, lanes=1)
        loader = (stream.continue_from(state) if state else stream).loader(10)
        list(loader)
        sizes.append(len(json.dumps(state := loader.state_dict())))
    assert column(loader.gather_stats(), "delivered") == {"name99": 1000}
    assert loader.gather_stats()["name99"]["passes"] == pytest.approx(25, rel=0.1)
    assert max(sizes[50:]) < 1.1 * max(sizes[:10])


def test_the_epochs_of_a_stream_without_a_length_add_up(sources):
    stream = sources["terms"].shuffle()
    first, second = stream.loader(8), stream.loader(8)
    assert names_in([*first, *first]) == {"terms": 80}
    second.load_state_dict(first.state_dict())
    list(islice(second, 2))
    third = stream.loader(4)
    third.load_state_dict(second.state_dict())
    third.set_epoch(7)
    list(third)
    assert third.stats()["source"]["delivered"] == 40
    assert third.gather_stats()["source"]["delivered"] == 136
    assert third.gather_stats()["source"]["passes"] == pytest.approx(3.4, abs=0.01)


@pytest.mark.parametrize(
    ("config", "state"),
    [
        ("schedule.yaml", "stored/schedule.state.json"),
        ("changing/epochs.yaml", "changing/epochs.state.json"),
        ("changing/skipping.yaml", "changing/skipping.state.json"),
    ],
)
def test_the_states_of_older_formats_tell_what_was_delivered(config, state, tmp_path):
    golden = ROOT / "tests" / "golden"
    stream, path = sd.from_config(golden / config, {"training.bookmarks": tmp_path}), golden / state
    replayed = stream.with_edition(1).loader()
    replayed.seek(json.loads(path.read_text())["step"])
    stats = stream.with_edition(1).continue_from(path).loader().gather_stats()
    for what in ("delivered", "tokens"):
        assert column(stats, what) == column(replayed.stats(), what)
        assert any(column(stats, what).values())


def test_a_rank_that_cannot_ask_the_others_says_so(sources):
    loader = sources["web"].steps(2, global_batch_size=8).shard(0, 2).loader()
    with pytest.raises(sd.StateError, match=r"gather_stats needs torch\.distributed"):
        loader.gather_stats()
