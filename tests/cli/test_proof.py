"""plan, verify and diff."""

import csv
import json
import shutil
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl


def test_plan_writes_the_ledger_without_the_corpus(project, cli):
    expected = list(sd.from_config("run.yaml").ledger())
    shutil.rmtree("web")
    report = cli("plan", "run.yaml", "--out", "ledger.parquet", "--plot", "plan.png", "--json")
    assert pq.read_table("ledger.parquet").to_pylist() == expected
    assert [(one["insertions"], sum(one["histogram"])) for one in report["experiments"]] == [(10, 10), (6, 6), (2, 2)]
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")
    shown = cli("plan", "run.yaml", "--out", "ledger.jsonl")
    assert "█" in shown
    assert "pinned: 2 insertion(s) overlap" in shown
    assert list(map(json.loads, Path("ledger.jsonl").read_text().splitlines())) == expected


def test_a_csv_ledger_holds_no_formula_and_still_verifies(project, cli):
    renamed = ["--set", "experiments.experiments.0.name='=SUM(A1)'"]
    cli("plan", "run.yaml", *renamed, "--out", "ledger.csv")
    with open("ledger.csv", newline="") as file:
        assert {row["experiment"] for row in csv.DictReader(file)} == {"'=SUM(A1)", "between", "pinned"}
    assert cli("verify", "run.yaml", *renamed, "--ledger", "ledger.csv", "--json")["ok"]


@pytest.mark.parametrize("column", ["position", "length", "step", "item", "hash", None])
def test_verify_fails_on_a_tampered_ledger(project, cli, column):
    cli("plan", "run.yaml", "--out", "ledger.jsonl")
    assert "OK" in cli("verify", "run.yaml", "--ledger", "ledger.jsonl")
    rows = list(map(json.loads, Path("ledger.jsonl").read_text().splitlines()))
    if column is None:
        del rows[5]
    else:
        rows[5][column] += "0" if column == "hash" else 1
    write_jsonl("ledger.jsonl", rows)
    assert "FAILED" in cli("verify", "run.yaml", "--ledger", "ledger.jsonl", code=1)


def test_verify_notices_a_stream_that_lacks_its_insertions(project, cli, monkeypatch):
    monkeypatch.setattr("streamdata.insertion.overwrite._Row.write", lambda *_: None)
    assert "is not in the stream as planned" in cli("verify", "run.yaml", code=1)


@pytest.fixture
def audit(project):
    """Two ranks crash at step 12, and one rank goes on from the checkpoint of step 8."""
    states = []
    for rank in range(2):
        loader = sd.from_config("run.yaml").shard(rank, 2).loader(2, audit="audit")
        states += [loader.state_dict() for _ in islice(loader, 12) if loader.step == 8]
    with min(Path("audit").iterdir()).open("a") as torn:
        torn.write('{"rows": [48, ')
    loader = sd.from_config("run.yaml").loader(4, audit="audit", num_workers=1)
    loader.load_state_dict(states)
    list(loader)
    return sorted(Path("audit").iterdir())


def test_redone_steps_count_once(audit, cli):
    report = cli("verify", "run.yaml", "--audit", "audit", "--json")
    assert (report["ok"], report["rows"], report["redone_rows"]) == (True, 80, 16)
    assert [one["received_by_item"] for one in report["experiments"]] == [[5, 5], [3, 3], [1, 1]]
    assert cli("verify", "run.yaml", "--audit", "audit", "--until-step", 9, "--json")["redone_rows"] == 4


def test_the_audit_gives_the_final_position_of_a_boundary_insertion(audit):
    tokens = "".join(chr(token) for row in rows_of(sd.from_config("run.yaml")) for token in row)
    lines = [json.loads(line) for path in audit for line in path.read_text().split("\n")[1:-1]]
    moved = {(i["item"], i["position"]) for line in lines for i in line["insertions"] if i["experiment"] == "between"}
    assert len(moved) == 6
    assert all(tokens[position + 1 :].startswith(f"PROBE-{'AB'[item]}") for item, position in moved)


def test_verify_fails_on_a_tampered_item_file(audit, cli):
    cli("plan", "run.yaml", "--out", "ledger.parquet")
    write_jsonl("probes.jsonl", [{"text": "PROBE-A"}, {"text": "PROBE-X"}])
    assert "hash differs" in cli("verify", "run.yaml", "--ledger", "ledger.parquet", code=1)
    report = cli("verify", "run.yaml", "--audit", "audit", "--json", code=1)
    assert report["experiments"][0]["received_by_item"][1] == 0


def test_verify_fails_on_a_tampered_or_incomplete_audit(audit, cli):
    original = audit[-1].read_text()
    audit[-1].write_text(original.replace('"hashes": ["', '"hashes": ["0', 1))
    assert "line 2: the line was altered" in cli("verify", "run.yaml", "--audit", "audit", code=1)
    audit[-1].write_text("".join(original.splitlines(keepends=True)[:-1]))
    assert "4 row(s) are missing" in cli("verify", "run.yaml", "--audit", "audit", code=1)
    assert "OK" in cli("verify", "run.yaml", "--audit", "audit", "--until-step", 19)
    assert "holds no audit logs" in cli("verify", "run.yaml", "--audit", "nowhere", code=2)


def test_diff(project, cli):
    control, treatment = (rows_of(sd.from_config(name)) for name in ("control.yaml", "run.yaml"))
    differing = sum(
        a != b for one, other in zip(control, treatment, strict=True) for a, b in zip(one, other, strict=True)
    )
    report = cli("diff", "control.yaml", "run.yaml", "--json")
    assert (report["only_at_insertions"], report["differing_tokens"]) == (True, differing)
    assert "identical" in cli("diff", "run.yaml", "run.yaml")
    Path("other.yaml").write_text("include: run.yaml\nseed: 1")
    shown = cli("diff", "control.yaml", "other.yaml", code=1)
    assert "outside the ledger's spans" in shown
    assert "Settings that differ: seed" in shown
    Path("other.yaml").write_text("include: control.yaml\ntraining: {num_steps: 21}")
    assert "longer by 4 rows" in cli("diff", "control.yaml", "other.yaml", code=1)


def test_diff_compares_the_rows_of_a_states_edition(project, cli):
    control, treatment = (sd.from_config(name).with_edition(1) for name in ("control.yaml", "run.yaml"))
    with treatment.loader(4) as loader:
        loader.seek(2)
        Path("state.json").write_text(json.dumps(loader.state_dict()))
    pairs = zip(rows_of(control)[8:], rows_of(treatment)[8:], strict=True)
    differing = sum(a != b for one, other in pairs for a, b in zip(one, other, strict=True))
    for configs in (["control.yaml", "run.yaml"], ["run.yaml", "control.yaml"]):
        report = cli("diff", *configs, "--state", "state.json", "--json")
        assert (report["only_at_insertions"], report["differing_tokens"]) == (True, differing)


def test_plan_replaces_a_ledger_but_no_other_file(project, cli):
    for name in ("ledger.jsonl", "ledger.csv", "ledger.parquet") * 2:
        cli("plan", "run.yaml", "--out", name)
    before = Path("probes.jsonl").read_text()
    assert "is not a ledger" in cli("plan", "run.yaml", "--out", "web/../probes.jsonl", code=2)
    assert Path("probes.jsonl").read_text() == before


def test_verify_fails_on_an_insertion_past_the_end_of_a_finite_stream(project, cli):
    write_jsonl("pinned.jsonl", [{"text": "late", "position": 10**9}])
    only_pinned = "experiments.experiments=[{type: add-texts-from-file, file: pinned.jsonl, mode: explicit}]"
    assert "past the end" in cli("verify", "run.yaml", "--set", "training=null", "--set", only_pinned, code=1)


def test_diff_refuses_runs_whose_rows_have_another_form(project, cli):
    Path("other.yaml").write_text(
        "include: control.yaml\ntransforms: [tokenize: bytes, pack: {length: 64, isolate: true}]"
    )
    assert "isolate" in cli("diff", "control.yaml", "other.yaml", code=2)
