"""Measure streamdata beside its peers on two cores, and write the figures into the README and docs/performance.md.

Inputs are made once and kept in benchmarks/data, or in the folder that STREAMDATA_BENCH_DATA names; they take about
7 GB. Close other programs first.
"""

import argparse
import math
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import environment
from benchmarks.reporting import documents, targets
from benchmarks.reporting.results import Results
from benchmarks.settings import DATA, HERE, BenchmarkError

PUBLISHED = HERE / "results.json"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="cases or groups to run; the figures of the others are kept")
    add("--list", action="store_true", help="show the cases and their groups")
    add("--prepare", action="store_true", help="make the inputs, and measure nothing")
    add("--report", action="store_true", help="write the docs and the chart from the kept figures, and measure nothing")
    add("--corpus", type=Path, metavar="DIR", help="DIR/{jsonl,zst,parquet}/SOURCE/* (default: build one with apt)")
    add("--minutes", type=float, default=math.inf, help="leave out cases that are not expected to end by then")
    add("--scale", type=float, default=1, help="such as 0.02, to see that the cases work; the figures mean nothing")
    add("--package", type=Path, metavar="DIR", help="measure the streamdata of another checkout, and compare")
    add("--results", type=Path, metavar="FILE", help="keep the figures here, and write the pages beside it")
    options = parser.parse_args()
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    if not options.results and (options.package or options.scale < 1):
        package = options.package.resolve().name if options.package else "this"
        options.results = DATA / f"results/{package}-{options.scale:g}/results.json"
    return options


def measure(options: argparse.Namespace, results: Results) -> list[str]:
    """Gives the cases that failed."""
    environment.prepare(options.package)  # before the cases import anything that reads the environment
    from benchmarks import runner
    from benchmarks.bench import Bench
    from benchmarks.cases.catalog import chosen

    cases = chosen(options.only)
    if options.list:
        print("\n".join(f"{name:24}{case.group:14}{case.expected_s:4.0f} s" for name, case in cases.items()))
        print(f"About {sum(case.expected_s for case in cases.values()) / 60:.0f} minutes in all.")
        return []
    with ExitStack() as servers:
        bench = Bench(options.corpus, options.scale, servers)
        return runner.prepare(cases, bench) if options.prepare else runner.run(cases, bench, results, options.minutes)


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(options.results or PUBLISHED)
    try:
        failed = [] if options.report else measure(options, results)
        if options.package and not (options.list or options.prepare):
            targets.show_change(results, Results(PUBLISHED))
        elif not (options.list or options.prepare):
            targets.show(results)
            documents.write(results, options.results.parent if options.results else HERE.parent)
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"Stopped. The finished cases are in {results.path}.")
    if failed:
        sys.exit(f"Some cases failed or were left out. To run them again, add: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
