"""A rehearsal finds what a run will meet, and its bookmarks save work without changing a row."""

import gzip
import json
import shutil
import sys
from itertools import islice

import msgspec
import pytest

import streamdata as sd
from tests.helpers.data import batch_rows, rows_of, write_jsonl
from tests.helpers.jobs import finished, started, torchrun

NOTING = """\
import os


def note(record):
    with open(os.environ["NOTED"], "a") as file:
        file.write(".")
    if os.environ.get("STOP_AT") == str(record["id"]):
        raise ValueError("stopped")
    return True
"""
RECORDS = 6000


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a config with this length. `config.read()` tells how many records were read since it was last called."""
    for part in range(3):
        texts = [{"id": n, "text": f"{n} " * (40 + n % 30 * part)} for n in range(part, RECORDS, 3)]
        write_jsonl(tmp_path / "web" / f"{part}.jsonl", texts)
    (tmp_path / "noting.py").write_text(NOTING)
    monkeypatch.setenv("NOTED", str(noted := tmp_path / "noted"))

    def write(length, source="", folder="marks"):
        (tmp_path / "run.yaml").write_text(
            f"sources: {{web: {{path: web, {source}}}}}\n"
            "transforms: [shuffle: 512, filter: 'noting:note', tokenize: bytes, pack: 1024]\n"
            f"training: {{{length}, global_batch_size: 8, lanes: 2, bookmarks: {folder}}}\n"
        )
        return tmp_path / "run.yaml"

    def read():
        count = noted.stat().st_size if noted.exists() else 0
        noted.write_text("")
        return count

    write.read = read
    return write


def first_rows_of(path, step, overrides=()):
    loader = sd.from_config(path, overrides).loader(8)
    loader.seek(step)
    return batch_rows(islice(loader, 1))


@pytest.mark.parametrize("length", ["num_steps: 500", "epochs: 2"])
def test_a_rehearsal_reports_the_true_figures_and_is_never_done_twice(config, cli, length):
    path = config(length)
    loader = sd.from_config(path, ["training.bookmarks=null"]).loader(8)
    expected = batch_rows(loader)
    report = cli("rehearse", path, "--json")
    assert (report["ok"], report["rows"]) == (True, len(expected))
    for key in ("delivered", "tokens", "passes"):
        assert report["sources"]["web"][key] == pytest.approx(loader.stats()["web"][key], rel=0.02 * (key == "passes"))
    config.read()
    assert len(sd.from_config(path)) == len(expected) and config.read() == 0
    for step in (len(expected) // 8 - 3, 200):
        assert first_rows_of(path, step) == expected[8 * step :][:8]
        assert config.read() < RECORDS
    shown = cli("preview", path, "--step", 380, "--json")["rows"]
    assert [row["input_ids"] for row in shown] == expected[3040:3044] and config.read() < RECORDS


def test_training_writes_bookmarks_for_seek_verify_and_diff(config, cli, tmp_path):
    path = config("num_steps: 900")
    expected = batch_rows(sd.from_config(path).loader(8, audit=tmp_path / "audit"))
    assert config.read() > 2 * RECORDS
    assert first_rows_of(path, 880) == expected[7040:7048]
    assert cli("verify", path, "--audit", tmp_path / "audit", "--from-step", 890, "--json")["rows"] == 80
    assert cli("diff", path, path, "--from-step", 890, "--json")["rows"] == 80
    assert config.read() < 2 * RECORDS


def test_a_state_is_a_place_to_start_from_in_both_directions(config, cli, tmp_path):
    path = config("num_steps: 900", folder="null")
    expected, loader = rows_of(sd.from_config(path)), sd.from_config(path).loader(8)
    loader.seek(870)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    config.read()
    loader = sd.from_config(path).loader(8)
    loader.load_state_dict(json.loads((tmp_path / "state.json").read_text()))
    for step in (895, 875):
        loader.seek(step)
        assert batch_rows(islice(loader, 1)) == expected[8 * step :][:8]
    state = ["--state", tmp_path / "state.json", "--json"]
    assert cli("preview", path, *state)["rows"][0]["input_ids"] == expected[6960]
    assert cli("verify", path, "--until-step", 872, *state)["rows"] == 16
    assert config.read() < 2 * RECORDS
    assert cli("diff", path, path, *state)["rows"] == 240
    assert cli("preview", path, "--step", 3, *state)["rows"][0]["input_ids"] == expected[24]


def test_parts_and_a_stopped_rehearsal_add_up_to_the_whole(config, cli, monkeypatch):
    path = config("epochs: 1")
    whole = cli("rehearse", path, "--bookmarks", path.parent / "other", "--json")
    config.read()
    cli("rehearse", path, "--part", 0, "--parts", 2)
    assert config.read() < RECORDS * 0.7
    monkeypatch.setenv("STOP_AT", "5995")  # near the end of the other lane
    with pytest.raises(sd.DataError, match="stopped"):
        len(sd.from_config(path))
    monkeypatch.delenv("STOP_AT")
    before = config.read()
    assert cli("rehearse", path, "--json") | {"bookmarks": ""} == whole | {"bookmarks": ""}
    assert config.read() < before / 2


def test_two_jobs_write_the_same_folder_at_once(config, caplog):
    path = config("epochs: 2")
    expected = rows_of(sd.from_config(path, ["training.bookmarks=null"]))
    command = [sys.executable, "-m", "streamdata", "rehearse", path]
    with started(command) as one, started(command) as other:
        assert "damaged" not in finished(one) + finished(other)
    config.read()
    assert len(sd.from_config(path)) == len(expected) and config.read() == 0
    assert first_rows_of(path, 380) == expected[3040:3048] and config.read() < RECORDS
    assert "damaged" not in caplog.text


def test_every_bad_record_and_file_is_reported_and_each_remedy_works(config, cli, tmp_path):
    lines = (tmp_path / "web" / "1.jsonl").read_text().splitlines()
    lines[10], lines[1500] = "{oops", '{"id": 0, "text": 5}'
    (tmp_path / "web" / "1.jsonl").write_text("\n".join(lines) + "\n")
    (tmp_path / "web" / "3.jsonl.gz").write_bytes(gzip.compress(b'{"id": 0, "text": "a"}\n' * 999)[:-12])
    for _ in range(2):
        messages = [fault["message"] for fault in cli("rehearse", config("epochs: 1"), "--json", code=1)["faults"]]
        assert all(any(place in one for one in messages) for place in ("1.jsonl, line 11", "line 1501", "3.jsonl.gz"))
    (tmp_path / "web" / "3.jsonl.gz").unlink()
    assert "The run would stop" in cli("rehearse", config("epochs: 1"), code=1)
    with pytest.raises(sd.DataError, match=r"1.jsonl, line.*on_error: skip"):
        len(sd.from_config(config("epochs: 1")))
    assert "raise max_errors" in cli("rehearse", config("epochs: 1", "on_error: skip, max_errors: 0"), code=1)
    report = cli("rehearse", config("epochs: 1", "on_error: skip"), "--json")
    assert (report["sources"]["web"]["delivered"], len(report["faults"])) == (RECORDS - 2, 2)


def test_bookmarks_that_cannot_be_trusted_are_never_used(config, cli, tmp_path, caplog):
    path = config("epochs: 1")
    expected = rows_of(sd.from_config(path))
    first, second = sorted((tmp_path / "marks").rglob("*.bookmarks"))
    assert len(sd.from_config(path, ["seed=1"])) and len(list((tmp_path / "marks").iterdir())) == 2
    of_other = next(one for one in (tmp_path / "marks").rglob(second.name) if one != second)
    good = first.read_bytes()
    for damage in (good[:-9], good[:99] + bytes([good[99] ^ 1]) + good[100:], b""):
        first.write_bytes(damage)
        shutil.copy(of_other, second)
        assert rows_of(sd.from_config(path)) == expected
        assert first.read_bytes() == good
    first.write_bytes(gzip.compress(msgspec.msgpack.encode({"format_version": 3})))
    with pytest.raises(sd.StateError, match="format version 3, newer"):
        len(sd.from_config(path))


def test_a_folder_that_cannot_be_written_stops_a_count_but_not_training(config, tmp_path, caplog):
    (tmp_path / "marks").write_text("a file")
    with pytest.raises(sd.ConfigError, match=r"marks.*cannot be written"):
        len(sd.from_config(config("epochs: 1")))
    assert len(list(sd.from_config(config("num_steps: 200")).loader(8))) == 200
    assert "goes on without keeping bookmarks" in caplog.text


def test_ranks_share_a_rehearsal_and_write_to_s3(config, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    path = config("epochs: 2", folder=f"s3://{s3.bucket()}/run/marks")
    with torchrun(3, "-m", "streamdata", "rehearse", path) as process:
        assert finished(process).count("The run has") == 1
    assert 2 * RECORDS <= config.read() < 2.5 * RECORDS
    stream = sd.from_config(path)
    assert len(stream) and config.read() == 0
    assert rows_of(stream) == rows_of(sd.from_config(path, ["training.bookmarks=null"]))
