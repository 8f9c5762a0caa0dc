"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import streamdata as sd
from streamdata.cli import app
from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for skipped, language, code in BLOCK.findall(text):
        if language == "python" and not skipped:
            exec(compile(code, str(page), "exec"), names)
        elif language == "yaml" and "path: ../examples" in code:
            (tmp_path / "configs" / "snippet.yaml").write_text(code)
            assert next(iter(sd.from_config("configs/snippet.yaml")))
        elif language == "sh" and not skipped:
            for line in code.replace("\\\n", "").splitlines():
                if re.match(r"(\.venv/bin/)?streamdata .*(configs|examples)/", line):
                    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
                    assert result.exit_code == 0, result.output


def test_every_page_is_listed_in_the_readme():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
