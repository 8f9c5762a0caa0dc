"""What version 1.1.0 gave and stored under the defaults that edition 2 changed. Nothing here is ever regenerated."""

import json
import shutil
import sys

import pytest

import streamdata as sd
from tests.golden.edition1.streams import HERE, chats, stored, streams
from tests.golden.golden_streams import row_digests
from tests.golden.test_golden import write_large

WRONG_IN_EDITION_1 = {"weighted_epochs", "weighted_multiplied", "weighted_nested", "weighted_finite"}
WRONG_IN_EDITION_1 |= {"sample", "holdout", "chat_pack"}


@pytest.fixture
def made(tmp_path):
    return streams(write_large(tmp_path / "golden-large.jsonl"), shutil.copytree(HERE / "bookmarks", tmp_path / "kept"))


@pytest.mark.parametrize("name", sorted(streams(None, None)))
def test_a_state_brings_its_edition_and_naming_that_gives_the_old_rows(made, name, caplog):
    rows, state = stored(name).values()
    loader = made[name]().loader()
    loader.load_state_dict(state)
    assert ("edition 1" in caplog.text and "continue_from" in caplog.text) == (name in WRONG_IN_EDITION_1)
    saved_again = json.loads(json.dumps(loader.state_dict()))
    assert row_digests(loader) == rows[state["row"] :]
    loader = made[name]().loader()
    loader.load_state_dict(saved_again)
    assert row_digests(loader) == rows[state["row"] :]
    if name != "validation":  # whose last step no longer repeats rows
        assert row_digests(made[name]().with_edition(1).loader()) == rows


@pytest.mark.parametrize("name", ["weighted_epochs", "shuffle", "study_continued_twice"])
def test_old_bookmarks_are_used_once_a_state_has_brought_their_edition(made, name, tmp_path):
    def written():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "kept").rglob("*")}

    if name.startswith("study") and sys.version_info[:2] != (3, 11):
        pytest.skip("bookmarks of a stream with a function hold for one minor version of Python")
    (rows, state), before = stored(name).values(), written()
    loader = made[name]().loader()
    loader.load_state_dict(state)
    loader.seek(state["step"] + 1)
    assert written() == before
    assert row_digests(loader) == rows[state["row"] + 8 :]


def test_a_stream_that_names_another_edition_refuses_the_state(made):
    with pytest.raises(sd.StateError, match=r"(?s)edition: 1 in the state, 2 now.*continue_from"):
        made["shares"]().with_edition(2).loader().load_state_dict(stored("shares")["state"])


def test_what_only_edition_2_would_refuse_does_not_keep_a_state_from_loading():
    stream = chats().pack(16).epochs(1, global_batch_size=4)  # no conversation fits such a row whole
    old = stream.with_edition(1).loader(4)
    expected, loader = row_digests(old), stream.loader(4)
    old.seek(2)
    loader.load_state_dict(old.state_dict())
    assert row_digests(loader) == expected[2:]
    with pytest.raises(sd.DataError, match="no rows"):
        list(stream.loader(4))


def test_an_audit_brings_its_edition(cli):
    kept = ["--audit", HERE / "audit", "--ledger", HERE / "stored" / "audited.csv"]
    assert cli("verify", HERE / "audited.yaml", *kept, "--json")["ok"]
    assert not cli("verify", HERE / "audited.yaml", *kept, "--set", "edition=2", "--json", code=1)["ok"]


def test_validation_follows_the_rule_of_a_resumed_or_continued_run(made):
    old = row_digests(made["holdout"]().with_edition(1).validation().loader())
    resumed = made["holdout"]()
    made_early = resumed.validation().loader()
    assert row_digests(made_early) != old
    resumed.loader().load_state_dict(stored("holdout")["state"])
    continued = made["holdout"]().continue_from(stored("holdout")["state"])
    for loader in (made_early, resumed.validation().loader(), continued.validation().loader()):
        assert row_digests(loader) == old
    assert set(row_digests(continued.loader())) == set(stored("holdout")["rows"])
