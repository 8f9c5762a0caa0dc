"""The calls that existing training code makes, word for word, and the example."""

import random
import re
import runpy
import shutil
import sys

import pytest
import torch

from streamdata.trm import TRMCollator, TRMTokenizer, TRMToolCallingDataset
from streamdata.trm.collator import create_dataloader
from tests.trm.oracle import DATA, MODEL, ROOT


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, folder in ((MODEL, "tokenizer"), (DATA / "train.jsonl", "data")):
        (tmp_path / folder).mkdir()
        shutil.copy(file, folder)


def test_training_and_loading_a_tokenizer(tmp_path):
    rng = random.Random(0)
    # Thousands of characters fill 32,000 pieces from a corpus that trains quickly.
    characters = [*map(chr, range(0x4E00, 0x4E00 + 20000)), *map(chr, range(0xAC00, 0xAC00 + 11000))]
    words = ["".join(rng.choices(characters[:20000], k=3)) for _ in range(1500)]
    lines = [" ".join(characters[start : start + 100]) for start in range(0, len(characters), 100)]
    lines += [" ".join(rng.choices(words, k=20)) for _ in range(800)]
    (tmp_path / "data" / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")

    tokenizer = TRMTokenizer.train(
        input_files=["data/corpus.txt"],
        output_path="tokenizer/trm",
        vocab_size=32000,
        character_coverage=0.9995,
        model_type="unigram",
    )
    assert tokenizer.vocab_size == 32000
    tokenizer = TRMTokenizer("tokenizer/trm.model")
    assert (tokenizer.vocab_size, tokenizer.pad_token_id) == (32000, 0)


def test_encoding_a_conversation():
    tokenizer = TRMTokenizer("tokenizer/trm.model")
    history = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": "Hello, I need help."},
        {"role": "assistant", "content": "How can I help you?"},
        {"role": "user", "content": "Check my bill."},
        {"role": "tool_call", "content": {"name": "get_bill", "arguments": {"phone": "0901234567"}}},
        {"role": "tool_response", "content": {"status": "success", "amount": 150000}},
    ]
    encoded = tokenizer.encode_conversation(history, max_length=2048)
    assert (encoded["input_ids"][0], encoded["input_ids"][-1]) == (2, 3)
    assert re.fullmatch("01+0+1+0+2+3+0", "".join(map(str, encoded["role_ids"])))
    assert encoded["attention_mask"] == [1] * len(encoded["input_ids"])

    history = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi there"},
    ]
    ids = tokenizer.encode_conversation(history)["input_ids"]
    assert tokenizer.decode(ids) == "<bos><user>Hello<assistant>Hi there<eos>"


def test_dataset_collator_and_training_loop():
    tokenizer = TRMTokenizer("tokenizer/trm.model")
    dataset = TRMToolCallingDataset(
        data_path="data/train.jsonl",
        tokenizer=tokenizer,
        max_seq_len=2048,
        slot_fields=["address", "phone", "name"],
    )
    tool_names = dataset.get_tool_names()
    stats = dataset.get_label_statistics()
    assert tool_names == stats["tool_names"] == sorted(dataset.tool_name_to_id)
    assert stats["total_samples"] == len(dataset) == 400
    sample = dataset[0]
    assert sample["input_ids"].shape == sample["attention_mask"].shape == sample["role_ids"].shape
    assert sample["decision_label"].shape == sample["tool_name_label"].shape == ()

    collator = TRMCollator(
        pad_token_id=0,
        max_seq_len=2048,
    )
    assert torch.equal(collator([sample])["input_ids"][0], sample["input_ids"])

    dataloader = create_dataloader(
        dataset=dataset,
        batch_size=32,
        shuffle=True,
        num_workers=4,
        pad_token_id=tokenizer.pad_token_id,
    )
    sizes, calls = [], 0
    for batch in dataloader:
        assert batch["input_ids"].shape == batch["attention_mask"].shape == batch["role_ids"].shape
        assert torch.equal(batch["decision_labels"] == 0, batch["tool_name_labels"] == -1)
        sizes.append(len(batch["input_ids"]))
        calls += batch["decision_labels"].sum().item()
    assert (sizes, calls) == ([32] * 12 + [16], stats["tool_call"])


def test_shorter_sequences_and_other_batch_sizes():
    dataset = TRMToolCallingDataset(
        data_path="data/train.jsonl",
        tokenizer=TRMTokenizer("tokenizer/trm.model"),
        max_seq_len=512,
    )
    assert [len(create_dataloader(dataset, batch_size=size)) for size in (8, 16)] == [50, 25]


def test_the_example_beats_the_majority_class(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tool_calling.py"])
    runpy.run_path(str(ROOT / "examples" / "tool_calling.py"), run_name="__main__")
    scores = re.findall(r"accuracy ([\d.]+), majority class ([\d.]+)", capsys.readouterr().out)
    assert len(scores) == 2
    assert all(float(accuracy) > float(majority) + 0.15 for accuracy, majority in scores)
