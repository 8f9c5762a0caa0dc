"""The columns in `keep`, in previews and exports."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.helpers.data import byte_ids, write_jsonl

PAGES = [{"text": f"page {n} " * (1 + n % 3), "url": f"물/{n}", "q": {"scores": [n / 2]}} for n in range(300)]
NOTES = [{"text": f"note {n}"} for n in range(20)]
KEPT = {tuple(byte_ids(page["text"])): {"url": page["url"], "q.scores": page["q"]["scores"]} for page in PAGES}
KEPT |= {tuple(byte_ids(note["text"])): {"url": None, "q.scores": None} for note in NOTES}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("pages.jsonl", PAGES)
    write_jsonl("notes.jsonl", NOTES)
    Path("run.yaml").write_text(
        """
        sources:
          pages: {path: pages.jsonl, transforms: [tokenize: {tokenizer: bytes, keep: [url, q.scores]}]}
          notes: {path: notes.jsonl, transforms: [tokenize: bytes]}
        transforms: [shuffle, pack: {length: 64, strategy: best_fit}]
        training: {num_steps: 80, global_batch_size: 4, lanes: 2}
        """
    )


def exported(cli, name, *arguments):
    cli("export", "run.yaml", name, *arguments)
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return list(map(json.loads, Path(name).read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("shape", [[], ["--set=transforms.1={pad: 64}"], ["--set=transforms=[shuffle]"]])
def test_preview_shows_them_with_each_document(cli, shape):
    for row in cli("preview", "run.yaml", "-n", 40, *shape, "--json")["rows"]:
        for part in (part for part in row["segments"] if part["kind"] == "document"):
            assert part["columns"] == KEPT[tuple(row["input_ids"][part["offset"] :][: part["tokens"]])]
    shown = cli("preview", "run.yaml", *shape)
    assert "    url: 물/" in shown and "None" not in shown


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("shape", [["--before", "pack"], ["--set=transforms.1={pad: 64}"]])
def test_an_export_of_single_records_has_them_beside_the_ids(cli, name, shape):
    records = exported(cli, name, *shape)
    assert len(records) == 320
    for record in records:
        assert {key: record[key] for key in ("url", "q.scores")} == KEPT[tuple(record["input_ids"])]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_export_of_packed_rows_has_them_for_each_document(cli, name):
    rows = exported(cli, name)
    assert len(rows) == 320
    for row in rows:
        assert sum(piece["stop"] - piece["start"] for piece in row["documents"]) == 64 - row["labels"].count(-100)
        for piece in row["documents"]:
            assert piece["columns"] == KEPT[tuple(row["input_ids"][piece["start"] : piece["stop"]])]


def test_an_export_of_text_has_them_and_one_of_ids_says_that_it_cannot(cli):
    assert sorted(exported(cli, "text.jsonl", "--before", "tokenize"), key=str) == sorted(PAGES + NOTES, key=str)
    assert "they lack url, q.scores" in cli("export", "run.yaml", "ids", "--set=transforms.1={pack: 64}")
