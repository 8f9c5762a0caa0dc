"""What `preview` says of a config or a folder before it shows rows, and `--tokenizer`."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers.data import BYTES_EOS, byte_ids, write_jsonl, write_shards
from tests.helpers.proxy import Proxy

TURNS = [{"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "Left."}]


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def test_a_config_opens_with_its_sources(project, cli):
    web, terms = size_of("web"), size_of("terms")
    sources = cli("preview", "control.yaml", "--json")["sources"]
    assert {name: (source["files"], source["bytes"]) for name, source in sources.items()} == {
        "terms": (1, terms),
        "web": (3, web),
    }
    assert sources["terms"]["share"] == pytest.approx(3 * terms / (web + 3 * terms), abs=1e-5)
    schedule = "mix={weights: {web: {0: 9, 15: 2}, terms: {0: 1, 15: 8}}, by: tokens}"
    assert "10.0% of tokens, 80.0% at step 15" in cli("preview", "control.yaml", "--set", schedule)
    assert "10.0% of tokens, 80.0% at step 15" in cli(
        "preview", "control.yaml", "--set", schedule, "--set=mix.ramp=true"
    )


def test_the_summary_comes_before_any_tokenizer_is_loaded(project, cli):
    np.save("ids.npy", np.arange(9, dtype=np.uint16))
    shards = "sources.ids={path: ids.npy, format: tokens, tokenizer: ./absent.json, separator: <eos>}"
    for arguments, line in [
        (["control.yaml", "--set", "transforms.tokenize=./absent.json"], "terms  "),
        (["control.yaml", "--set", shards], "ids  "),
        (["web", "--tokenizer", "./absent.json"], "id, text"),
    ]:
        summary, _, error = cli("preview", *arguments, code=2).partition("Error: ")
        assert line in summary and "absent.json" in error


def test_every_source_shows_a_document_as_the_run_would_have_it(project, cli):
    write_jsonl("rare.jsonl", [{"text": "no"}, {"text": "a rare one"}])
    write_jsonl("none.jsonl", [{"text": "no"}])
    inner = ", ".join(f"{name}: {{path: {name}.jsonl}}" for name in ("rare", "none"))
    settings = [f"--set=sources.small={{sources: {{{inner}}}, transforms: [filter: {{min_chars: 3}}]}}"]
    settings += ["--set=mix={weights: {web: 1, terms: 0, small: 0}, by: tokens}"]
    others = cli("preview", "control.yaml", *settings, "--json")["other_sources"]
    assert list(others) == ["none", "rare", "terms"] and others["none"] is None
    assert others["rare"]["input_ids"] == byte_ids("a rare one")
    assert others["terms"]["input_ids"] == byte_ids(project["terms"][0]["text"])
    assert "▸ rare: rare.jsonl, line 2\n    a rare one<eos>" in cli("preview", "control.yaml", *settings)


def test_a_bucket_opens_with_all_that_it_holds_and_a_config_lists_it_once(tmp_path, s3, cli):
    write_shards(tmp_path / "corpus" / "train", 20, files=2)
    write_jsonl(tmp_path / "corpus" / "train" / "z.jsonl", [{"text": "a", "late": 1}])
    (tmp_path / "corpus" / "test").mkdir()
    pq.write_table(pa.table({"question": ["why"], "score": [1]}), tmp_path / "corpus/test/a.parquet")
    (tmp_path / "corpus/test/b.jsonl.gz").write_bytes(packed := gzip.compress(b'{"body": "x"}\n'))
    url = s3.upload(tmp_path / "corpus")
    shown = cli("preview", url, "--set", f"storage_options.endpoint_url={s3.endpoint}", "--json")
    assert [tuple(group.values()) for group in shown["contents"]] == [
        ("test", "jsonl (gz)", 1, len(packed), ["body"]),
        ("test", "parquet", 1, (tmp_path / "corpus/test/a.parquet").stat().st_size, ["question", "score"]),
        ("train", "jsonl", 3, size_of(tmp_path / "corpus/train"), ["id", "text", "late"]),
    ]
    with Proxy(s3.endpoint) as proxy:
        source = {"path": f"{url.rstrip('/')}/train", "storage_options": {"endpoint_url": proxy.url}}
        (config := tmp_path / "run.yaml").write_text(json.dumps({"sources": {"web": source}}))
        cli("check", config)
        requests = len(proxy.log)
        cli("preview", config)
        assert len(proxy.log) <= 2 * requests


def test_a_folder_that_is_no_one_source_still_shows_what_it_holds(tmp_path, cli):
    for number in range(40):
        write_jsonl(tmp_path / "data" / f"day{number}" / "a.jsonl", [{"text": "x" * number}])
    (tmp_path / "data" / "notes.txt").write_text("About the data.\n" * 9)
    shown = cli("preview", tmp_path, code=2)
    assert "data/day39 " in shown and "11 smaller" in shown and "Choose with a pattern" in shown


@pytest.mark.parametrize(
    ("record", "flags", "text"),
    [
        ({"text": "물 a", "title": "a longer title"}, [], "물 a<eos>"),
        ({"id": "7", "body": "the longest"}, [], "the longest<eos>"),
        ({"id": "7", "text": "other"}, ["--column", "id"], "7<eos>"),
        ({"input_ids": [104, 105]}, [], "hi"),
        ({"prompt": "2+2=", "completion": "4"}, [], "2+2=4<eos>"),
        ({"messages": TURNS}, [], "user: Which way?<eos>assistant: Left.<eos>"),
    ],
)
def test_any_file_is_shown_as_tokens(tmp_path, cli, record, flags, text):
    arguments = ["preview", write_jsonl(tmp_path / "a.jsonl", [record]), "--tokenizer", "bytes", *flags]
    (row,) = cli(*arguments, "--json")["rows"]
    assert row["input_ids"] == [byte or BYTES_EOS for byte in text.replace("<eos>", "\0").encode()]
    assert "".join(row["tokens"]) == text and len(row["tokens"]) == len(row["input_ids"])
    assert f"ids: {' '.join(map(str, row['input_ids']))}\n" in cli(*arguments)


def test_pairs_and_shards_are_shown_as_tokens_and_mistakes_have_a_remedy(project, cli):
    write_jsonl("pairs.jsonl", [{"prompt": "Sky?", "chosen": " Blue", "rejected": " Plaid"}])
    assert "Plaid" in cli("preview", "pairs.jsonl", "--tokenizer", "bytes")
    np.save("ids.npy", np.array(byte_ids("stored"), dtype=np.uint16))
    assert "s│t│o│r│e│d│<eos>" in cli("preview", "ids.npy", "--tokenizer", "bytes")
    assert "--column" in cli("preview", write_jsonl("n.jsonl", [{"n": 1}]), "--tokenizer", "bytes", code=2)
    assert "--set transforms.tokenize" in cli("preview", "run.yaml", "--tokenizer", "bytes", code=2)
