"""No content that is validated on is ever trained on, and no row of a validation stream counts twice."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl
from tests.tokenization.chatting import assistant, system, user

COUNT = 600


def question(n):
    return f"What comes after {n}?"


FORMS = {
    "text": lambda n: {"text": question(n)},
    "text beside an id and a count": lambda n: {"text": question(n), "conversation": "c-17", "messages": n % 3},
    "text beside flags": lambda n: {"text": question(n), "rejected": False, "completion": "done"},
    "content": lambda n: {"content": question(n)},
    "prompt alone": lambda n: {"prompt": question(n)},
    "completion": lambda n: {"prompt": question(n), "completion": str(n + 1), "history": []},
    "another completion": lambda n: {"prompt": question(n), "completion": "The next number."},
    "messages": lambda n: {"messages": [user(question(n)), assistant(str(n + 1), **{"name": "a"} if n % 2 else {})]},
    "conversation": lambda n: {"conversation": [system("Count."), user(question(n)), assistant(str(n + 1))]},
    "sharegpt": lambda n: {"conversations": [{"from": "human", "value": question(n)}, {"from": "gpt", "value": "?"}]},
    "pair": lambda n: {"prompt": question(n), "chosen": str(n + 1), "rejected": str(n)},
    "pair of chats": lambda n: {side: [user(question(n)), assistant(side)] for side in ("chosen", "rejected")},
}


def source_of(path, form, first_id=0):
    records = [{"n": n, "id": first_id + n, "origin": path.name, **form(n)} for n in range(COUNT)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    return sd.source(path if path.exists() else write_jsonl(path, records))


def numbers(stream):
    return sorted(record["n"] for record in stream)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_content_decides_whatever_its_form(tmp_path, form, kind):
    withheld = numbers(source_of(tmp_path / "plain.jsonl", FORMS["text"]).holdout(0.1).validation())
    assert 40 < len(withheld) < 80
    other = source_of(tmp_path / f"other.{kind}", FORMS[form], first_id=5000).holdout(0.1)
    assert numbers(other.validation()) == withheld
    assert numbers(other) == sorted(set(range(COUNT)) - set(withheld))


def test_a_long_conversation_is_one_content_in_every_spelling(tmp_path):
    def openai(n):
        return {"messages": [user("Hello."), assistant("Yes?", name="a"), user(question(n)), assistant("More.")]}

    def alpaca(n):
        return {"history": [["Hello.", "Yes?"]], "prompt": question(n), "completion": "More."}

    first, second = source_of(tmp_path / "a.parquet", openai), source_of(tmp_path / "b.jsonl", alpaca)
    assert 260 < len(withheld := numbers(first.holdout(0.5).validation())) < 340
    assert numbers(second.holdout(0.5).validation()) == withheld


def test_unknown_columns_need_a_name(tmp_path):
    source = source_of(tmp_path / "a.jsonl", lambda n: {"body": question(n)})
    with pytest.raises(sd.DataError, match=r"a.jsonl, line 1: .*body.*column="):
        list(source.holdout(0.1))
    assert 40 < len(numbers(source.holdout(0.1, column="body").validation())) < 80


def test_what_would_put_one_content_on_both_sides_is_refused(tmp_path):
    source = source_of(tmp_path / "a.jsonl", FORMS["text"])
    worded = source.format(one_of=[{"template": "{{ text }}"}, {"template": "Q: {{ text }}"}])
    for leaking, remedy in [
        (worded.holdout(0.1), "Put holdout before"),
        (worded.map(dict).holdout(0.1, column="n"), "Put holdout before"),
        (sd.interleave({"a": source.holdout(0.1), "b": source.holdout(0.3)}), "the same fraction"),
    ]:
        for stream in (leaking, leaking.validation()):
            with pytest.raises(sd.ConfigError, match=remedy):
                list(stream.loader())
    by_number = worded.holdout(0.1, column="n")
    assert not set(numbers(by_number.validation())) & set(numbers(by_number.with_epoch(1)))


def test_no_row_of_a_validation_stream_counts_twice(tmp_path):
    records = source_of(tmp_path / "a.jsonl", FORMS["text"]).holdout(0.5).validation(limit=44)
    rows = records.tokenize("bytes").pad(32)

    def counted(loaders):
        return sum(int((batch["labels"] != -100).any(dim=1).sum()) for loader in loaders for batch in loader)

    assert counted([rows.epochs(1, global_batch_size=32).loader(8)]) == 44
    assert counted(rows.shard(rank, 8).loader(2) for rank in range(8)) == 44
    assert numbers(record for rank in range(8) for record in records.shard(rank, 8)) == numbers(records)
    with pytest.raises(sd.ConfigError, match="44 records do not fill whole steps"):
        len(records.epochs(1, global_batch_size=32))


def test_columns_from_folder_names_are_no_part_of_an_old_hash(tmp_path):
    records = [{"n": n, "body": question(n)} for n in range(COUNT)]
    for folder in ("plain", "hive/lang=en"):
        write_jsonl(tmp_path / folder / "part.jsonl", records)
    plain, hive = (sd.source(tmp_path / name).holdout(0.1).with_edition(1).validation() for name in ("plain", "hive"))
    assert numbers(hive) == numbers(plain) and next(iter(hive))["lang"] == "en"
