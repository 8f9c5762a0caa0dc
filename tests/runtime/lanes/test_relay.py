"""With `relay` each lane runs once in the job, and nothing else changes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch

import streamdata as sd
from streamdata.runtime.lanes.relay import _Team
from tests.helpers.data import batch_rows, rows_of, write_shards
from tests.helpers.jobs import ROOT, finished, torchrun
from tests.helpers.training import audited_rows


def packed(folder):
    return sd.source(folder).filter(lambda record: True).shuffle(64).tokenize("bytes").pack(32)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    write_shards(folder / "web", 301, files=3)
    write_shards(folder / "bad", 4000, files=4)
    with (folder / "bad" / "part-003.jsonl").open("a") as file:
        file.write("{oops\n")
    with torchrun(4, ROOT / "tests" / "runtime" / "jobs" / "relay.py", folder) as process:
        output = finished(process)
    assert "times over" not in output
    return folder, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]


def test_every_rank_gets_its_own_rows_and_stats(job):
    folder, ranks = job
    rows = packed(folder / "web")
    for rank, seen in enumerate(ranks):
        for lanes in (1, 2, 3, 4, 8):
            loader = rows.epochs(1, global_batch_size=8, lanes=lanes).shard(rank, 4).loader(2)
            assert seen[f"lanes {lanes}"] == batch_rows(loader)
            assert seen[f"stats {lanes}"] == loader.stats()["source"]["tokens"]
        assert seen["finite"] == rows_of(rows.shard(rank, 4))
        assert seen["group"] == rows_of(rows.steps(5, global_batch_size=8, lanes=1))[rank // 2 :: 2]
    assert [seen["runs a lane"] for seen in ranks] == [True, False, False, True]


def test_caps_and_ramps_give_the_same_rows_as_without_relay(job):
    for rank, seen in enumerate(job[1]):
        assert len(seen["capped"]) == 40 * 2 and seen["capped"] == seen["capped on one rank"][rank::4]


def test_every_rank_gets_the_counts_of_the_whole_job_and_its_chain(job):
    folder, ranks = job
    texts = [record["text"] for record in sd.source(folder / "web")]
    expected = {"records": 301, "delivered": 301, "tokens": sum(len(text.encode()) + 1 for text in texts), "passes": 1}
    for seen in ranks:
        for lanes in (1, 2, 3, 4, 8):
            assert seen[f"job stats {lanes}"] == {"source": expected | {"drops": {}, "repairs": {}}}
        assert seen["chain"] == [steps * 8 * 32 for steps in (5, 7, 12, 14, 19, 21, 26, 28)]
        assert "call it after the same batch" in seen["out of step"]


def test_a_validation_stream_is_read_once_in_the_job(job):
    folder, ranks = job
    validation = sd.source(folder / "web").holdout(0.1).tokenize("bytes").pack(32).validation()
    for rank, seen in enumerate(ranks):
        assert seen["validation"] == [rows_of(validation.shard(rank, 4))] * 2
    assert [seen["validation reads"] for seen in ranks] == [301, 0, 0, 0]


def test_states_seeks_audits_and_documents_are_as_without_it(job):
    folder, ranks = job
    stream = packed(folder / "web").steps(500, global_batch_size=8, lanes=2)
    expected = batch_rows(stream.loader(8, audit=folder / "alone"))
    assert audited_rows(folder / "audit") == audited_rows(folder / "alone")
    for rank, seen in enumerate(ranks):
        assert seen["before"] + seen["after"] == expected[rank::4]
        assert seen["sought"] == expected[3200:3208][rank::4]
        assert seen["state at 0"] == (None if rank else seen["state"])
        assert (len(seen["state"]["lanes"]), seen["sought state"]["step"], len(seen["sought state"]["lanes"])) == (
            2,
            400,
            2,
        )
        loader = stream.shard(rank, 4).loader(2)
        list(islice(loader, 30))
        assert seen["documents"] == loader.documents()


def test_errors_and_deaths_reach_every_rank(job):
    for rank, seen in enumerate(job[1]):
        assert "part-003.jsonl, line 1001" in seen["bad"]
        assert "the ranks differ" in seen["unlike"]
        assert "gloo cannot connect the ranks" in seen["no gloo"]
        assert "GLOO_SOCKET_IFNAME (now nowhere0)" in seen["no gloo"]
        assert rank == 1 or "another rank has died" in seen["dead"]


@pytest.mark.skipif(sys.platform != "linux", reason="the name of the loopback interface")
def test_relay_stays_on_the_cpu_whatever_the_default_device(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()

    def member(rank):
        with torch.device("meta"):
            team = _Team(store, "team", rank, 2)
            return team.scatter([0], None if rank else ["first", "second"]), team.agree(None)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [(["first"], None), (["second"], None)]


def test_relay_needs_a_process_group_unless_the_rank_is_alone(tmp_path):
    write_shards(tmp_path, 10)
    assert batch_rows(packed(tmp_path).loader(relay=True)) == rows_of(packed(tmp_path))
    with pytest.raises(sd.ConfigError, match="init_process_group"):
        packed(tmp_path).shard(0, 2).loader(relay=True)
