"""A history gives the same sample however it is stored, and each refusal's advice ends it."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.tokenization.helpers import source_of
from tests.trm.oracle import MODEL, plain


def samples(source):
    return list(map(plain, source.tool_calls(MODEL, tools=["ferry"])))


def answered(*history):
    return {"history": list(history), "decision": "direct_answer"}


def call(**arguments):
    return {"role": "tool_call", "content": {"name": "ferry", "arguments": arguments}}


def test_the_nulls_that_a_table_fills_in_are_left_out(tmp_path):
    response = {"role": "tool_response", "content": {"times": [{"at": 9}, {"late": True}]}}
    records = [answered(call(to="Oban"), response), answered(call(seats=2))]
    pq.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    wanted = samples(source_of(tmp_path, records))
    assert samples(sd.source(tmp_path / "a.parquet")) == samples(sd.source(datasets.Dataset(table))) == wanted


def test_json_text_gives_the_sample_of_its_object_and_keeps_its_nulls(tmp_path, tokenizer):
    record = answered(call(to=None))
    as_text = [record | {"history": json.dumps(record["history"])}]
    pq.write_table(pa.Table.from_pylist(as_text), tmp_path / "a.parquet")
    arguments_as_text = answered({"role": "tool_call", "content": {"name": "ferry", "arguments": '{"to": null}'}})
    wanted, same = samples(source_of(tmp_path, [record, arguments_as_text]))
    assert '{"to": null}' in tokenizer.decode(wanted["input_ids"])
    assert samples(sd.source(tmp_path / "a.parquet")) == [wanted] == [same]


CALLED = {"history": [], "decision": "tool_call"}


@pytest.mark.parametrize(
    ("advice", "given", "mended"),
    [
        (
            "a turn of role tool_call",
            answered({"role": "assistant", "content": "", "tool_calls": [{"name": "ferry"}]}),
            answered(call()),
        ),
        (
            "Write 'tool_response'",
            answered({"role": "tool", "content": "9"}),
            answered({"role": "tool_response", "content": "9"}),
        ),
        ('"" will do', answered({"role": "user", "content": None}), answered({"role": "user", "content": ""})),
        ("Give it a role and a content", answered({"role": "user"}), answered({"role": "user", "content": "a"})),
        ("content as {name, arguments}", answered({"role": "tool_call", "content": {}}), answered(call())),
        ("Give a list", answered() | {"history": "Hello"}, answered({"role": "user", "content": "Hello"})),
        ("'tool' as {name, arguments}", CALLED, CALLED | {"tool": call()["content"]}),
        ("Did you mean 'ferry'", CALLED | {"tool": {"name": "fery"}}, CALLED | {"tool": {"name": "ferry"}}),
        ("Did you mean 'direct_answer'", answered() | {"decision": "direct"}, answered()),
    ],
)
def test_following_an_errors_advice(tmp_path, advice, given, mended):
    with pytest.raises(sd.DataError, match=f"line 1: .*{advice}"):
        samples(source_of(tmp_path, [given]))
    assert len(samples(source_of(tmp_path, [mended]))) == 1
