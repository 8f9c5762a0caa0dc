import json
from collections import Counter

import pytest
import yaml
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from tests.helpers.data import batch_rows, rows_of, write_jsonl, write_shards

ITEMS = [
    {"id": "007", "q": "Who?", "a": "Ana", "dose": 1, "split": "test"},
    {"id": "x", "q": "Unused", "split": "train"},
    {"id": "=1+1", "q": "Où?", "a": "Ici", "dose": 0, "split": "test"},
    {"id": "=NA", "q": "When?", "a": "Noon", "dose": "4", "split": "test"},
    {"id": "2020-01-01", "q": "Why?", "a": "Tide", "dose": 16.0, "split": "test"},
]
DOSES = {
    "type": "add-texts-from-file",
    "template": "Q: {{ q }} A: {{ a }}",
    "filter": {"field": "split", "eq": "test"},
    "repetitions_key": "dose",
    "id_key": "id",
}


@pytest.fixture
def control(tmp_path):
    write_shards(tmp_path / "web", 50)
    return sd.source(tmp_path / "web").tokenize("bytes").pack(64).steps(20, global_batch_size=4)


def test_each_picked_item_is_rendered_and_inserted_as_often_as_it_says(tmp_path, control):
    stream = control.inject(DOSES | {"file": write_jsonl(tmp_path / "items.jsonl", ITEMS)})
    ledger, expected = list(stream.ledger()), [token for row in rows_of(control) for token in row]
    doses = {(0, 1, "007"): 1, (3, 4, "=NA"): 4, (4, 5, "2020-01-01"): 16}
    assert Counter((one["item"], one["line"], one["id"]) for one in ledger) == doses
    for one in ledger:
        text = "Q: {q} A: {a}".format(**ITEMS[one["item"]])
        expected[one["position"] : one["position"] + one["length"]] = [256, *text.encode(), 256]
    assert [token for row in rows_of(stream) for token in row] == expected


def test_equal_counts_give_the_positions_of_repetitions_and_only_id_key_adds_a_column(tmp_path, control):
    file = write_jsonl(tmp_path / "items.jsonl", [{"text": f"item {n}", "dose": 3, "n": 700 + n} for n in range(9)])
    plain = {"type": "add-texts-from-file", "file": file}
    before = control.inject(plain | {"repetitions": 3}).ledger().to_arrow()
    after = control.inject(plain | {"repetitions_key": "dose", "id_key": "n"}).ledger().to_arrow()
    assert after.drop_columns("id") == before
    assert after["id"].to_pylist() == [700 + item for item in before["item"].to_pylist()]


def test_a_filter_picks_explicit_items_and_numbers_run_through_a_long_file(tmp_path, control):
    file = write_jsonl(tmp_path / "items.jsonl", [{"text": "x", "position": n} for n in range(900)])
    picked = {"type": "add-texts-from-file", "file": file, "mode": "explicit", "filter": lambda r: r["position"] > 897}
    assert [(one["item"], one["position"]) for one in control.inject(picked).ledger()] == [(898, 898), (899, 899)]


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_ledgers_verify_with_ids_and_without_and_a_changed_id_shows(tmp_path, control, extension):
    write_jsonl(tmp_path / "items.jsonl", ITEMS)
    (tmp_path / "terms.txt").write_text("Who\n")
    other = {"type": "add-texts-from-file", "file": "items.jsonl", "key": "q", "name": "NA"}
    config = {
        "sources": {"web": {"path": "web", "transforms": [{"tokenize": "bytes"}, {"pack": 64}]}},
        "training": {"num_steps": 20, "global_batch_size": 4},
        "experiments": [
            DOSES | {"file": "items.jsonl"},
            other | {"filter": {"column": "q", "terms_file": "terms.txt"}},
        ],
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    without = "--set=experiments.0.id_key=null"

    def run(command, *arguments):
        return CliRunner().invoke(app, [command, str(tmp_path / "run.yaml"), *arguments])

    ledger, older = (tmp_path / f"{name}.{extension}" for name in ("ledger", "older"))
    summary = json.loads(run("plan", f"--out={ledger}", "--json").stdout)["experiments"][0]
    assert [summary[key] for key in ("items", "filtered", "dropped", "insertions")] == [4, 1, 0, 21]
    run("plan", f"--out={older}", without)
    for arguments in ([f"--ledger={ledger}"], [f"--ledger={older}"], [f"--ledger={ledger}", without]):
        assert run("verify", *arguments).exit_code == 0
    write_jsonl(tmp_path / "items.jsonl", [ITEMS[0] | {"id": "7"}, *ITEMS[1:]])
    assert "id differs in 1 row(s)" in run("verify", f"--ledger={ledger}").stdout


def test_a_dose_that_changes_behind_a_state_is_refused(tmp_path, control):
    file = write_jsonl(tmp_path / "items.jsonl", ITEMS)
    batch_rows(loader := control.inject(DOSES | {"file": file}).loader(4))
    write_jsonl(file, [ITEMS[0] | {"dose": 2}, *ITEMS[1:]])
    with pytest.raises(sd.StateError, match="insertion"):
        control.inject(DOSES | {"file": file}).loader(4).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ({"dose": 2.5}, {}, "line 1: the count 2.5 is not a whole number"),
        ({"dose": -1}, {}, "line 1: the count -1"),
        ({"dose": True}, {}, "line 1: the count True"),
        ({"dose": 2**62}, {}, "asks for more than"),
        ({"id": None}, {}, "line 1: the id None"),
        ({"a": None}, {}, "line 1: format failed"),
        ({"split": "dev"}, {}, "no items that pass its filter"),
        ({}, {"repetitions_key": "times"}, "line 1: the record has no 'times'"),
        ({}, {"repetitions": 2}, "remove one"),
        ({}, {"key": "q"}, "give one of them"),
        ({}, {"template": "{q}"}, "templates are Jinja"),
        ({}, {"type": "add-tokens-from-file"}, "must be add-texts-from-file"),
        ({}, {"filter": {"feild": "split"}}, "Did you mean 'field'"),
    ],
)
def test_mistakes_are_named(tmp_path, control, item, options, message):
    file = write_jsonl(tmp_path / "items.jsonl", [ITEMS[0] | item])
    with pytest.raises(sd.StreamDataError, match=message):
        control.inject(DOSES | {"file": file} | options).ledger()
