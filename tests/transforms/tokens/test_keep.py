"""Columns that go along with documents, a prefix, and filters by tokens."""

import json

import pytest
import torch
from torch.utils.data import DataLoader

import streamdata as sd

RECORDS = [
    {"id": f"r{n}", "n": 2**40 + n, "score": n / 7, "good": n % 2 == 0, "meta": {"tags": [n, "x"]}, "text": text}
    | {"prompt": text, "completion": "yes", "chosen": "yes", "rejected": "no way"}
    for n in range(50)
    for text in [f"{n}" + "." * (n % 13)]
]
BY_ID = {record["id"]: record for record in RECORDS}
KEEP = ["id", "n", "score", "good", "meta.tags"]


@pytest.fixture
def records(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return sd.source(tmp_path / "a.jsonl")


def text_of(ids):
    return bytes(token for token in ids.tolist() if token < 256).decode()


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_each_piece_has_the_columns_of_its_record(records, strategy):
    def rows(**keep):
        packed = records.shuffle().tokenize("bytes", **keep).filter(min_tokens=3).shuffle(8).pack(16, strategy=strategy)
        return packed.steps(12, global_batch_size=4, lanes=3)

    loader = rows(keep=["id", "meta.tags.0"]).loader(4, num_workers=int(strategy == "concat"))
    for batch, plain in zip(loader, rows().loader(4), strict=True):
        assert batch.keys() == plain.keys() and torch.equal(batch["input_ids"], plain["input_ids"])
        for piece in loader.documents():
            record = RECORDS[piece["line"] - 1]
            assert piece["columns"] == {"id": record["id"], "meta.tags.0": piece["line"] - 1}
            assert text_of(batch["input_ids"][piece["row"], piece["start"] : piece["stop"]]) in record["text"]


@pytest.mark.parametrize("way", ["documents", "padded", "flat", "data_loader", "chat", "preferences"])
def test_where_a_row_is_a_record_the_batch_has_them_in_their_own_types(records, way):
    keep, shuffled = KEEP[:-1] if way == "data_loader" else KEEP, records.shuffle()
    encode = getattr(shuffled, way if way in {"chat", "preferences"} else "tokenize")
    stream = encode("bytes", keep=keep, **{"ignore": KEEP} if way in {"chat", "preferences"} else {})
    stream = stream.pad(12, overflow="drop") if way in {"padded", "flat", "data_loader"} else stream
    seen = []
    for batch in DataLoader(stream, 7) if way == "data_loader" else stream.loader(7, padding_free=way == "flat"):
        expected = [BY_ID[name] for name in batch["id"]]
        assert [batch[name].dtype for name in keep[1:4]] == [torch.int64, torch.float64, torch.bool]
        assert all(batch[name].tolist() == [record[name] for record in expected] for name in keep[1:4])
        assert "meta.tags" not in keep or batch["meta.tags"] == [record["meta"]["tags"] for record in expected]
        for ids, record in zip(batch["input_ids"], expected, strict=False) if way != "flat" else ():
            assert text_of(ids).removesuffix("yes") == record["text"]
        seen += batch["id"]
    padded = way in {"padded", "flat", "data_loader"}
    assert sorted(seen) == sorted(r["id"] for r in RECORDS if not padded or len(r["text"]) < 12)


def test_rows_that_fill_a_step_leave_numbers_a_tensor(records):
    stream = records.tokenize("bytes", keep=["id", "score"]).pad(20).epochs(1, global_batch_size=16, tail="pad")
    *_, last = stream.loader(16)
    assert last["id"][2:] == [None] * 14
    assert last["score"].tolist() == [BY_ID[name]["score"] for name in last["id"][:2]] + [0] * 14


def test_inputs_of_a_mix_may_keep_other_columns(records):
    mix = sd.interleave({"a": records.take(2).tokenize("bytes", keep="id"), "b": records.take(1).tokenize("bytes")})
    for items in (mix, mix.to_hf()):
        assert {(item["id"], bytes(map(int, item["input_ids"][:-1]))) for item in items} == {
            ("r0", b"0"),
            ("r1", b"1."),
            (None, b"0"),
        }


def test_a_missing_column_is_a_bad_record(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"text": "a", "x": 1, "y": 2}\n{"text": "b", "x": 3}\n{"text": "c", "x": 5, "y": 6}'
    )
    with pytest.raises(sd.DataError, match=r"a.jsonl, line 2: .*'y'.*Correct keep"):
        list(sd.source(tmp_path / "a.jsonl").tokenize("bytes", keep=["x", "y"]))
    items = sd.source(tmp_path / "a.jsonl", on_error="skip").tokenize("bytes", keep=["x", "y"])
    assert [(text_of(item["input_ids"]), item["x"], item["y"]) for item in items] == [("a", 1, 2), ("c", 5, 6)]


def test_a_column_cannot_take_the_name_of_a_field(records):
    with pytest.raises(sd.ConfigError, match="batches have a 'labels' of their own"):
        records.tokenize("bytes", keep=["labels"])


def test_a_filter_by_tokens_counts_its_drops(records):
    loader = records.tokenize("bytes").filter(min_tokens=5, max_tokens=9).loader()
    lengths = [len(record["text"]) + 1 for record in RECORDS]
    assert [batch["input_ids"].shape[1] for batch in loader] == [n for n in lengths if 5 <= n <= 9]
    drops = {"min_tokens": sum(n < 5 for n in lengths), "max_tokens": sum(n > 9 for n in lengths)}
    assert loader.stats()["source"]["drops"] == drops
    pairs = records.preferences("bytes", ignore=KEEP).filter(max_tokens=10)
    assert len(list(pairs)) == sum(len(record["text"] + "no way") + 1 <= 10 for record in RECORDS)
    with pytest.raises(sd.ConfigError, match="after tokenize"):
        records.filter(min_tokens=3)
    with pytest.raises(sd.ConfigError, match="filter cannot follow tokenizing"):
        records.tokenize("bytes").filter(min_chars=3)


@pytest.mark.parametrize(("prefix", "ids"), [(7, [7]), ("Q: ", list(b"Q: ")), (256, [256]), (False, [])])
def test_a_prefix_opens_each_document(records, prefix, ids):
    found = [item["input_ids"].tolist() for item in records.tokenize("bytes", prefix=prefix)]
    assert found == [[*ids, *record["text"].encode(), 256] for record in RECORDS]


def test_a_prefix_that_the_tokenizer_puts_there_is_not_doubled(records):
    plain, named = (records.tokenize("FacebookAI/xlm-roberta-base", **given) for given in ({}, {"prefix": "<s>"}))
    assert [item["input_ids"].tolist() for item in named] == [item["input_ids"].tolist() for item in plain]
    with pytest.raises(sd.ConfigError, match=r"tokenize.prefix: .* has no token <bos>"):
        records.tokenize("bytes", prefix="<bos>")
