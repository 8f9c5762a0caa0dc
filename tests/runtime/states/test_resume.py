import copy
import json
import shutil
from functools import partial
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_shards


def ids(batches):
    return [name for batch in batches for name in batch["id"]]


def run(folder, *, steps=12, lanes=8, tokenizer="bytes", buffer=50, length=32, offset=0):
    rows = sd.source(folder).shuffle(buffer).tokenize(tokenizer).pack(length)
    return rows.steps(steps, global_batch_size=12, lanes=lanes, step_offset=offset)


@pytest.fixture
def web(tmp_path):
    write_shards(tmp_path / "web", 300, files=10)
    return tmp_path / "web"


def state_after(loader, batches):
    list(islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("buffer", [4, 1000])
def test_a_checkpoint_at_every_position(tmp_path, buffer):
    write_shards(tmp_path, 12)
    stream = sd.source(tmp_path).shuffle(buffer)
    expected = ids(stream.loader())
    for position in range(13):
        assert ids(resumed(stream.loader(), state_after(stream.loader(), position))) == expected[position:]


def test_a_rank_resumes_from_its_own_state_in_the_middle_of_a_step(web):
    stream = run(web).shard(1, 2)
    state = state_after(stream.loader(2, num_workers=2), 7)
    assert batch_rows(resumed(stream.loader(2), state)) == rows_of(stream)[14:]


def test_finished_files_are_not_read(tmp_path):
    records = write_shards(tmp_path, 10_000, files=10)
    state = state_after(sd.source(tmp_path).loader(100), 91)
    for path in sorted(tmp_path.iterdir())[:9]:
        path.write_bytes(b"?" * path.stat().st_size)
    assert ids(resumed(sd.source(tmp_path).loader(100), state)) == [record["id"] for record in records[9100:]]


def test_finished_files_are_not_read_for_packed_rows(tmp_path):
    write_shards(tmp_path, 1000, files=10)

    def stream():
        return sd.source(tmp_path).tokenize("bytes").pack(64)

    expected = rows_of(stream())
    state = state_after(stream().loader(), done := len(expected) * 92 // 100)
    for path in sorted(tmp_path.iterdir())[:9]:
        path.write_bytes(b"?" * path.stat().st_size)
    assert batch_rows(resumed(stream().loader(), state)) == expected[done:]


def test_epochs_after_a_resume_are_whole(web):
    stream = sd.source(web).shuffle(20)
    first = stream.loader(10)
    first.set_epoch(1)
    loader = resumed(stream.loader(10), state_after(first, 7))
    assert loader.epoch == 1
    for epoch, skipped in [(1, 70), (2, 0), (3, 0)]:
        loader.set_epoch(epoch)
        assert ids(loader) == ids(stream.with_epoch(epoch).loader(10))[skipped:]


def test_a_finite_stream_resumes_on_another_world_size(web):
    stream = sd.source(web).shuffle(20)
    state = state_after(stream.shard(0, 2).loader(2), 5)
    expected = ids(stream.loader())
    for rank in range(3):
        assert ids(resumed(stream.shard(rank, 3, tail="drop").loader(4), state)) == expected[20:299][rank::3]


def test_a_loaded_state_is_carried_until_the_run_moves_on(web):
    state = state_after(run(web).loader(12), 5)
    assert resumed(run(web).shard(0, 4).loader(3), state).state_dict() == state


def test_the_state_holds_no_data_and_stays_small(tmp_path):
    for name in "abc":
        write_shards(tmp_path / name, 2000, files=40, tag="secret")
    mix = sd.interleave({name: sd.source(tmp_path / name).filter(min_chars=20) for name in "abc"})
    text = json.dumps(
        state_after(mix.shuffle(2048).tokenize("bytes").pack(512).steps(999, global_batch_size=8).loader(8), 90)
    )
    assert len(text) < 64_000
    assert "secret" not in text


def test_a_mirror_resumes_and_a_run_may_go_on_longer(web, tmp_path):
    state = state_after(run(web).loader(12), 12)
    longer = run(shutil.copytree(web, tmp_path / "elsewhere" / "copy"), steps=20)
    assert batch_rows(resumed(longer.loader(6), state)) == rows_of(longer)[144:]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda web: run(web).with_seed(1), "seed: 42 in the state, 1 now"),
        (lambda web: run(web, lanes=4), "lanes: 8 in the state, 4 now"),
        (lambda web: run(web, buffer=60), "shuffle.buffer: 50 in the state, 60 now"),
        (lambda web: run(web, length=16), "pack.length"),
        (lambda web: run(web, tokenizer="openai-community/gpt2"), "tokenize.tokenizer"),
        (lambda web: run(web / "part-00[0-8].jsonl"), "source.files: '10 file"),
        (lambda web: run(web, steps=2), "beyond this run's end"),
    ],
)
def test_a_state_of_another_stream_is_refused_with_what_differs(web, other, named):
    with pytest.raises(sd.StateError, match=named):
        other(web).loader(12).load_state_dict(state_after(run(web).loader(12), 3))


def test_a_changed_function_or_changed_content_is_noticed(web):
    state = state_after(sd.source(web).filter(lambda r: len(r["text"]) > 50).loader(), 3)
    assert ids(resumed(sd.source(web).filter(lambda r: len(r["text"]) > 50).loader(), state))
    with pytest.raises(sd.StateError, match=r"filter.code"):
        resumed(sd.source(web).filter(lambda r: len(r["text"]) < 50).loader(), state)
    first = web / "part-000.jsonl"
    first.write_bytes(first.read_bytes().replace(b"river", b"rover"))
    with pytest.raises(sd.StateError, match=r"part-000.jsonl has the size .* but other content"):
        list(resumed(sd.source(web).filter(lambda r: len(r["text"]) > 50).loader(), state))


def test_damaged_and_newer_states_are_refused(web):
    loader = run(web).loader(12)
    state = state_after(loader, 3)
    swapped = copy.deepcopy(state)
    swapped["lanes"]["0"] = swapped["lanes"]["1"]
    without = [{key: value for key, value in state.items() if key != lost} for lost in state]
    for damaged in [None, {}, "text", state | {"row": 24}, state | {"lanes": [1]}, swapped, *without]:
        with pytest.raises(sd.StateError, match="damaged"):
            loader.load_state_dict(damaged)
    with pytest.raises(sd.StateError, match="format version 4, newer"):
        loader.load_state_dict(state | {"format_version": 4})


def test_states_that_do_not_cover_the_new_layout_are_refused(web):
    stream = run(web)
    with pytest.raises(sd.StateError, match=r"lacks lane.*gather_state.*seek\(3\)"):
        resumed(stream.loader(12), state_after(stream.shard(0, 2).loader(6), 3))
    with pytest.raises(sd.StateError, match="middle of step 0"):
        resumed(stream.loader(12), state_after(stream.loader(2), 1))
    with pytest.raises(sd.StateError, match="not from the same run and moment"):
        resumed(stream.loader(12), [state_after(stream.shard(rank, 2).loader(6), 3 + rank) for rank in range(2)])


def test_seek_is_absolute_and_goes_both_ways(web):
    stream = run(web, offset=100)
    assert rows_of(stream) == rows_of(run(web))
    loader = stream.shard(2, 3).loader(4)
    for step in (105, 109, 101, 112):
        loader.seek(step)
        assert batch_rows(islice(loader, 2)) == rows_of(stream)[(step - 100) * 12 :][2:24:3]
    for step in (99, 113):
        with pytest.raises(sd.StateError, match="seek"):
            loader.seek(step)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_without_replaying(web, workers, caplog):
    stream = run(web).shard(0, 2)
    first = StatefulDataLoader(stream, batch_size=3, num_workers=workers)
    seen = batch_rows(islice(first, 9))
    second = StatefulDataLoader(stream, batch_size=3, num_workers=workers)
    second.load_state_dict(first.state_dict())
    assert seen + batch_rows(second) == rows_of(stream)
    assert "fast-forward" not in caplog.text


def test_changed_arguments_of_a_function_are_noticed(web):
    def keep(record, *, starts):
        return record["id"][-1] in starts

    state = state_after(sd.source(web).filter(partial(keep, starts=["1"])).loader(), 3)
    with pytest.raises(sd.StateError, match=r"filter.code"):
        resumed(sd.source(web).filter(partial(keep, starts=["2"])).loader(), state)


def test_naming_a_lone_source_keeps_its_states(web):
    named = sd.interleave({"web": sd.source(web)}).shuffle(20)
    state = state_after(sd.source(web).shuffle(20).loader(), 70)
    assert ids(resumed(named.loader(), state)) == ids(named.loader())[70:]
    weighted = sd.interleave({"web": sd.source(web)}, weights={"web": 1}, by="documents").shuffle(20)
    with pytest.raises(sd.StateError, match="mixes: 0 in the state, 1 now"):
        resumed(weighted.loader(), state)
