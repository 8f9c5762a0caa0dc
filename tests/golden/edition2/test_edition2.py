"""What version 2.0.0 gave and stored. If one of these fails, mend the code: nothing here is ever regenerated."""

import shutil
import sys

import pytest

from tests.golden.edition2.streams import HERE, bookmarked, stored, streams
from tests.golden.golden_streams import row_digests
from tests.golden.test_golden import write_large


@pytest.mark.parametrize("name", sorted(streams(None, None)))
def test_the_rows_are_the_same_and_the_state_resumes(name, tmp_path):
    make = streams(write_large(tmp_path / "golden-large.jsonl"), None)[name]
    rows, state = stored(name).values()
    # Another Python cannot tell that flat_map's function is the same, so it gives partly used parents again.
    if sys.version_info[:2] == (3, 11) or not name.startswith("study_continued"):
        assert row_digests(make().with_edition(2).loader()) == rows
    loader = make().loader()
    loader.load_state_dict(state)
    assert row_digests(loader) == rows[state["row"] :]


@pytest.mark.parametrize("name", ["steps", "epochs"])
def test_the_bookmarks_are_used(name, tmp_path, caplog):
    def written():
        return {path: path.stat().st_mtime_ns for path in kept.rglob("*")}

    kept = shutil.copytree(HERE / "bookmarks", tmp_path / "kept")
    before, stream = written(), bookmarked(tmp_path, kept)[name]
    assert list(kept.glob(f"{stream._run.bookmarks.blank(0, 0).stream}/*"))
    loader = stream.loader()
    loader.seek(20)
    assert written() == before and "damaged" not in caplog.text
    assert row_digests(loader) == stored(f"bookmarked_{name}")["rows"][20 * 8 :]


def test_the_ledger_and_the_audit_still_verify(cli):
    kept = ["--audit", HERE / "audit", "--ledger", HERE / "stored" / "audited.csv"]
    report = cli("verify", HERE / "audited.yaml", *kept, "--json")
    assert report["ok"] and report["rows"] == 84
