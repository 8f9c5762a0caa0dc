"""Measure streamdata beside its peers on two cores, and write the figures into the README and docs/performance.md.

Inputs are made once and kept in benchmarks/data, or in the folder that STREAMDATA_BENCH_DATA names; they take about
7 GB. Close other programs first.
"""

import argparse
import math
import signal
import sys
from pathlib import Path

from benchmarks import environment
from benchmarks.reporting import documents, targets
from benchmarks.reporting.results import Results, summary
from benchmarks.settings import DATA, HERE, BenchmarkError

PUBLISHED = HERE / "results.json"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="CASE", help="run only these; the figures of the others are kept")
    add("--once", nargs=2, metavar=("CASE", "CONTENDER"), help="print the figures of one run, and keep nothing")
    add("--list", action="store_true", help="show the cases")
    add("--prepare", action="store_true", help="make the inputs, show the contenders, and measure nothing")
    add("--report", action="store_true", help="write the pages and the chart from the kept figures")
    add("--corpus", type=Path, metavar="DIR", help="DIR/{jsonl,parquet}/SOURCE/* (default: build one with apt)")
    add("--minutes", type=float, default=math.inf, help="leave out cases that are not expected to end by then")
    add("--scale", type=float, default=1, help="such as 0.05: one short turn, to see that the cases work")
    add("--results", type=Path, metavar="FILE", help="keep the figures here, and write the pages beside it")
    options = parser.parse_args()
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    if not options.results and options.scale < 1:
        options.results = DATA / "trial/results.json"
    return options


def report(options: argparse.Namespace, results: Results) -> None:
    targets.show(results)
    documents.write(results, options.results.parent if options.results else HERE.parent)


def measure(options: argparse.Namespace, results: Results) -> list[str]:
    """Gives the cases that failed."""
    environment.prepare()  # before the cases import anything that reads the environment
    from benchmarks import runner
    from benchmarks.bench import Bench
    from benchmarks.cases.catalog import chosen

    cases = chosen(options.once[:1] if options.once else options.only)
    if options.list:
        print("\n".join(f"{name:16}{case.expected_s:4.0f} s" for name, case in cases.items()))
        print(f"About {sum(case.expected_s for case in cases.values()) / 60:.1f} minutes in all.")
        return []
    bench = Bench(options.corpus, options.scale)
    with bench.servers:
        if options.prepare:
            return runner.prepare(cases, bench)
        if options.once:
            print(summary(runner.once(*cases.values(), options.once[1], bench)))
            return []
        results.begin(bench.corpus.description(), environment.machine(), keep=bool(options.only))
        try:
            return runner.run(cases, bench, results, options.minutes)
        finally:
            report(options, results)


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(options.results or PUBLISHED)
    try:
        if options.report:
            report(options, results)
        elif failed := measure(options, results):
            sys.exit(f"Some cases failed or were left out. To run them again, add: --only {' '.join(failed)}")
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"Stopped. The finished cases are in {results.path}.")


if __name__ == "__main__":
    main()
