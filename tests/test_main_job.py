"""Raw text to packed rows, against plain lists and the reference tokenizer."""

import pickle
import re
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import streamdata as sd
from tests.helpers.data import batch_rows, byte_ids, naive_rows, rows_of, write_jsonl, write_shards
from tests.helpers.jobs import ROOT, run_script


@pytest.fixture
def records(tmp_path):
    return write_shards(tmp_path / "web", 300, files=4)


def documents_in(rows, eos):
    documents, current = [], []
    for token in (token for row in rows for token in row):
        current.append(token)
        if token == eos:
            documents.append(tuple(current))
            current = []
    return [document for document in documents if len(document) > 1]


def test_rows_equal_the_naive_pipeline(tmp_path, records, gpt2):
    stream = (
        sd.source(tmp_path / "web")
        .filter(min_chars=40)
        .map(lambda record: {**record, "text": record["text"].upper()})
        .format("{{ id }}: {{ text }}")
        .tokenize("openai-community/gpt2")
        .pack(64)
    )
    texts = [f"{r['id']}: {r['text'].upper()}" for r in records if len(r["text"]) >= 40]
    documents = [[*gpt2(text)["input_ids"], gpt2.eos_token_id] for text in texts]
    assert rows_of(stream) == naive_rows(documents, 64, gpt2.eos_token_id)
    assert rows_of(stream, "labels") == naive_rows(documents, 64, -100)
    row = next(iter(stream))
    assert {name: tensor.dtype for name, tensor in row.items()} == {"input_ids": torch.int64, "labels": torch.int64}
    assert row["input_ids"].data_ptr() != row["labels"].data_ptr()


def test_one_lane_joins_epochs_before_packing(tmp_path):
    records = write_shards(tmp_path, 5)
    stream = sd.source(tmp_path).tokenize("bytes").pack(50).steps(10, global_batch_size=4, lanes=1)
    assert len(stream) == 40
    assert rows_of(stream) == naive_rows([byte_ids(r["text"]) for r in records] * 20, 50)[:40]


def test_the_lanes_first_passes_hold_every_document_once(tmp_path, records):
    lanes = 4
    stream = sd.source(tmp_path / "web").steps(100, global_batch_size=lanes, lanes=lanes)
    ids = [record["id"] for record in stream]
    # Lane k goes on to the share that lane k + 1 began with.
    firsts = [ids[lane::lanes][: ids[lane::lanes].index(ids[(lane + 1) % lanes])] for lane in range(lanes)]
    assert sorted(name for first in firsts for name in first) == sorted(record["id"] for record in records)


def test_a_shuffled_mix_holds_each_document_as_often_as_asked(tmp_path, records):
    terms = write_shards(tmp_path / "terms", 7, tag="term")
    mix = sd.interleave({"web": sd.source(tmp_path / "web"), "terms": sd.source(tmp_path / "terms").multiply(5)})
    rows = rows_of(mix.shuffle(buffer=50).tokenize("bytes").pack(100))
    assert Counter(documents_in(rows, 256)) == Counter(tuple(byte_ids(r["text"])) for r in records + terms * 5)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_plain_dataloader_gives_the_stream(tmp_path, records, workers):
    stream = sd.source(tmp_path / "web").shuffle().tokenize("bytes").pack(32).steps(5, global_batch_size=8)
    expected = rows_of(stream)
    assert batch_rows(DataLoader(stream, batch_size=8, num_workers=workers)) == expected
    assert batch_rows(DataLoader(stream.shard(1, 2), batch_size=2, num_workers=workers)) == expected[1::2]


def test_a_stream_is_immutable_picklable_and_readable(tmp_path, records):
    base = sd.source(tmp_path / "web")
    stream = base.shuffle(buffer=9).tokenize("openai-community/gpt2").pack(16).steps(2, global_batch_size=4)
    assert list(base) == records
    assert rows_of(pickle.loads(pickle.dumps(stream))) == rows_of(stream) != rows_of(stream.with_seed(1))
    assert rows_of(stream.with_seed(42)) == rows_of(stream)
    assert re.findall(r"^\.?(\w+)\(", repr(stream), re.MULTILINE) == ["source", "shuffle", "tokenize", "pack", "steps"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda s: s.pack(8),
        lambda s: s.tokenize("bytes").filter(min_chars=1),
        lambda s: s.tokenize("bytes").tokenize("bytes"),
        lambda s: s.tokenize("bytes").pack(8).shuffle(),
        lambda s: s.tokenize("bytes").pack(8).pad(8),
        lambda s: s.steps(1, global_batch_size=1).take(1),
        lambda s: s.shard(0, 1).steps(1, global_batch_size=1),
        lambda s: s.inject(),
        lambda s: sd.interleave({"a": s.tokenize("bytes").pack(8)}),
    ],
)
def test_another_order_of_stages_is_an_error_that_gives_the_order(tmp_path, records, wrong):
    with pytest.raises(sd.ConfigError, match="The order is: record stages"):
        wrong(sd.source(tmp_path / "web"))


def test_the_main_job_trains_from_a_bucket(tmp_path, s3, monkeypatch):
    write_shards(tmp_path / "manuals", 200, files=3)
    write_shards(tmp_path / "dictionary", 100, files=2, seed=1)
    write_jsonl(tmp_path / "korean" / "part.jsonl", [{"text": f"{i}번째 " + "강물이 흐른다. " * 6} for i in range(9)])
    config, overrides = ROOT / "configs" / "pretrain.yaml", ["training.num_steps=12", "transforms.pack=32"]
    monkeypatch.setenv("CORPUS", str(tmp_path))
    from_disk = rows_of(sd.from_config(config, overrides))
    monkeypatch.setenv("CORPUS", s3.upload(tmp_path))
    monkeypatch.setenv("S3_ENDPOINT", s3.endpoint)
    assert rows_of(sd.from_config(config, overrides)) == from_disk

    output = run_script(ROOT / "examples" / "train.py", config, *(f"--set={override}" for override in overrides))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 1
