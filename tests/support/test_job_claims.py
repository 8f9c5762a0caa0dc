"""Ranks agree on who does a piece of work. Here each claim or thread is a rank, and the store is torch's own."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from streamdata.support import job_claims, task_pool
from streamdata.support.job_claims import Claim


@pytest.fixture
def store():
    return HashStore()


@pytest.mark.parametrize("result", [b"", b"in several parts"])
def test_one_rank_gets_the_work_and_the_others_its_result(store, monkeypatch, result):
    monkeypatch.setattr(job_claims, "PART_BYTES", 5)
    owner, other = Claim(store, "work", 60), Claim(store, "work", 60)
    assert owner.take() and not other.take() and other.result() is None
    owner.publish(result)
    late = Claim(store, "work", -1)
    assert not late.take() and other.result() == late.result() == result


def test_work_is_taken_over_only_after_silence(store, monkeypatch):
    now, ticks = [0], itertools.count()
    monkeypatch.setattr(job_claims, "time", type("Clock", (), {"monotonic": lambda: now[0], "time": ticks.__next__}))
    owner, other = Claim(store, "work", 60), Claim(store, "work", 60)
    assert owner.take()
    for now[0] in (0, 50, 100, 150):
        owner.keep_alive()
        assert not other.take()
    now[0] = 211
    assert other.take()


def test_a_result_that_was_written_over_is_made_again(store):
    owner, other = Claim(store, "work", 60), Claim(store, "work", 60)
    assert owner.take()
    owner.publish(b"result")
    store.set(job_claims.job_key("work/0"), b"of a later owner")
    assert not other.take() and other.result() is None and other.take()


def test_ranks_do_each_task_once_and_also_that_of_a_dead_rank(store, monkeypatch):
    monkeypatch.setattr(task_pool, "job_store", lambda: store)
    done = []

    def rank(name):
        return task_pool.spread(name, lambda n, *_: done.append(n) or n * n, range(6), lambda *_: None, heavy=False)

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(rank, ["shared"] * 3)) == [[0, 1, 4, 9, 16, 25]] * 3
    assert sorted(done) == [0, 1, 2, 3, 4, 5]
    monkeypatch.setattr(task_pool, "_SILENCE_SECONDS", 0)
    assert Claim(store, "abandoned/2", 60).take()
    assert rank("abandoned") == [0, 1, 4, 9, 16, 25]
