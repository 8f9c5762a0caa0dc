import json
import pickle
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece

import streamdata as sd
from streamdata.trm import TRMCollator, TRMToolCallingDataset, create_dataloader
from tests.helpers.data import write_jsonl
from tests.helpers.hub import hub, with_hub  # noqa: F401
from tests.trm.oracle import DATA, MODEL, ROOT, TOOLS, make_records, naive_sample, offered, plain

RECORDS = make_records(70)


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "data" / "train.jsonl", RECORDS)


def all_of(iterable):
    return list(map(plain, iterable))


@pytest.mark.parametrize("truncate", ["left", "right"])
def test_samples_and_batches_equal_the_indexed_ones(path, tokenizer, reference, truncate):
    options = {"max_seq_len": 90, "truncate": truncate}
    stream = sd.source(path).tool_calls(tokenizer, tools=TOOLS, **options)
    dataset = TRMToolCallingDataset(path, tokenizer, **options)
    assert all_of(stream) == all_of(dataset) == [naive_sample(reference, record, 90, truncate) for record in RECORDS]
    batches, loader = all_of(create_dataloader(dataset, 8, shuffle=False)), stream.loader(8)
    assert all_of(loader) == batches
    assert loader.stats()["source"]["repairs"] == {"truncated": dataset.num_truncated}
    assert all_of(pickle.loads(pickle.dumps(stream)).loader(8, num_workers=1, collate_fn=TRMCollator())) == batches
    for rank in range(3):
        expected = all_of(create_dataloader(dataset, 8, shuffle=False, rank=rank, world_size=3))
        assert all_of(stream.shard(rank, 3).loader(8)) == expected


def test_no_limit_is_not_the_default_limit(tmp_path, tokenizer):
    record = {"history": [{"role": "user", "content": "river " * 3000}], "decision": "direct_answer"}
    source = sd.source(write_jsonl(tmp_path / "long.jsonl", [record]))
    (cut,), (whole,) = (source.tool_calls(tokenizer, tools=TOOLS, **given) for given in ({}, {"max_seq_len": None}))
    assert len(cut["input_ids"]) == 2048 < 3000 < len(whole["input_ids"])


def test_s3_with_shuffle_shard_and_resume(path, s3, tokenizer, reference):
    url = f"{s3.upload(path.parent)}/train.jsonl"
    remote = sd.source(url, storage_options=s3.options).shuffle(32).tool_calls(tokenizer, tools=TOOLS)
    local = sd.source(path).shuffle(32).tool_calls(MODEL, tools=offered())
    expected, shuffled = [naive_sample(reference, record) for record in RECORDS], all_of(remote)
    assert shuffled != expected and len(shuffled) == 70 and all(sample in shuffled for sample in expected)
    for rank in range(2):
        assert all_of(remote.shard(rank, 2)) == shuffled[rank::2]
        first, second = remote.shard(rank, 2).loader(4), local.shard(rank, 2).loader(4)
        before = all_of(islice(first, 3))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert before + all_of(second) == all_of(local.shard(rank, 2).loader(4))
    assert plain(TRMToolCallingDataset(url, tokenizer, storage_options=s3.options)[69]) == expected[69]


@with_hub
def test_a_hub_data_set_keeps_arguments_with_differing_keys(hub, path):  # noqa: F811
    stream = sd.source(hub.repo(path.parent).url, split="train").tool_calls(MODEL, tools=TOOLS)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(MODEL))
    assert all_of(stream) == [naive_sample(reference, record) for record in RECORDS]


def test_parquet_with_its_objects_written_as_json_text(tmp_path, tokenizer, reference):
    def as_text(value):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    rows = [
        record | {"history": [turn | {"content": as_text(turn["content"])} for turn in record["history"]]}
        for record in RECORDS
    ]
    pq.write_table(pa.Table.from_pylist([row | {"tool": as_text(row["tool"])} for row in rows]), tmp_path / "a.parquet")
    stream = sd.source(tmp_path / "a.parquet").tool_calls(tokenizer, tools=TOOLS)
    assert all_of(stream) == [naive_sample(reference, record) for record in RECORDS]


@pytest.mark.parametrize(
    ("tools", "names"),
    [
        (["b", "a", "b"], ["a", "b"]),
        (["b"], ["b"]),
        (offered("cba"), ["a", "b", "c"]),
        (offered("b"), ["b"]),
        ([{"type": "function", "name": "b"}, {"name": "a"}], ["a", "b"]),
        ({"a": 2, "b": 0, "name": 1}, ["b", "name", "a"]),
    ],
)
def test_every_form_of_tools_given_directly_or_saved(tmp_path, tokenizer, tools, names):
    records = [{"history": [], "decision": "tool_call", "tool": {"name": name}} for name in names]
    source = sd.source(write_jsonl(tmp_path / "a.jsonl", records))
    (tmp_path / "flat.json").write_text(json.dumps(tools))
    (tmp_path / "indented.json").write_text(json.dumps(tools, indent=2))
    for given in (tools, tmp_path / "flat.json", str(tmp_path / "indented.json")):
        labels = [sample["tool_name_label"].item() for sample in source.tool_calls(tokenizer, tools=given)]
        assert labels == list(range(len(names)))


def test_a_state_does_not_load_under_other_tool_ids(path, tokenizer):
    state = sd.source(path).tool_calls(tokenizer, tools=TOOLS).loader().state_dict()
    with pytest.raises(sd.StateError, match=r"tool_calls\.tools"):
        sd.source(path).tool_calls(tokenizer, tools=["A", *TOOLS]).loader().load_state_dict(state)


def test_bad_records_can_be_skipped_and_are_counted(tmp_path, tokenizer, reference):
    bad = [{"decision": "?"}, {"decision": "tool_call", "tool": {"name": "?"}}, {"history": [{"role": "user"}]}]
    bad = [RECORDS[0] | change for change in bad]
    source = sd.source(write_jsonl(tmp_path / "a.jsonl", [bad[0], RECORDS[1], *bad[1:]]), on_error="skip")
    assert all_of(source.tool_calls(tokenizer, tools=TOOLS)) == [naive_sample(reference, RECORDS[1])]
    loader = sd.source(write_jsonl(tmp_path / "b.jsonl", bad), on_error="skip").tool_calls(MODEL, tools=TOOLS).loader()
    assert list(loader) == []
    assert loader.stats()["source"]["drops"] == {"bad_conversation": 1, "unknown_decision": 1, "unknown_tool": 1}


def test_mistakes_are_named(path, tmp_path, tokenizer):
    source = sd.source(path)
    for call, message in [
        (lambda: source.tool_calls(tokenizer), "tools: this key is required"),
        (lambda: source.tool_calls(tokenizer, tools={"a": 0, "b": 2}), "no tool has id 1"),
        (lambda: source.tool_calls(tokenizer, tools={"a": "0"}), "not a name with its id"),
        (lambda: source.tool_calls(tokenizer, tools=[{"function": {}}]), "tool without a name"),
        (lambda: source.tool_calls(tokenizer, tools=None), "tools: this key is required"),
        (lambda: source.tool_calls(tokenizer, tools=tmp_path / "absent.json"), r"tools: .*absent\.json"),
        (lambda: source.tool_calls("bytes", tools=TOOLS), "lacks the markers"),
        (lambda: source.tool_calls(tokenizer, tools=TOOLS).pack(8), "cannot follow tool_calls"),
    ]:
        with pytest.raises(sd.ConfigError, match=message):
            call()


def test_the_bundled_config_gives_the_samples_of_the_bundled_file(tokenizer):
    def canonical(samples):
        return sorted(json.dumps(sample, sort_keys=True) for sample in all_of(samples))

    dataset = TRMToolCallingDataset(DATA / "train.jsonl", tokenizer, max_seq_len=128)
    assert canonical(sd.from_config(ROOT / "configs" / "tool_calls.yaml")) == canonical(dataset)
