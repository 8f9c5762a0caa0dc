"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from streamdata.cli import app
from tests.helpers.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_snippets_run(page, tmp_path, monkeypatch):
    """A YAML block that starts with `# NAME.yaml` is saved under that name, for the blocks after it."""
    text = page.read_text(encoding="utf-8")
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for block in BLOCK.finditer(text):
        skipped, language, code = block.groups()
        if skipped:
            continue
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(3))  # so that a traceback shows the page's line
            exec(compile(lines_above + code, str(page), "exec"), names)
        elif language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", code)):
            Path(named[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if re.match(r"(\.venv/bin/)?streamdata ", line):
                    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
                    assert result.exit_code == 0, f"{line}\n{result.output}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name} has no heading for #{anchor}"


def test_the_architecture_page_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert paths
    assert [path for path in paths if not ((ROOT / "streamdata" / path).exists() or (ROOT / path).exists())] == []


def test_every_page_is_listed_in_the_readme():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
