"""Rows that version 1.0.0 gave, and states that it saved at several moments of each run. None is ever regenerated."""

import gzip
import json

import pytest

from tests.golden.golden_streams import HERE, STREAMS, row_digests
from tests.golden.test_golden import write_large


@pytest.mark.parametrize("name", sorted(STREAMS))
def test_the_rows_are_the_same_and_every_state_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LARGE", str(write_large(tmp_path / "golden-large.jsonl")))
    stored = json.loads(gzip.decompress((HERE / "more" / "stored" / f"{name}.json.gz").read_bytes()))
    stream = STREAMS[name]()
    for epoch, rows in stored["rows_by_epoch"].items():
        assert row_digests(stream.with_edition(1).with_epoch(int(epoch)).loader()) == rows
    for moment, saved in stored["moments"].items():
        loader = stream.loader()
        loader.load_state_dict(saved["state"])
        assert row_digests(loader) == stored["rows_by_epoch"][str(saved["epoch"])][saved["row"] :], moment
