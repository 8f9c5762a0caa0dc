"""Rows, states and ledgers of the options for contamination studies. Nothing here is ever regenerated."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from tests.golden.golden_streams import row_digests

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["clean", "conversations"])
def test_a_config_gives_the_same_rows_and_its_state_resumes(name):
    stored, stream = json.loads((HERE / "stored" / f"{name}.json").read_text()), sd.from_config(HERE / f"{name}.yaml")
    assert row_digests(stream.with_edition(1).loader(1)) == stored["rows"]
    loader = stream.loader(1)
    loader.load_state_dict(json.loads((HERE / "stored" / f"{name}.state.json").read_text()))
    assert row_digests(loader) == stored["rows"][stored["rows_before_state"] :]


@pytest.mark.parametrize("ledger", ["clean.parquet", "clean.csv", "clean.jsonl", "conversations.csv"])
def test_a_ledger_still_verifies(ledger):
    config = (HERE / ledger).with_suffix(".yaml")
    result = CliRunner().invoke(app, ["verify", str(config), f"--ledger={HERE / 'stored' / ledger}"])
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "OK: no differences.")
