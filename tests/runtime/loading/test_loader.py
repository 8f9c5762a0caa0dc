import os
import pickle
import random
import signal
import socket
import sys
import threading
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards
from tests.helpers.jobs import all_gone, read_until, started


def ids(loader):
    return [name for batch in loader for name in batch["id"]]


@pytest.fixture
def rows(tmp_path):
    write_shards(tmp_path / "web", 200, files=4)
    return sd.source(tmp_path / "web").shuffle().tokenize("bytes").pack(32)


@pytest.mark.parametrize(("files", "workers"), [(1, 0), (5, 0), (1, 1), (5, 3)])
@pytest.mark.parametrize("world", [1, 2, 3])
def test_each_record_comes_once_apart_from_the_tail(tmp_path, files, world, workers):
    names = [record["id"] for record in write_shards(tmp_path, 101, files)]
    seen = [ids(sd.source(tmp_path).shard(rank, world).loader(4, num_workers=workers)) for rank in range(world)]
    assert seen == [(names + names[: -101 % world])[rank::world] for rank in range(world)]


def test_tails(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": letter * 3} for letter in "abcde"])
    stream = sd.source(tmp_path).tokenize("bytes").pack(4)

    def firsts(tail, world):
        ranks = [rows_of(stream.shard(rank, world, tail=tail), "labels") for rank in range(world)]
        return ["".join("-" if set(row) == {-100} else chr(row[0]) for row in rows) for rows in ranks]

    assert firsts("repeat", 2) == ["ace", "bda"]
    assert firsts("pad", 2) == ["ace", "bd-"]
    assert firsts("drop", 2) == ["ac", "bd"]
    assert firsts("repeat", 12) == list("abcdeabcdeab")
    assert firsts("drop", 6) == [""] * 6
    loader = stream.shard(0, 3, tail="drop").loader()
    assert len(list(loader)) == 1
    assert loader.stats()["source"]["drops"] == {"tail": 2}


def test_ranks_take_equal_steps_when_a_filter_empties_a_file(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "long enough"}] * 7)
    write_jsonl(tmp_path / "b.jsonl", [{"text": "no"}] * 30)
    stream = sd.source(tmp_path).filter(min_chars=5)
    assert [len(list(stream.shard(rank, 2).loader(2))) for rank in range(2)] == [2, 2]


def names_in(stream, epoch):
    return [record["id"] for record in stream.with_epoch(epoch)]


def test_each_loop_is_the_next_epoch_also_after_closing_or_resuming(tmp_path):
    write_shards(tmp_path, 50)
    stream = sd.source(tmp_path).shuffle()
    orders = [names_in(stream, epoch) for epoch in range(4)]
    assert len(set(map(tuple, orders))) == 4
    assert len({tuple(sorted(order)) for order in orders}) == 1
    with stream.loader(8, num_workers=1) as loader:
        assert [ids(loader), ids(loader)] == orders[:2]
    resumed = stream.loader(5)
    resumed.load_state_dict(loader.state_dict())
    assert (loader.epoch, resumed.epoch) == (2, 2)
    assert ids(loader) == ids(resumed) == orders[2]
    loader.set_epoch(3)
    assert (loader.step, ids(loader)) == (0, orders[3])
    for _ in range(2):
        stream.set_epoch(1)
        assert ids(loader) == orders[1]


def test_the_state_of_an_ended_loop_still_knows_its_epoch_and_its_files(tmp_path):
    write_shards(tmp_path, 20)
    first, resumed = (sd.source(tmp_path).shuffle().loader(5) for _ in range(2))
    list(first)
    resumed.load_state_dict(first.state_dict())
    assert resumed.state_dict() == first.state_dict()
    resumed.set_epoch(0)
    assert ids(resumed) == []
    write_jsonl(tmp_path / "later.jsonl", [{"id": "later", "text": "new"}])
    rest = sd.source(tmp_path).epochs(1, global_batch_size=1, lanes=1).continue_from(first.state_dict())
    assert ids(rest.loader()) == ["later"]


def test_a_run_with_a_length_and_validation_data_are_the_same_in_every_loop(tmp_path):
    write_shards(tmp_path, 50)
    records = sd.source(tmp_path).holdout(0.5).shuffle()
    for stream in (records.validation(), records.steps(3, global_batch_size=8)):
        loader = stream.loader(8)
        assert ids(loader) == ids(loader) == names_in(stream, 0)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_set_epoch_reaches_a_plain_dataloader_and_its_persistent_workers(tmp_path, context):
    write_shards(tmp_path, 30)
    stream = sd.source(tmp_path).shuffle()
    derived, copied = stream.with_seed(42), pickle.loads(pickle.dumps(stream))
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context} if context else {}
    loader = torch.utils.data.DataLoader(stream, batch_size=4, **workers)
    assert ids(loader) == names_in(stream, 0)
    for epoch in (1, 0, 5):
        stream.set_epoch(epoch)
        assert ids(loader) == names_in(stream, epoch)
    assert ids(derived.loader()) == ids(copied.loader()) == names_in(stream, 0)
    assert ids(stream.shard(0, 1).loader()) == ids(pickle.loads(pickle.dumps(stream)).loader()) == names_in(stream, 5)


def test_set_epoch_counts_from_with_epoch_and_is_refused_under_epochs(tmp_path):
    write_shards(tmp_path, 30)
    stream = sd.source(tmp_path).shuffle()
    later, counted = stream.with_epoch(3), stream.epochs(2, global_batch_size=2)
    later.set_epoch(1)
    assert ids(later.loader()) == names_in(stream, 4)
    counted.set_epoch(0)
    with pytest.raises(sd.ConfigError, match="one loop goes through all of them"):
        counted.set_epoch(1)
    with pytest.raises(sd.ConfigError, match="set_epoch"):
        stream.set_epoch(-1)


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_get_the_same_rows_only_if_asked(rows, monkeypatch, workers):
    expected = rows_of(rows)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sd.ConfigError, match=r"all 2 ranks would get the same rows.*shard\(\).*shard\(0, 1\)"):
        list(torch.utils.data.DataLoader(rows, num_workers=workers))
    assert batch_rows(torch.utils.data.DataLoader(rows.shard(0, 1), 64, num_workers=workers)) == expected


@pytest.mark.parametrize("by_optimizer", [True, False])
@pytest.mark.parametrize("has_length", [True, False])
def test_a_loader_that_follows_the_steps_saves_the_last_finished_one(rows, by_optimizer, has_length):
    stream = rows.steps(9, global_batch_size=6) if has_length else rows
    optimizer, steps, expected = torch.optim.SGD([torch.zeros(1)]), [], rows_of(stream)
    loader = stream.loader(2).follow(optimizer if by_optimizer else steps.__len__)

    def next_row():
        resumed = stream.loader(1)
        resumed.load_state_dict(loader.gather_state())
        return batch_rows(islice(resumed, 1))[0]

    for number, _ in enumerate(islice(loader, 8), 1):
        assert next_row() == expected[6 * len(steps)]
        if number % 3 == 0:
            steps.append(optimizer.step())
            assert next_row() == expected[6 * len(steps)]
    loader.close()
    assert next_row() == expected[12]
    loader.seek(0)
    assert next_row() == expected[0]


@pytest.mark.parametrize(("device", "pins"), [("xpu", True), ("cuda", True), ("mps", False), (None, False)])
def test_memory_is_pinned_for_any_accelerator_that_can(rows, monkeypatch, device, pins):
    pinned = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: device and torch.device(device))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, device=None: pinned.append(tensor) or tensor)
    batch = next(iter(rows.loader(2, pin_memory=True)))
    assert len(pinned) == len(batch) * pins


def test_length_and_step(rows):
    loader = rows.steps(5, global_batch_size=12, step_offset=100).shard(1, 2).loader(3, pin_memory=True)
    assert (len(loader), loader.batches_per_step) == (10, 2)
    assert [loader.step for _ in loader] == [100, 101, 101, 102, 102, 103, 103, 104, 104, 105]
    with pytest.raises(TypeError):
        len(rows.loader())


def test_the_layout_comes_from_torchruns_environment(rows, monkeypatch):
    stream = rows.steps(3, global_batch_size=8)
    expected = rows_of(stream)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert batch_rows(stream.loader(2)) == rows_of(stream.shard()) == expected[3::4]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda s: s.shard(0, 5), "do not divide the global batch size of 12"),
        (lambda s: s.shard(0, 2).loader(4), "2 rank.s. with batches of 4 do not divide"),
        (lambda s: s.shard(0, 2).shard(0, 2), "already sharded"),
        (lambda s: s.shard(2, 2), "ranks count from 0"),
        (lambda s: s.shard(0), "both rank and world_size"),
        (lambda s: s.loader(num_worker=2), "Did you mean 'num_workers'"),
        (lambda s: s.loader(True), "a number is needed"),
    ],
)
def test_wrong_layouts_are_refused(rows, wrong, message):
    with pytest.raises(sd.ConfigError, match=message):
        wrong(rows.steps(3, global_batch_size=12))


def test_a_layout_that_repeats_work_says_so_once(rows, caplog):
    stream = rows.steps(3, global_batch_size=24)
    stream.shard(0, 4).loader()
    assert not caplog.records
    for rank in [0, 1, 0]:
        stream.shard(rank, 6).loader()
    (warning,) = caplog.messages
    assert "3 times over" in warning
    assert "lanes=24" in warning


def test_stats_account_for_every_record(tmp_path):
    web, terms = write_shards(tmp_path / "web", 300, files=3), write_shards(tmp_path / "terms", 10)
    inputs = {
        "web": sd.source(tmp_path / "web").filter(min_chars=50),
        "terms": sd.source(tmp_path / "terms").multiply(3),
    }
    stream = sd.interleave(inputs).shuffle(buffer=40).tokenize("bytes").pack(64)
    first, second = stream.loader(4), stream.loader(4, num_workers=1)
    list(islice(first, 30))
    assert sum(counts["tokens"] for counts in first.stats().values()) == 30 * 4 * 64
    second.load_state_dict(first.state_dict())
    list(second)

    def counts(read, kept, passes, drops):
        tokens = sum(len(record["text"].encode()) + 1 for record in kept)
        return {
            "records": read,
            "delivered": len(kept),
            "tokens": tokens,
            "passes": passes,
            "drops": drops,
            "repairs": {},
        }

    kept = [record for record in web if len(record["text"]) >= 50]
    assert second.stats() == {
        "web": counts(300, kept, 1, {"min_chars": 300 - len(kept)}),
        "terms": counts(30, terms * 3, 3, {}),
    }


def test_loading_leaves_the_trainings_random_state_alone(rows):
    before = torch.get_rng_state()
    list(rows.loader(64, num_workers=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_collate_fn_and_drop_last(tmp_path):
    write_shards(tmp_path, 10)
    assert Counter(sd.source(tmp_path).loader(4, collate_fn=len, drop_last=True)) == {4: 2}


def test_collate_fn_draws_from_the_trainings_random_state_one_batch_at_a_time(rows):
    torch.manual_seed(0)
    expected = [torch.rand(1).item() for _ in range(20)]
    torch.manual_seed(0)
    batches = islice(rows.loader(2, collate_fn=lambda _: torch.rand(1).item()), 10)
    assert [number for drawn in batches for number in (drawn, torch.rand(1).item())] == expected


@pytest.mark.parametrize("iterate", [iter, lambda stream: stream.loader(2)])
def test_changing_a_tensor_changes_no_other(rows, iterate):
    expected, seen = rows_of(rows), []
    for batch in iterate(rows):
        batch["labels"].fill_(-7)
        seen += batch["input_ids"].view(-1, 32).tolist()
        batch["input_ids"].fill_(-7)
    assert seen == expected


def test_workers_can_start_while_another_loader_is_tokenizing(tmp_path):
    write_shards(tmp_path, 2000, files=4)
    stream = sd.source(tmp_path).tokenize("openai-community/gpt2").pack(2048)
    expected = batch_rows(stream.loader(4))
    for _ in islice(stream.steps(10**6, global_batch_size=64).loader(64), 4):
        assert batch_rows(stream.loader(4, num_workers=1)) == expected


def test_a_record_that_a_worker_cannot_send_is_an_error(tmp_path):
    write_shards(tmp_path, 3)
    loader = sd.source(tmp_path).map(lambda record: {"lock": threading.Lock()}).loader(num_workers=1)
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader)


def test_a_default_socket_timeout_does_not_reach_the_workers(rows):
    stream = rows.steps(100, global_batch_size=64)
    expected, seen = rows_of(stream), []
    socket.setdefaulttimeout(1e-6)
    try:
        for batch in stream.loader(64, num_workers=2):
            seen += batch["input_ids"].tolist()
    finally:
        socket.setdefaulttimeout(None)
    assert seen == expected


def test_workers_draw_different_numbers_and_the_same_in_every_run(tmp_path):
    write_shards(tmp_path, 2)
    drawn = {}  # a worker's own copy, filled once

    def draws(record):
        return drawn.setdefault(0, {"all": (random.random(), np.random.rand(), torch.rand(1).item())})

    stream = sd.source(tmp_path).map(draws).steps(1, global_batch_size=2, lanes=2)
    first, second = (next(iter(stream.loader(2, num_workers=2)))["all"] for _ in range(2))
    assert first == second
    assert all(one != other for one, other in zip(*first, strict=True))


def test_a_kept_row_holds_no_other_rows_memory(rows):
    tracemalloc.start()
    kept = list(islice(rows.steps(20_000, global_batch_size=1, lanes=1), 0, None, 1000))
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/runtime/batches.py")])
    tracemalloc.stop()
    assert len(kept) == 20
    assert sum(trace.size for trace in held.traces) < 100_000


def test_a_workers_error_arrives_with_its_message(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": broken}\n')
    with pytest.raises(sd.DataError, match=r"a.jsonl, line 2: invalid JSON"):
        list(sd.source(tmp_path).loader(num_workers=1))


def workers_of(process, before=()):
    return [child for child in process.children() if child not in before]


def test_leaving_a_loop_ends_its_workers(rows):
    before = psutil.Process().children()
    for _ in rows.steps(10**6, global_batch_size=8).loader(8, num_workers=2):
        workers = workers_of(psutil.Process(), before)
        break
    assert len(workers) == 2
    assert all_gone(workers)


def test_a_killed_worker_ends_the_run(rows):
    before = psutil.Process().children()
    batches = iter(rows.steps(10**6, global_batch_size=8).loader(8, num_workers=2))
    next(batches)
    workers = workers_of(psutil.Process(), before)
    with pytest.raises(RuntimeError, match=r"signal 9.*lack of memory"):
        workers[0].kill()
        for _ in batches:
            pass
    batches.close()
    assert all_gone(workers)


def test_a_worker_does_not_run_the_jobs_signal_handler(rows, tmp_path):
    usual = signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "saved").touch())
    try:
        before = psutil.Process().children()
        batches = iter(rows.steps(10**6, global_batch_size=8).loader(8, num_workers=1))
        next(batches)
        workers_of(psutil.Process(), before)[0].terminate()
        with pytest.raises(RuntimeError, match="worker"):
            list(batches)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert not (tmp_path / "saved").exists()


STUCK = """
import os, sys, time, streamdata as sd

def stuck(record):
    os.write(1, f"stuck {os.getpid()}\\n".encode())
    time.sleep(1000)

list(sd.source(sys.argv[1]).map(stuck).steps(9, global_batch_size=8).loader(num_workers=2))
"""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_job_leaves_no_process_even_if_its_workers_are_stuck(tmp_path, sent):
    write_shards(tmp_path, 20)
    with started([sys.executable, "-c", STUCK, tmp_path]) as job:
        stuck = set()
        while len(stuck) < 2:  # Python drops a KeyboardInterrupt that comes in the hooks around a fork
            stuck.add(read_until(job, "stuck").split()[-1])
        workers = workers_of(psutil.Process(job.pid))
        os.kill(job.pid, sent)
        assert job.wait(60) == -sent
        assert workers
        assert all_gone(workers)
