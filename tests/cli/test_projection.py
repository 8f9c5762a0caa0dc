"""What `check` and `stats` foresee of a run, against the run itself."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import yaml

import streamdata as sd
from tests.helpers.data import write_jsonl, write_shards
from tests.helpers.jobs import ROOT

SIZES = {"web": (3000, 30), "code": (400, 12), "math": (120, 6)}
TOKENS = {"by": "tokens"}
LATE = {"web": {0: 8, 60: 2}, "code": 1, "math": {0: 0, 60: 7}}


def source(name, *transforms):
    return {"path": name, "transforms": list(transforms)}


FLAT = {name: source(name) for name in SIZES}
NESTED = {
    "web": source("web"),
    "skills": {
        "sources": {"code": source("code"), "math": source("math")},
        "mix": {"weights": {"code": 1, "math": 3}, "by": "documents", "max_passes": {"math": 3}},
    },
}
SKILLS = NESTED["skills"] | {"mix": {"weights": {"code": 1, "math": 3}, "until": "all_exhausted", **TOKENS}}
BY_SCORE = {"multiply": {"by": "score", "factors": {0: 0, 1: 1, 2: 2.5}}}
LONG = {"filter": {"min_chars": 9}}
RUNS = {
    "multiply": {"sources": FLAT | {"math": source("math", {"multiply": 3})}},
    "schedule": {"mix": {"weights": LATE, **TOKENS}, "training": {"global_batch_size": {0: 8, 30: 24}}},
    "ramp": {"mix": {"weights": LATE, "ramp": True, **TOKENS}, "training": {"skip": {20: 30}}},
    "late cap": {"mix": {"weights": LATE, "max_passes": {"math": 2.5, "web": 9}, **TOKENS}},
    "cap on a late input": {"mix": {"weights": LATE | {"math": {0: 0, 60: 90}}, "max_passes": {"math": 1}, **TOKENS}},
    "nested cap": {"sources": NESTED, "mix": {"weights": {"web": 1, "skills": 1}, **TOKENS}},
    "cap on a mix": {
        "sources": NESTED,
        "mix": {"weights": {"web": 1, "skills": 1}, "max_passes": {"skills": 2}, **TOKENS},
    },
    "cap on copies": {
        "sources": FLAT | {"math": source("math", {"multiply": 2})},
        "mix": {"weights": dict.fromkeys(SIZES, 1), "max_passes": {"math": 4}, **TOKENS},
    },
    "cap on a plain mix": {
        "sources": NESTED | {"skills": {"sources": NESTED["skills"]["sources"], "transforms": [{"multiply": 1.5}]}},
        "mix": {"weights": {"web": 1, "skills": 1}, "max_passes": {"skills": 1}, **TOKENS},
    },
    "cap on a multiplied mix": {
        "sources": NESTED | {"skills": SKILLS | {"transforms": [{"multiply": 2.5}]}},
        "mix": {"weights": {"web": 1, "skills": 1}, "max_passes": {"skills": 2}, **TOKENS},
    },
    "copies by a field": {
        "sources": FLAT | {"math": source("math", BY_SCORE)},
        "mix": {"weights": dict.fromkeys(SIZES, 1), "max_passes": {"math": 2}, **TOKENS},
    },
    "copies of a mix by a field": {
        "sources": NESTED | {"skills": SKILLS | {"transforms": [BY_SCORE]}},
        "mix": {"weights": {"web": 1, "skills": 1}, "max_passes": {"skills": 2}, **TOKENS},
    },
    "caps that go early": {
        "mix": {
            "weights": {"web": {0: 0, 20: 9}, "code": 1, "math": 1},
            "max_passes": {"code": 3, "math": 3},
            **TOKENS,
        }
    },
    "padded": {
        "mix": {"weights": dict.fromkeys(SIZES, 1), "max_passes": {"math": 1.5}, **TOKENS},
        "transforms": ["shuffle", {"tokenize": "bytes"}, {"pad": 256}],
    },
    "selection": {
        "sources": {
            "web": source("web"),
            "few": NESTED["skills"]
            | {"mix": {"weights": {"code": 1, "math": 3}, **TOKENS}, "transforms": [{"take": 100}]},
        },
        "mix": {"weights": {"web": 3, "few": 1}, **TOKENS},
    },
}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = {name: write_shards(name, count, 2, tag=name, longest=longest) for name, (count, longest) in SIZES.items()}
    for path in tmp_path.glob("*/*.jsonl"):
        write_jsonl(
            path, [json.loads(line) | {"score": n % 3} for n, line in enumerate(path.read_bytes().splitlines())]
        )
    return corpus


def written(changes, path="run.yaml"):
    config = {"sources": FLAT, "transforms": ["shuffle", {"tokenize": "bytes"}, {"pack": 128}]} | changes
    config["training"] = {"num_steps": 100, "global_batch_size": 16, "lanes": 2} | changes.get("training", {})
    Path(path).write_text(yaml.safe_dump(config))
    return path


def tokens_by_step(loader):
    steps = []
    for _ in loader:
        steps.append(Counter())
        for piece in loader.documents():
            steps[-1][piece["source"]] += piece["stop"] - piece["start"]
    return steps


@pytest.mark.parametrize("name", RUNS)
def test_the_run_goes_as_foreseen(cli, name):
    config = written(RUNS[name])
    loader = sd.from_config(config).loader(8)
    batches = tokens_by_step(loader)
    sizes = [1] * 30 + [3] * 70 if name == "schedule" else [2] * 100
    remaining = iter(batches)
    steps = [sum(islice(remaining, size), Counter()) for size in sizes]
    real, report = sum(steps, Counter()), cli("stats", config, "--json")
    for foreseen in (report["sources"], cli("check", config, "--json")["sources"]):
        for label, counted in loader.stats().items():
            assert foreseen[label]["tokens_in_run"] == pytest.approx(real[label], rel=0.06)
            assert foreseen[label]["share"] == pytest.approx(real[label] / real.total(), abs=0.015)
            if name != "ramp":  # its counts leave out the rows that it skips
                assert foreseen[label]["passes"] == pytest.approx(counted["passes"], rel=0.08)
    assert len(report["phases"]) == 1 + (
        name in {"schedule", "ramp", "late cap", "cap on a late input", "caps that go early"}
    )
    for phase in report["phases"]:
        real = sum(steps[phase["first_step"] : phase["last_step"] + 1], Counter())
        assert phase["shares"] == pytest.approx({label: real[label] / real.total() for label in SIZES}, abs=0.02)


def test_check_says_which_caps_bind(cli):
    config = written(RUNS["late cap"])
    sources = cli("check", config, "--json")["sources"]
    assert {name: (found["cap"], found["cap_binds"]) for name, found in sources.items()} == {
        "code": (None, False),
        "math": (2.5, True),
        "web": (9, False),
    }
    shown = cli("check", config)
    assert "2.5, binds" in shown and "9, not reached" in shown
    assert "0 to 59" in cli("stats", config)
    assert "4 (8 with multiply), binds" in cli("check", written(RUNS["cap on copies"]))


def test_check_fails_with_a_budget_that_the_caps_can_fill(cli, corpus):
    mix = {"weights": dict.fromkeys(SIZES, 1), "max_passes": 1.5, **TOKENS}
    config = written({"mix": mix, "training": {"num_steps": 5000}})
    tokens = sum(len(record["text"].encode()) + 1 for records in corpus.values() for record in records)
    largest = cli("stats", config, "--json")["largest_budget"]
    assert 0.93 < largest["num_tokens"] / (1.5 * tokens) < 0.97
    shown = cli("check", config, code=2)
    assert shown.count("1.5, binds") == 3
    assert "cannot fill the run" in shown and "valid" not in shown
    steps = int(shown.partition("tokens, or ")[2].split()[0])
    assert steps == pytest.approx(largest["num_steps"], rel=0.05)
    assert "max_passes:" not in cli("check", config, "--set", f"training.num_steps={steps}")
    assert "barely fill" in cli("check", config, "--set", f"training.num_steps={round(steps * 1.02)}")
    with pytest.raises(sd.DataError, match="cannot fill"):
        list(sd.from_config(config, [f"training.num_steps={round(steps * 1.1)}"]).loader(16))
    assert sum(1 for _ in sd.from_config(config, [f"training.num_steps={steps}"]).loader(16)) == steps


def test_a_continued_run_has_what_is_left_of_a_cap_on_a_filtered_source(cli):
    settings = {
        "sources": FLAT | {"code": source("code", BY_SCORE)},
        "mix": {"weights": {"web": 1, "code": 1, "math": 0}, "max_passes": {"code": 1}, **TOKENS},
    }
    first = sd.from_config(written(settings, "first.yaml")).loader(16)
    list(islice(first, 70))
    Path("state.json").write_text(json.dumps(first.state_dict()))
    config = written(settings | {"training": {"continue_from": "state.json"}})
    real = sum(tokens_by_step(sd.from_config(config).loader(16)), Counter())
    code = cli("check", config, "--json")["sources"]["code"]
    assert code["passes_before"] == pytest.approx(3 * 0.7, abs=0.1)
    assert code["tokens_in_run"] == pytest.approx(real["code"], rel=0.1)


def test_a_continued_run_has_what_is_left_of_a_cap(cli):
    mix = {"weights": dict.fromkeys(SIZES, 1), "max_passes": {"math": 4}, **TOKENS}
    first = sd.from_config(written({"mix": mix}, "first.yaml")).loader(16)
    list(islice(first, 65))
    Path("state.json").write_text(json.dumps(first.state_dict()))
    config = written({"mix": mix, "training": {"continue_from": "state.json"}})
    real = sum(tokens_by_step(sd.from_config(config).loader(16)), Counter())
    math = cli("check", config, "--json")["sources"]["math"]
    assert (math["passes_before"], math["passes"]) == pytest.approx((2.6, 1.4), abs=0.1)
    assert math["tokens_in_run"] == pytest.approx(real["math"], rel=0.08)


@pytest.mark.parametrize("length", [{"num_steps": 150}, {"num_steps": None, "epochs": 1}])
def test_a_continued_run_without_weights_begins_with_what_is_left(cli, length):
    first = sd.from_config(written({"sources": {"web": source("web")}}, "first.yaml")).loader(16)
    list(first)
    Path("state.json").write_text(json.dumps(first.state_dict()))
    config = written({"training": {"continue_from": "state.json", **length}})
    real = sum(tokens_by_step(sd.from_config(config).loader(16)), Counter())
    foreseen = {name: source["tokens_in_run"] for name, source in cli("stats", config, "--json")["sources"].items()}
    assert foreseen == pytest.approx(real, rel=0.06)


def test_a_small_source_beside_a_large_one_is_counted_exactly(cli):
    write_shards("large", 30_000, longest=3)
    write_jsonl("tiny.jsonl", [{"text": "abc"}] * 3)
    config = written({"sources": {"large": source("large"), "tiny": source("tiny.jsonl")}})
    report = cli("stats", config, "--limit", 500, "--json")
    assert report["estimated"] and report["sources"]["tiny"]["tokens"] == 12


@pytest.mark.parametrize("transforms", [[LONG], ["shuffle", LONG], [LONG, "shuffle"]])
def test_an_estimate_does_not_count_what_is_read_ahead(cli, transforms):
    write_jsonl("large.jsonl", [{"text": "x" * (5 + n % 2 * 20)} for n in range(40_000)])
    config = written({"sources": {"large": source("large.jsonl")}, "transforms": transforms})
    large = cli("stats", config, "--limit", 300, "--json")["sources"]["large"]
    counts = (large["records"], large["drops"]["min_chars"], large["delivered"])
    assert counts == pytest.approx((40_000, 20_000, 20_000), rel=0.05)


@pytest.mark.parametrize("seed", [42, 2])
def test_the_budget_that_is_named_for_a_run_of_few_documents_fits(cli, seed):
    config, settings = ROOT / "configs/two_stage/stage1.yaml", ["mix.max_passes.web=0.5", f"seed={seed}"]
    largest = cli("stats", config, *(f"--set={setting}" for setting in settings), "--json")["largest_budget"]
    loader = sd.from_config(config, [*settings, f"training.num_tokens={largest['num_tokens']}"]).loader(8)
    assert sum(1 for _ in loader) == largest["num_steps"] > 150


def test_the_two_stage_recipe_goes_as_foreseen(cli, monkeypatch):
    for stage in ("stage1.yaml", "stage2.yaml"):
        config = ROOT / "configs" / "two_stage" / stage
        foreseen, loader = cli("check", config, "--json")["sources"], sd.from_config(config).loader(8)
        real = sum(tokens_by_step(loader), Counter())
        assert {name: source["tokens_in_run"] for name, source in foreseen.items()} == pytest.approx(real, rel=0.05)
        Path("state.json").write_text(json.dumps(loader.state_dict()))
        monkeypatch.setenv("STAGE1_STATE", str(Path("state.json").resolve()))


def test_an_epoch_of_a_weighted_mix_counts_the_records_that_it_uses(cli):
    weights = {"weights": {"web": 1, "code": 1, "math": 2}, "by": "documents"}
    config = written({"mix": weights, "training": {"num_steps": None, "epochs": 1}})
    records = {name: source["records"] for name, source in cli("stats", config, "--json")["sources"].items()}
    assert records == pytest.approx({"web": 60, "code": 60, "math": 120}, abs=3)
