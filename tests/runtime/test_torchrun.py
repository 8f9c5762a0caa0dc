import json

import pytest

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl
from tests.helpers.jobs import ROOT, finished, kill, read_until, torchrun
from tests.helpers.s3 import free_port
from tests.helpers.training import audited_rows, losses_in, run_in_bucket

DDP = ROOT / "examples" / "train_ddp.py"
COLLECTIVES = ROOT / "tests" / "runtime" / "jobs" / "collectives.py"


def test_a_job_that_is_killed_resumes_on_other_world_sizes(tmp_path, s3):
    config, steps = run_in_bucket(tmp_path, s3, steps=60), 60

    def job(ranks, out, **nodes):
        return torchrun(ranks, DDP, config, f"--out={tmp_path / out}", "--save-every=4", "--vocab-size=257", **nodes)

    # The unbroken run is on two agents, as on two nodes.
    port = free_port()
    with job(1, "whole", nodes=2, node=0, port=port) as first, job(1, "whole", nodes=2, node=1, port=port) as second:
        expected = losses_in(finished(first))
        finished(second)
    assert sorted(expected) == list(range(steps))

    losses = {}
    for ranks, last in [(2, "step 6 "), (3, "step 25 ")]:
        with job(ranks, "broken") as process:
            losses |= losses_in(read_until(process, last))
            kill(process)
    with job(1, "broken") as process:
        resumed = losses_in(finished(process))
    assert 24 <= min(resumed) < steps
    assert {step: expected[step] for step in losses | resumed} == pytest.approx(losses | resumed, abs=2e-3)

    list(sd.from_config(config).loader(12, audit=tmp_path / "alone"))
    rows = audited_rows(tmp_path / "alone")
    assert len(rows) == steps * 12
    assert audited_rows(tmp_path / "whole" / "audit") == audited_rows(tmp_path / "broken" / "audit") == rows


def test_checkpoints_groups_and_accelerate(tmp_path, s3):
    config = run_in_bucket(tmp_path, s3, steps=6)
    write_jsonl(tmp_path / "five.jsonl", [{"text": "abc"}] * 5)
    expected = rows_of(sd.from_config(config))

    def job(ranks, task):
        with torchrun(ranks, COLLECTIVES, config, tmp_path, task) as process:
            finished(process)
        return [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(ranks)]

    for rank, seen in enumerate(job(2, "save")):
        assert "all 2 ranks would get the same rows" in seen["not sharded"]
        assert seen["use_cache"] == [False]
        assert "set dispatch_batches=False" in seen["dispatched"]
        assert seen["steps"] == 2
        assert seen["unsharded"] == seen["peers"] == expected
        assert seen["peer lanes"] == 8
        assert seen["prepared loader"] == expected[:36][rank::2]
        own_halves = [row for start in range(6 * rank, 72, 12) for row in expected[start : start + 6]]
        assert seen["accelerate True"] == seen["accelerate False"] == own_halves
        assert "would shard it again" in seen["twice 0"]
        assert "would shard it again" in seen["twice 1"]

    for rank, seen in enumerate(job(3, "load")):
        assert seen["resumed"] == seen["resumed by accelerate"] == expected[36:][rank::3]
