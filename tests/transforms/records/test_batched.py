"""`map` and `filter` on a dict of lists."""

import json
from itertools import islice

import numpy as np
import pytest
import torch

import streamdata as sd
from tests.runtime.test_one_stream import other_chunk_sizes

RECORDS = [{"n": n, "text": "x" * (n % 9), "seen": []} | ({"rare": n} if n % 40 == 3 else {}) for n in range(300)]


@pytest.fixture
def records(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return sd.source(tmp_path / "a.jsonl")


def test_the_result_adds_to_the_records_as_plain_values(records):
    sizes = []

    def score(batch):
        sizes.append(len(batch["n"]))
        for seen in batch["seen"]:
            seen.append(1)
        del batch["text"]
        return {"half": torch.tensor(batch["n"]) / 2, "pair": np.array([batch["n"], batch["n"]]).T}

    found = list(records.map(score, batched=True, batch_size=128))
    kept = [{key: value for key, value in record.items() if key != "text"} for record in RECORDS]
    assert json.dumps(found, sort_keys=True) == json.dumps(
        [r | {"seen": [1], "half": r["n"] / 2, "pair": [r["n"]] * 2} for r in kept], sort_keys=True
    )
    assert sizes == [1] * 128 + [128, 128, 44]


def test_a_filter_gives_a_verdict_for_each(records):
    stream = records.filter(lambda batch: np.array(batch["n"]) % 3 == 0, batched=True, min_chars=1)
    assert list(stream) == [record for record in RECORDS if record["n"] % 3 == 0 and record["text"]]


def rounded_by_company(batch):
    return {"score": [0.5 + 1e-7 * ((n + sum(batch["n"])) % 5 - 2) for n in batch["n"]]}


def test_rounding_cannot_make_the_rows_depend_on_chunks_or_a_resume(records):
    kept = records.shuffle().map(rounded_by_company, batched=True, batch_size=16).filter(field="score", ge=0.5)
    stream = kept.steps(40, global_batch_size=6, lanes=2)
    expected = [batch["n"] for batch in stream.loader(6)]
    with other_chunk_sizes(5):
        first, second = stream.loader(6), stream.loader(6)
        found = [batch["n"] for batch in islice(first, 13)]
        second.load_state_dict(first.state_dict())
        assert found + [batch["n"] for batch in second] == expected


@pytest.mark.parametrize(
    ("call", "fn", "message"),
    [
        ("map", lambda b: {"z": np.array(b["n"]) - np.mean(b["n"])}, r"line 1: .*'z' as -127.5 in a batch and 0.0 for"),
        ("map", lambda b: {"size": [len(b["n"])] * len(b["n"])}, "depend on how records fall into batches"),
        ("filter", lambda b: [n >= np.median(b["n"]) for n in b["n"]], "False in a batch and True for"),
        ("map", lambda b: {key: values * 2 for key, values in b.items()}, "use flat_map"),
        ("map", lambda b: {key: values[:100] for key, values in b.items()}, "100 value.* for 256 .* use flat_map"),
        ("map", lambda b: {"inverse": [1 / (n - 290) for n in b["n"]]}, "line 291: .* ZeroDivisionError"),
        ("map", lambda b: b["n"], "must return a dict of lists"),
        ("filter", lambda b: True, "must give a list"),
    ],
)
def test_a_function_that_cannot_be_right_is_refused(records, call, fn, message):
    with pytest.raises(sd.DataError, match=message):
        list(getattr(records, call)(fn, batched=True))
