"""Names and files as they come from other programs."""

import os

import pyarrow.parquet as pq
import pytest

from tests.sources.reading import put, read, refusal


def test_overlap_on_files_whose_names_are_not_utf8(tmp_path, cli):
    line, name = "the tide is high at the old mill", os.fsdecode(b"caf\xe9")
    data, benchmark = (put(tmp_path / folder / f"{name}.txt", line) for folder in ("web", "benchmark"))
    for _ in range(2):  # the second run must know the first one's result for one
        report = cli("overlap", data, benchmark, "--out", tmp_path / f"{name}.parquet", "--json")
    assert report["benchmarks"][0]["items_found"] == 1
    with (tmp_path / f"{name}.parquet").open("rb") as file:
        assert pq.read_table(file)["file"].to_pylist() == [rf"{tmp_path}/web/caf\udce9.txt"]


@pytest.mark.parametrize(("above", "line"), [("", 1), ("Sure, here it is:\n\n", 3)])
def test_a_markdown_fence_is_named(above, line, tmp_path, cli):
    for table in ("term,meaning\nweir,A low dam\n", "term\nweir\n"):
        message = refusal(put(tmp_path / "a.csv", f"{above}```csv\n{table}```\n"))
        assert f"line {line}: this is a Markdown fence" in message
    config = put(tmp_path / "run.yaml", f"{above}```yaml\nsources:\n  web: {{path: a.csv}}\n```\n")
    assert f"line {line}: invalid YAML: this line is a Markdown fence" in cli("check", config, code=2)


def test_a_fence_within_a_value_is_text(tmp_path):
    assert read(put(tmp_path / "a.csv", 'text\n"Run it:\n```\nmake\n```"\n')) == [{"text": "Run it:\n```\nmake\n```"}]


def test_an_include_on_the_command_line_is_not_passed_over(tmp_path, cli):
    config = put(tmp_path / "run.yaml", "sources: {web: {path: a.txt}}")
    assert "works only in a file" in cli("check", config, "--set", "include=other.yaml", code=2)
