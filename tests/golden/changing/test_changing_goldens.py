"""Rows, states and bookmarks that version 1.1.0 gave for runs that change. Nothing here is ever regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import streamdata as sd
from tests.golden.golden_streams import row_digests

HERE = Path(__file__).parent


@pytest.fixture
def folder(tmp_path):
    """A copy, since training adds to the bookmarks."""
    return shutil.copytree(HERE.parent, tmp_path / "golden", ignore=shutil.ignore_patterns("__pycache__")) / HERE.name


@pytest.mark.parametrize("bookmarks", ["bookmarks", "null"])
@pytest.mark.parametrize("name", ["skipping", "epochs", "after_steps", "after_epochs"])
def test_a_config_gives_the_same_rows_and_its_state_resumes(folder, name, bookmarks):
    rows, state = (
        json.loads((HERE / "rows.json").read_text())[name],
        json.loads((HERE / f"{name}.state.json").read_text()),
    )
    kept = folder / bookmarks if bookmarks != "null" else None
    stream = sd.from_config(folder / f"{name}.yaml", {"training.bookmarks": kept})
    loader = stream.with_edition(1).loader()
    loader.seek(state["step"])
    assert row_digests(loader) == rows[state["row"] :]
    loader = stream.loader()
    loader.load_state_dict(state)
    assert row_digests(loader) == rows[state["row"] :]
    assert row_digests(stream.with_edition(1).loader()) == rows


@pytest.mark.parametrize("name", ["skipping", "epochs"])
def test_the_stored_bookmarks_are_found_and_need_no_more_work(folder, name, cli, caplog):
    def written():
        return {path: path.stat().st_mtime_ns for path in (folder / "bookmarks").rglob("*")}

    before = written()
    assert cli("rehearse", folder / f"{name}.yaml", "--set", "edition=1", "--json")["ok"]
    assert (written(), caplog.text) == (before, "")
