"""The loop's clock is a stand-in, so that a minute passes at once."""

import time
from itertools import islice

import pytest

import streamdata as sd
from streamdata.sources.files import SMALL_FILE_BYTES
from tests.helpers.data import write_jsonl, write_shards
from tests.helpers.web import FileServer
from tests.integrations.tiny import warnings_in


class Clock:
    """Each reading takes `tick` seconds. The loader reads it twice while the loop waits for a batch."""

    def __init__(self, monkeypatch, tick):
        self.now, self.tick = 1.0, tick
        monkeypatch.setattr("streamdata.runtime.loading.loader.perf_counter", self)

    def __call__(self):
        self.now += self.tick
        return self.now


def lookup(record):
    time.sleep(0.002)
    return record


@pytest.fixture
def rows(tmp_path):
    write_shards(tmp_path / "web", 100, files=2)
    write_shards(tmp_path / "terms", 100, files=2)
    inputs = {"web": sd.source(tmp_path / "web"), "terms": sd.source(tmp_path / "terms").map(lookup)}
    return sd.interleave(inputs).shuffle().tokenize("bytes").pack(64).steps(200, global_batch_size=2, lanes=2)


def test_the_share_leaves_out_first_batches_and_the_time_between_loops(rows, monkeypatch, caplog):
    clock = Clock(monkeypatch, tick=0)
    delays = iter([500, 1, 1, 500, 1])

    def collate(items):
        clock.now += next(delays)

    loader = rows.loader(2, collate_fn=collate)
    assert loader.waiting == 0
    for batches in (3, 2):
        for _ in islice(loader, batches):
            clock.now += 19
        clock.now += 1000
    assert loader.waiting == pytest.approx(1 / 20)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("workers", "remedy"), [(0, "Raise num_workers from 0 to at most 2"), (2, "more than 2 lanes")]
)
def test_one_warning_after_a_minute_names_the_slowest_stage(rows, monkeypatch, caplog, workers, remedy):
    Clock(monkeypatch, tick=1)
    loader = rows.loader(2, num_workers=workers)
    batches = iter(loader)
    list(islice(batches, 19))
    assert not warnings_in(caplog)
    list(batches)
    (warning,) = warnings_in(caplog)
    assert "waited for data for 67% of the last 60 s" in warning
    assert "slowest part is map(lookup)" in warning and "'terms'" in warning and remedy in warning


def test_a_slow_store_is_named_by_its_source(tmp_path, monkeypatch, caplog):
    write_shards(tmp_path, 100)
    write_jsonl(tmp_path / "long.jsonl", [{"text": "a" * SMALL_FILE_BYTES}])  # a tiny source is fetched but once
    with FileServer(tmp_path) as server:
        loader = sd.interleave({"near": sd.source(tmp_path), "far": sd.source(server.urls())}).loader(2)
        answer = server.answer
        server.answer = lambda request: time.sleep(0.3) or answer(request)
        Clock(monkeypatch, tick=1)
        list(loader)
    (warning,) = warnings_in(caplog)
    assert "slowest part is reading" in warning and "'far'" in warning and "prefetch_factor" in warning


def test_a_slow_collate_fn_is_named_and_no_time_reaches_a_state(rows, monkeypatch, caplog):
    usual = rows.loader(2)
    list(islice(usual, 9))
    clock = Clock(monkeypatch, tick=0)
    slow = rows.loader(2, collate_fn=lambda _: setattr(clock, "now", clock.now + 10))
    list(islice(slow, 9))
    (warning,) = warnings_in(caplog)
    assert "Most of that is in collate_fn" in warning
    assert slow.state_dict() == usual.state_dict()
