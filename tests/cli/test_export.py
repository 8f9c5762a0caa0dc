import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import rows_of, write_jsonl
from tests.helpers.jobs import ROOT


def test_the_mixed_text_is_exported_in_stream_order(project, cli):
    cli("export", "control.yaml", "mixed.jsonl", "--before", "tokenize")
    cli("export", "control.yaml", "mixed.parquet", "--before", "tokenize")
    exported = list(map(json.loads, Path("mixed.jsonl").read_text().splitlines()))
    mix = sd.interleave({"web": sd.source("web").filter(min_chars=40), "terms": sd.source("terms").multiply(3)})
    assert exported == pq.read_table("mixed.parquet").to_pylist() == [{"text": r["text"]} for r in mix.shuffle()]


def test_text_that_is_mixed_by_tokens_is_exported_in_those_shares(project, cli):
    mix = "mix={weights: {web: 1, terms: 1}, by: tokens}"
    cli("export", "control.yaml", "out", "--before", "tokenize", "--columns", "*", "--set", mix)
    sizes = Counter()
    for record in sd.source("out"):
        sizes[record["id"][0]] += len(record["text"].encode()) + 1
    assert sizes["t"] == pytest.approx(sizes["d"], rel=0.05)


def test_conversations_that_are_mixed_by_tokens_are_exported_as_they_were(project, cli):
    chats = [{"prompt": "Hi", "completion": f"Hello {n}"} for n in range(3)]
    write_jsonl("chats.jsonl", chats)
    Path("chats.yaml").write_text(
        "sources: {a: {path: chats.jsonl}, b: {path: chats.jsonl}}\n"
        "mix: {weights: {a: 1, b: 1}, by: tokens}\n"
        "transforms: [chat: bytes, pad: 64]"
    )
    cli("export", "chats.yaml", "text.jsonl", "--before", "tokenize")
    assert sorted(sd.source("text.jsonl"), key=str) == sorted(chats * 2, key=str)


def test_token_shards_read_back_as_the_same_rows(project, cli, s3):
    longer = ["--set", "training.num_steps=200"]
    expected = rows_of(sd.from_config("run.yaml", longer[1:]))
    files = cli("export", "run.yaml", "shards", "--shard-size", 0.03, *longer, "--json")["files"]
    assert len(files) > 1
    assert np.concatenate([np.load(file) for file in files]).tolist() == expected
    url = f"s3://{s3.bucket()}/shards"
    cli("export", "run.yaml", "--out", url, "--storage-option", f"endpoint_url={s3.endpoint}", *longer)
    assert rows_of(sd.source(url, format="tokens", storage_options=s3.options).pack(64)) == expected


def test_labels_are_never_lost_in_an_export(tmp_path, cli):
    config = ROOT / "configs" / "korean_medical_sft.yaml"
    assert "Use --format parquet" in cli("export", config, tmp_path / "ids", code=2)
    cli("export", config, tmp_path / "rows.parquet")
    again = sd.source(tmp_path / "rows.parquet", format="tokens").pad(1024)
    assert rows_of(again, "labels") == rows_of(sd.from_config(config), "labels")


def test_nothing_is_overwritten_unasked(project, cli):
    cli(
        "export",
        "control.yaml",
        "out",
        "--before",
        "tokenize",
        "--shard-size",
        0.001,
        "--set",
        "sources.terms.transforms.multiply=50",
    )
    Path("out/notes.md").write_text("mine")
    assert "already exists" in cli("export", "control.yaml", "out", code=2)
    cli("export", "control.yaml", "out", "--overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == ["_SUCCESS", "notes.md", "part-00000.npy"]
    assert "this stream reads" in cli("export", "control.yaml", "web", "--overwrite", code=2)


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_an_export_that_fails_leaves_the_earlier_one_and_nothing_else(project, cli, name):
    arguments = [
        "export",
        "control.yaml",
        f"exports/{name}",
        "--before",
        "tokenize",
        "--set",
        "transforms.0={take: 9999}",
    ]
    arguments += ["--set", "sources.terms.transforms.multiply=200", "--shard-size", 0.001]
    cli(*arguments)
    before = {path: path.read_bytes() for path in Path("exports").rglob("*") if path.is_file()}
    with open("web/part-002.jsonl", "a") as file:
        file.write("broken\n")
    assert "invalid JSON" in cli(*arguments, "--overwrite", code=2)
    assert {path: path.read_bytes() for path in Path("exports").rglob("*") if path.is_file()} == before


def test_a_misspelt_column_is_an_error(project, cli):
    assert "titel" in cli(
        "export", "control.yaml", "a.jsonl", "--before", "tokenize", "--columns", "text,titel", code=2
    )
    assert not Path("a.jsonl").exists()
