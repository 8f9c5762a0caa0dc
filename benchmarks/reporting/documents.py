"""Writes the figures between the markers of the README and of docs/performance.md, and draws the chart."""

import re
from pathlib import Path

from benchmarks.reporting import chart, tables
from benchmarks.reporting.results import Results
from benchmarks.settings import HERE

PAGES = "README.md", "docs/performance.md"
CHART = "docs/images/throughput.png"

_BLOCK = re.compile(r"(<!-- bench: (\S+) -->\n).*?(<!-- /bench -->)", re.DOTALL)


def filled(page: str, results: Results) -> str:
    blocks = tables.blocks(results)
    return _BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def write(results: Results, root: Path) -> None:
    (root / CHART).parent.mkdir(parents=True, exist_ok=True)
    for page in PAGES:
        (root / page).write_text(filled((HERE.parent / page).read_text(), results))
    chart.draw(results, root / CHART)
    print(f"Wrote {', '.join(PAGES)} and {CHART} in {root}.")
