import gzip
import json
import pickle
import random
import tracemalloc

import pytest

import streamdata as sd
from streamdata.trm import TRMToolCallingDataset, create_dataloader
from tests.helpers.data import write_jsonl
from tests.trm.oracle import TOOLS, make_records, naive_sample, offered, plain

RECORDS = make_records(60)


def calling(name, tools=()):
    return {"tools": offered(tools), "history": [], "decision": "tool_call", "tool": {"name": name}}


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "train.jsonl", RECORDS)


@pytest.mark.parametrize("truncate", ["left", "right"])
def test_samples_equal_the_naive_ones(path, tokenizer, reference, truncate):
    dataset = TRMToolCallingDataset(path, tokenizer, max_seq_len=70, truncate=truncate)
    expected = [naive_sample(reference, record, 70, truncate) for record in RECORDS]
    assert list(map(plain, dataset)) == expected
    assert plain(pickle.loads(pickle.dumps(dataset))[-1]) == expected[-1]
    for index in (len(RECORDS), -len(RECORDS) - 1):
        with pytest.raises(IndexError, match="outside the 60 samples"):
            dataset[index]


def test_any_choice_of_indices_over_several_large_files(tmp_path, tokenizer, reference):
    records = [record | {"content": "x" * 9000 * (n % 2)} for n, record in enumerate(make_records(500))]
    for name, part in (("a", records[:300]), ("b", []), ("c", records[300:])):
        write_jsonl(tmp_path / f"{name}.jsonl", part)
    dataset = TRMToolCallingDataset(tmp_path / "*.jsonl", tokenizer)
    for indices in ([], [299, 300, 299], range(500), random.Random(0).choices(range(-500, 500), k=100)):
        assert list(map(plain, dataset.__getitems__(indices))) == [naive_sample(reference, records[i]) for i in indices]


def test_byte_order_marks_blank_lines_and_escapes(tmp_path, tokenizer, reference):
    odd = {"history": [{"role": "user", "content": "\ud83d"}, {"role": "tool_response", "content": [float("nan")]}]}
    lines = [json.dumps(record) for record in [*RECORDS[:3], RECORDS[3] | odd]]
    (tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    mended = [json.loads(line.replace('"\\ud83d"', '"\\ufffd"')) for line in lines]
    dataset = TRMToolCallingDataset(tmp_path / "a.jsonl", tokenizer)
    assert list(map(plain, dataset)) == [naive_sample(reference, record) for record in mended]


def test_records_stay_on_disk(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [RECORDS[0]] * 5000)
    tracemalloc.start()
    try:
        dataset = TRMToolCallingDataset(path, tokenizer)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(dataset) == 5000
    assert held < path.stat().st_size / 5


def test_statistics_slots_and_records(path, tokenizer):
    dataset = TRMToolCallingDataset(path, tokenizer, slot_fields=["phone", "name"])
    calls = sum(record["decision"] == "tool_call" for record in RECORDS)
    assert dataset.get_label_statistics() == {
        "total_samples": 60,
        "tool_call": calls,
        "direct_answer": 60 - calls,
        "tool_call_ratio": calls / 60,
        "num_tools": 5,
        "tool_names": sorted(TOOLS),
    }
    assert dataset.get_record(7) == RECORDS[7]
    assert dataset.get_slots(7) == {"phone": "0900000007"}
    assert TRMToolCallingDataset(path, tokenizer).get_slots(7) == RECORDS[7]["slots"]


def test_tools_are_those_offered_and_those_called_without_an_offer(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [calling("d"), calling("c", "cb"), calling("a", "c"), calling("c", "ac")])
    dataset = TRMToolCallingDataset(path, tokenizer)
    assert dataset.tool_name_to_id == {"a": 0, "b": 1, "c": 2, "d": 3}
    assert [sample["tool_name_label"].item() for sample in dataset] == [3, 2, 0, 2]


def test_validation_shares_the_ids_of_training(path, tmp_path, tokenizer):
    train = TRMToolCallingDataset(path, tokenizer)
    train.save_tool_mapping(saved := tmp_path / "new" / "tools.json")
    assert json.loads(saved.read_text(encoding="utf-8")) == train.tool_name_to_id
    held_out = write_jsonl(tmp_path / "validation.jsonl", [calling(TOOLS[3])])
    for mapping in (train.tool_name_to_id, saved):
        validation = TRMToolCallingDataset(held_out, tokenizer, tool_name_to_id=mapping)
        assert (validation.get_tool_names(), validation[0]["tool_name_label"].item()) == (TOOLS, 3)
    with pytest.raises(sd.DataError, match=r"validation\.jsonl, line 1: unknown tool"):
        TRMToolCallingDataset(held_out, tokenizer, tool_name_to_id={"other": 0})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (calling("check_bil", TOOLS), "unknown tool 'check_bil'.*Did you mean 'check_bill'"),
        (calling(""), "tool call without a name"),
        (RECORDS[0] | {"decision": "tool_call", "tool": {}}, "tool call without a name"),
        (RECORDS[0] | {"decision": "toolcall"}, "unknown decision 'toolcall'"),
        (RECORDS[0] | {"history": [{"role": "bot", "content": ""}]}, "unknown role 'bot'"),
        ({"history": []}, "no 'decision'"),
        ({"decision": "direct_answer"}, "no 'history'"),
        ([1], "must be a JSON object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line_in_both_forms(tmp_path, tokenizer, line, message):
    path = write_jsonl(tmp_path / "bad.jsonl", [*RECORDS[:2], line, RECORDS[2]])
    with pytest.raises(sd.DataError, match=rf"bad\.jsonl, line 3: .*{message}") as caught:
        TRMToolCallingDataset(path, tokenizer)
    assert "on_error" not in str(caught.value)
    with pytest.raises(sd.DataError, match=rf"bad\.jsonl, line 3: .*{message}"):
        list(sd.source(path).tool_calls(tokenizer, tools=TOOLS))


def test_truncation_in_workers_is_counted_once_a_sample(path, tokenizer, reference):
    dataset = TRMToolCallingDataset(path, tokenizer, max_seq_len=50)
    too_long = sum(len(naive_sample(reference, record)["input_ids"]) > 50 for record in RECORDS)
    assert 0 == dataset.num_truncated < too_long < 60
    for workers in (1, 0):
        list(create_dataloader(dataset, num_workers=workers))
        assert dataset.num_truncated == too_long


def test_files_that_cannot_be_indexed(path, tmp_path, tokenizer):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(sd.ConfigError, match=r"a\.jsonl\.gz: indexing needs uncompressed.*tool_calls"):
        TRMToolCallingDataset(tmp_path / "a.jsonl.gz", tokenizer)
    with pytest.raises(sd.StorageError, match=r"absent\.jsonl"):
        TRMToolCallingDataset(tmp_path / "absent.jsonl", tokenizer)


def test_a_replaced_file_is_not_read_at_the_old_offsets(path, tokenizer):
    dataset = TRMToolCallingDataset(path, tokenizer)
    write_jsonl(path, RECORDS[1:])
    with pytest.raises(sd.StorageError, match=r"train\.jsonl"):
        dataset[58]
