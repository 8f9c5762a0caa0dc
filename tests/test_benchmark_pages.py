"""The figures in the README and the manual are the benchmark's own."""

from pathlib import Path

import pytest

from benchmarks.reporting import documents
from benchmarks.reporting.results import Results

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", documents.PAGES)
def test_a_page_holds_the_kept_figures(page):
    text = (ROOT / page).read_text()
    assert "<!-- bench: " in text
    assert documents.filled(text, Results(ROOT / "benchmarks/results.json")) == text, "make bench ARGS=--report"


def test_a_rerun_is_merged_and_a_peer_is_shown_only_at_its_best(tmp_path):
    def table_after(name, figures):
        results = Results(tmp_path / "results.json")
        machine = {"cores": 2, "cpu": "some", "memory_gb": 8, "versions": {}}
        results.begin({"identity": "a", "files": 1, "mb": 1}, machine)
        results.record(name, figures)
        return documents.filled("<!-- bench: headline -->\nstale\n<!-- /bench -->", results)

    assert "| streamdata | 61.0 |" in table_after("tokens", {"rate": 61e6})
    assert "| LitData | not measured |" in table_after("tokens-litdata-workers", {"rate": 20e6})
    assert "| LitData | not measured |" in table_after("tokens-litdata", {"error": "the process died"})
    table = table_after("tokens-litdata", {"rate": 70e6})
    assert "| LitData | 70.0 |" in table
    assert "| streamdata | 61.0 |" in table
    assert "stale" not in table
