"""Which files of a folder are its data. The oracle is `datasets.load_dataset`."""

import gzip
import json
import random
import re
import subprocess
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml

import streamdata as sd
from streamdata.sources.braces import expand_braces
from tests.helpers.web import FileServer
from tests.sources.reading import as_csv, as_jsonl, as_parquet, as_zip, put, read, records, refusal, texts


def tree(folder, names, card=None):
    """Files that hold their own names."""
    for name in names.split():
        put(folder / name, as_jsonl([{"text": name}]))
    if card is not None:
        put(folder / "README.md", f"---\n{yaml.safe_dump(card)}---\n# Mills\n")
    return folder


def configs(**by_name):
    return {"configs": [{"config_name": name, **config} for name, config in by_name.items()]}


def by_datasets(folder, config=None, split="train"):
    return list(datasets.load_dataset(str(folder), config, split=split, streaming=True))


TWO_CONFIGS = configs(full={"data_files": "full/*.jsonl", "default": True}, sample={"data_files": "sample/*.jsonl"})
SPLITS = [{"split": "train", "path": ["./c.jsonl", "none*", "[ab].jsonl"]}, {"split": "held", "path": "d.jsonl"}]


@pytest.mark.parametrize(
    ("names", "card", "choices"),
    [
        ("train.jsonl test.jsonl", None, [{}, {"split": "train"}, {"split": "test"}]),
        ("train/a.jsonl train/b/c.jsonl valid/d.jsonl my_train_0.jsonl", None, [{}, {"split": "validation"}]),
        ("z-train.jsonl train1.jsonl a/dev.jsonl eval_2.jsonl config.json notes.txt", None, [{}, {"split": "test"}]),
        (
            "data/train-00000-of-00001.jsonl data/v1-00000-of-00001.jsonl data/v2-00000-of-00001.jsonl",
            {"license": "mit"},
            [{}, {"split": "v1"}, {"split": "v2"}],
        ),
        ("constraints.jsonl latest.jsonl TRAIN.jsonl", None, [{}, {"split": "train"}]),
        ("a.jsonl b.jsonl config.json notes.txt", {"license": "mit"}, [{}]),
        ("full/a.jsonl full/b.jsonl sample/a.jsonl", TWO_CONFIGS, [{}, {"config": "sample"}]),
        ("a.jsonl b.jsonl c.jsonl d.jsonl", configs(default={"data_files": SPLITS}), [{}, {"split": "held"}]),
        (
            "x/train.jsonl x/test.jsonl y/b.jsonl y/a.jsonl y/c.jsonl",
            configs(x={"data_dir": "x"}, y={"data_dir": "y", "language": "nb"}),
            [{"config": "x"}, {"config": "x", "split": "test"}, {"config": "y"}],
        ),
    ],
)
def test_a_folder_gives_what_load_dataset_gives_on_disk_and_in_a_bucket(names, card, choices, s3, tmp_path):
    folder = tree(tmp_path / "train-and-test", names, card)
    url = s3.upload(tmp_path)
    for choice in choices:
        expected = by_datasets(folder, **choice)
        assert read(folder, **choice) == expected
        assert read(f"{url}/train-and-test", storage_options=s3.options, **choice) == expected


def test_splits_of_token_shards(tmp_path):
    for name, ids in {"train/0.npy": [1, 2], "train/1.npy": [3, 4], "val/0.npy": [5, 6]}.items():
        (tmp_path / "folders" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "folders" / name, np.array(ids, "<u2"))
        put(tmp_path / "names" / f"web_{name.replace('/', '_')[:-3]}bin", np.array(ids, "<u2").tobytes())
    for folder in ("folders", "names"):
        for split, expected in [(None, [[1, 2], [3, 4]]), ("validation", [[5, 6]]), ("val", [[5, 6]])]:
            rows = sd.source(tmp_path / folder, format="tokens", dtype="uint16", split=split).pack(2)
            assert [row["input_ids"].tolist() for row in rows] == expected


def test_split_is_never_taken_from_a_word_further_up_the_path(tmp_path):
    folder = tree(tmp_path / "train-and-test", "train.jsonl test.jsonl")
    for named in ("*.jsonl", "test.jsonl"):
        assert "Remove them, or give the folder" in refusal(folder / named, split="train")
    assert texts(folder / "train*", split="train") == ["train.jsonl"]
    assert "Did you mean 'test'" in refusal(folder, split="tests")
    assert "has no split 'test', nor any other" in refusal(tree(tmp_path / "web", "a.jsonl"), split="test")
    assert texts(tree(tmp_path / "test", "a.jsonl"), split="test") == ["a.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        "how-to-train.jsonl mills.jsonl",
        "dev-notes.jsonl mills.jsonl",
        "a-test.jsonl to-train.jsonl on-mills.jsonl on-tides.jsonl on-weirs.jsonl",
    ],
)
def test_a_word_that_may_stand_in_a_name_by_chance_drops_no_files(names, tmp_path):
    assert "Set split to 'all' for every file" in refusal(tree(tmp_path, names))
    assert texts(tmp_path, split="all") == sorted(names.split())


def test_a_note_that_is_named_like_a_split_is_not_the_data(tmp_path):
    put(tree(tmp_path, "train_log.json") / "0.parquet", as_parquet(records(9)))
    assert "are of none, such as 0.parquet" in refusal(tmp_path)


def test_a_lone_split_is_the_default_and_files_of_no_split_are_named(tmp_path, caplog):
    assert texts(tree(tmp_path, "test.jsonl")) == ["test.jsonl"]
    assert "no split 'train'" in refusal(tree(tmp_path, "dev.jsonl"))
    assert texts(tree(tmp_path, "train.jsonl extra.jsonl")) == ["train.jsonl"]
    assert "of no split, such as extra.jsonl" in caplog.text


def test_a_benchmark_is_looked_for_in_all_its_splits(tmp_path):
    questions = {"train": "how high is the tide at noon", "test": "which way does the old wheel turn"}
    for split, question in questions.items():
        put(tmp_path / f"benchmark/{split}.jsonl", as_jsonl([{"question": question}]))
    source = sd.source(put(tmp_path / "web.txt", "\n".join(questions.values())))
    assert list(source.decontaminate(tmp_path / "benchmark")) == []
    assert list(source.decontaminate(tmp_path / "benchmark", split="test")) == [{"text": questions["train"]}]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.json", json.dumps({"rows": records(2)}), {"field": "rows"}),
        ("a.csv", "a:b\nx,1:y\n", {"sep": ":", "header": "infer"}),
        ("a.txt", "one\ntwo", {"sample_by": "document"}),
        ("a.parquet", as_parquet(records(2)), {"columns": ["text"]}),
    ],
    ids=["json", "csv", "text", "parquet"],
)
def test_a_cards_settings_apply(name, content, settings, tmp_path):
    put(tree(tmp_path, "", configs(default={"data_files": name, **settings})) / name, content)
    assert read(tmp_path) == by_datasets(tmp_path)


def test_a_setting_that_only_datasets_knows_has_a_remedy_that_works(tmp_path):
    put(tree(tmp_path, "", configs(default={"column_names": ["a", "b"]})) / "rows.csv", "x,y\n")
    assert "column_names, which only datasets can apply" in refusal(tmp_path)
    assert read(datasets.load_dataset(str(tmp_path), split="train", streaming=True)) == [{"a": "x", "b": "y"}]


def test_cards_as_they_are_saved_and_partly_downloaded(tmp_path):
    readme = (tree(tmp_path, "sample/a.jsonl other.jsonl", TWO_CONFIGS) / "README.md").read_text()
    assert "set config to one that is here" in refusal(tmp_path)
    line_ends = (readme.replace("\n", end) for end in ("\r\n", "\r", "  \n"))
    for saved in (*line_ends, "\ufeff" + readme, readme.encode("utf-16"), readme.encode() + b"caf\xe9"):
        put(tmp_path / "README.md", saved)
        assert texts(tmp_path, config="sample") == ["sample/a.jsonl"]
    put(tmp_path / "README.md", "No configs here.\n\n---\n")
    assert "has no card with configs" in refusal(tmp_path, config="sample")
    put(tmp_path / ".huggingface.yaml", yaml.safe_dump(TWO_CONFIGS))
    assert texts(tmp_path, config="sample") == ["sample/a.jsonl"]


@pytest.mark.parametrize(
    ("card", "options", "cause"),
    [
        (configs(a={}, b={}), {}, "Set config to one of: a, b"),
        (TWO_CONFIGS, {"config": "sampel"}, "Did you mean 'sample'"),
        (configs(a={"data_files": ["a.jsonl", "b.jsonl"]}), {}, "names b.jsonl, which is missing"),
        (configs(a={"data_files": "../*.jsonl"}), {}, "which is outside it"),
        (configs(a={"data_files": 7}), {}, "cannot read its card"),
        ({"configs": "a"}, {}, "cannot read its card"),
    ],
)
def test_mistakes_in_a_card_are_named_and_a_pattern_passes_it_by(card, options, cause, tmp_path):
    assert cause in refusal(tree(tmp_path, "a.jsonl", card), **options)
    assert texts(tmp_path / "*.jsonl") == ["a.jsonl"]


ROWS = records(6)
NUMBERED = [row | {"id": int(row["id"])} for row in ROWS]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": as_jsonl(ROWS), "a.parquet": as_parquet(ROWS)},
        {"all.jsonl": as_jsonl(ROWS), "pq/0.parquet": as_parquet(ROWS[3:]), "pq/1.parquet": as_parquet(ROWS[:3])},
        {"a.csv": as_csv(NUMBERED), "b.parquet": as_parquet(NUMBERED)},
        {"a.jsonl": as_jsonl(ROWS), "a.jsonl.gz": gzip.compress(as_jsonl(ROWS))},
        {"a.jsonl": as_jsonl(ROWS), "all.zip": as_zip({"a.jsonl": as_jsonl(ROWS)})},
        {"train.jsonl": as_jsonl(ROWS), "train.csv": as_csv(ROWS), "test.jsonl": "{}", "test.csv": "id,text\n9,x"},
    ],
)
def test_the_same_data_in_two_formats_is_refused_with_patterns_that_work(files, tmp_path):
    for name, content in files.items():
        put(tmp_path / name, content)
    patterns = re.search(r"same data in two formats.*pattern: (\S+) or (\S+)\.$", refusal(tmp_path)).groups()
    for pattern in patterns:
        assert sorted(texts(pattern)) == sorted(row["text"] for row in ROWS)


def test_different_data_may_be_in_different_formats(tmp_path, caplog):
    other = records(6, seed=1)
    put(tmp_path / "a/0.jsonl", as_jsonl(ROWS))
    put(tmp_path / "b/0.parquet", as_parquet(other))
    for number in (1, 2):
        put(tmp_path / f"c/part.{number}.gz", gzip.compress(b'{"n": %d}' % number))
    assert read(tmp_path) == [*ROWS, *other, {"n": 1}, {"n": 2}]
    assert not caplog.text


@pytest.mark.parametrize(("name", "note"), [("notes.txt", "a note"), ("stats.csv", "rows\n1")])
def test_what_may_be_notes_beside_data_is_refused(name, note, tmp_path):
    put(tree(tmp_path, "a.jsonl") / name, note)
    assert f"{tmp_path}/a*.jsonl or" in refusal(tmp_path)
    assert len(read(tmp_path / "**")) == 2
    assert len(read(tmp_path, format="text", sample_by="file")) == 2


def test_braces_name_files_on_disk_in_a_bucket_and_behind_http(s3, tmp_path):
    tree(tmp_path, "part-000.jsonl part-001.jsonl part-002.jsonl part-003.jsonl")
    with FileServer(tmp_path) as web:
        for root, query in [(tmp_path, ""), (s3.upload(tmp_path), ""), (web.url, "?keys={a,b}")]:
            found = texts(f"{root}/part-{{000..002}}.jsonl{query}", storage_options=s3.options)
            assert found == ["part-000.jsonl", "part-001.jsonl", "part-002.jsonl"]
    assert texts(tmp_path / "*{3,1}.jsonl") == ["part-003.jsonl", "part-001.jsonl"]
    assert "part-004.jsonl: not found" in refusal(tmp_path / "part-{000..004}.jsonl")
    assert "limit of 100,000" in refusal("{a,b}{0..999999999999}")
    assert "limit of 32" in refusal(tmp_path / ("{1..1}" * 2000))


def test_braces_in_a_name_that_exists_are_part_of_it(tmp_path):
    tree(tmp_path, "{a,b}/{1..2}.jsonl")
    for path in ("{a,b}", "{a,b}/*.jsonl", "{a,b}/{1..2}.jsonl", r"\{a,b}/\{1..2}.*"):
        assert texts(tmp_path / path) == ["{a,b}/{1..2}.jsonl"]


_RANGES = ["{1..3}", "{08..11}", "{3..-1}", "{-02..1}", "{0..9..4}", "{c..a}", "{1..2..0}", "{x}", "{1..b}", "a", "/"]


def test_braces_expand_as_in_bash():
    draw = random.Random(0)

    def word(depth):
        if not depth:
            return draw.choice(_RANGES)
        parts = [word(draw.randrange(depth)) for _ in range(2)]
        return draw.choice(["".join(parts), "{" + ",".join(parts + [""] * draw.randrange(2)) + "}"])

    words = [f"_{word(3)}" for _ in range(100)]
    script = "\n".join(f"echo {word}" for word in words)
    by_bash = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout
    assert list(map(expand_braces, words)) == [line.split() for line in by_bash.splitlines()]


STORED = json.loads((Path(__file__).parent / "stored/folders-1.1.0.json").read_text())


@pytest.mark.parametrize("case", STORED, ids=lambda case: case["name"])
def test_a_state_of_1_1_0_that_read_too_many_files_is_continued_or_resumed_on_all(case, tmp_path):
    for name, content in case["files"].items():
        put(tmp_path / name, content)

    def as_trained(path):
        return sd.source(path).shuffle().steps(8, global_batch_size=2, lanes=2).loader(2, collate_fn=list)

    now = tmp_path / case["now"]
    with pytest.raises(sd.StateError, match="continue_from"):
        as_trained(now).load_state_dict(case["state"])
    left = set(texts(now)) - set(case["used"])
    assert 0 < len(left) < len(texts(now))
    continued = sd.source(now).shuffle().epochs(1, global_batch_size=1, lanes=1).continue_from(case["state"])
    assert sorted(record["text"] for record in continued) == sorted(left)
    as_before = as_trained(tmp_path / "**")
    as_before.load_state_dict(case["state"])
    assert [record["text"] for batch in as_before for record in batch] == case["rest"]
