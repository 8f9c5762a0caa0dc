import os
import shutil
from itertools import islice

import pytest

import streamdata as sd
from tests.sources.reading import put, refusal, texts


def tree(folder, *names):
    """Files that hold their own names."""
    for name in names:
        put(folder / name, f'{{"text": "{name}"}}\n')
    return folder


def test_patterns_folders_and_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, "b.jsonl", "a.jsonl", "d/c.jsonl", "d/e/f.jsonl", ".hidden/g.jsonl"))
    everything = ["a.jsonl", "b.jsonl", "d/c.jsonl", "d/e/f.jsonl"]
    assert texts(".") == texts("**/*.jsonl") == texts("**.jsonl") == texts(tmp_path.as_uri()) == everything
    assert texts("*.jsonl") == texts("?.jsonl") == texts("[ab].jsonl") == everything[:2]
    assert texts("*/*.jsonl") == ["d/c.jsonl"]
    assert texts(".hidden/*") == [".hidden/g.jsonl"]
    assert texts(["d/e", "a.jsonl"]) == ["d/e/f.jsonl", "a.jsonl"]


@pytest.mark.parametrize("name", ["data[1]", "copy (2)", "말뭉치 é", "50%20#a?", "a::b"])
def test_odd_characters_in_names(tmp_path, name):
    folder = tree(tmp_path / name, f"{name}.JSONL")
    assert texts(folder) == texts(folder / f"{name}.JSONL") == texts(folder / "*.JSONL") == [f"{name}.JSONL"]


def test_a_name_that_is_not_utf8(tmp_path):
    put(tmp_path / os.fsdecode(b"caf\xe9.txt"), "one")
    assert texts(tmp_path) == ["one"]


def test_a_folder_passes_over_clutter_in_silence_and_over_other_files_with_a_warning(tmp_path, caplog):
    tree(tmp_path, "a.jsonl", "license.jsonl", "README.md", "_SUCCESS", ".a.jsonl.crc", "a.jsonl~", "__MACOSX/a.jsonl")
    assert texts(tmp_path) == texts(tmp_path / "*") == ["a.jsonl", "license.jsonl"]
    assert not caplog.text
    assert texts(tree(tmp_path, "make.py")) == ["a.jsonl", "license.jsonl"]
    assert "make.py" in caplog.text


def test_a_file_that_misses_a_pattern_by_its_letter_case_is_warned_of(tmp_path, caplog):
    assert texts(tree(tmp_path, "a.jsonl", "b.JSONL") / "*.jsonl") == ["a.jsonl"]
    assert "letter case, such as b.JSONL" in caplog.text


def test_an_empty_file_is_warned_of_or_refused_if_it_cannot_be_whole(tmp_path, caplog):
    put(tree(tmp_path, "a.jsonl") / "b.jsonl", "")
    assert texts(tmp_path) == ["a.jsonl"]
    assert "1 file(s) are empty" in caplog.text
    for name in ("c.jsonl.gz", "c.parquet", "c.zip"):
        assert f"{name} is empty" in refusal(put(tmp_path / name, ""))


def test_nothing_to_read_is_an_error(tmp_path):
    (tree(tmp_path, "train.jsonl") / "empty").mkdir()
    assert "no file matches" in refusal(tmp_path / "*.parquet")
    assert "Did you mean 'train.jsonl'" in refusal(tmp_path / "trian.jsonl")
    assert "holds no data files" in refusal(tmp_path / "empty")
    assert "listed 2 times" in refusal([tmp_path, tmp_path / "train.jsonl"])
    (tmp_path / "train-2.jsonl").symlink_to("nowhere")
    assert "train-2.jsonl is a link" in refusal(tmp_path)


def test_a_mirror_is_the_same_data_and_other_content_is_not(tmp_path):
    lines = [f"line {number}" for number in range(100_000)]
    path = put(tmp_path / "here" / "a.txt", "\n".join(lines))
    loader = sd.source(tmp_path / "here").loader(1000)
    assert len(list(islice(loader, 90))) == 90
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    put(path, path.read_text().upper())
    mirror, changed = (sd.source(tmp_path / name).loader(1000) for name in ("there", "here"))
    mirror.load_state_dict(loader.state_dict())
    assert [text for batch in mirror for text in batch["text"]] == lines[90_000:]
    changed.load_state_dict(loader.state_dict())
    with pytest.raises(sd.StreamDataError, match="other content"):
        list(changed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "jsnol"}, "Did you mean 'jsonl'"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"encoding": "hex"}, "not an encoding"),
        ({"delimiter": '"'}, "cannot separate"),
        ({"dtype": "uint16"}, "format: tokens"),
        ({"record": "a"}, "Did you mean 'records'"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, cause):
    assert cause in refusal(tree(tmp_path, "a.jsonl"), **options)
