"""Measure streamdata beside its peers on two cores, and hold the figures to the targets.

Each timed run is a fresh process, with imports done and word caches cold, in which no document comes twice. A rate is
tokens over the time from starting iteration to the last batch. Close other programs first.
"""

import argparse
import datetime
import random
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import environment
from benchmarks.measuring.timing import medians
from benchmarks.reporting import chart, tables
from benchmarks.reporting.results import Results
from benchmarks.settings import DATA, BenchmarkError, Figures

REPEATS = 3
CHART = DATA.parents[1] / "docs/images/throughput.png"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="cases or groups to run; the figures of the others are kept")
    add("--list", action="store_true", help="show the cases and their groups")
    add("--repeats", type=int, metavar="N", help="runs of each case (default: 3)")
    add("--corpus", type=Path, metavar="DIR", help="DIR/{jsonl,zst,parquet}/SOURCE/* (default: build one with apt)")
    add("--quick", action="store_true", help="a tiny corpus, to see that the cases work; the figures mean nothing")
    add("--results", type=Path, metavar="FILE", help="where figures are kept (default: benchmarks/data/results.json)")
    add("--report", action="store_true", help="write Markdown and the chart from the kept figures; runs only --only")
    options = parser.parse_args()
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return options


def measure(options: argparse.Namespace, results: Results) -> None:
    environment.prepare()  # before the cases import anything that reads the environment
    from benchmarks.bench import Bench, warmed
    from benchmarks.cases.catalog import chosen

    cases = chosen(options.only)
    if options.list:
        print("\n".join(f"{name:20}{case.group:10}{case.title}" for name, case in cases.items()))
        return
    with ExitStack() as servers:
        bench = Bench(options.corpus, options.quick, servers)
        sizes = [file.stat().st_size for file in bench.corpus.files()]
        corpus = {"identity": bench.corpus.identity(), "files": len(sizes), "mb": round(sum(sizes) / 1e6)}
        results.begin(corpus, environment.machine())
        origin = {"commit": environment.commit(), "date": datetime.date.today().isoformat()}
        runs: dict[str, list[Figures]] = {name: [] for name in cases}
        turns = options.repeats or (1 if options.quick else REPEATS)
        # The cases take turns in changing order, so that a machine whose speed drifts treats them alike.
        for turn in range(turns):
            bench.first_turn = turn == 0
            for name in random.Random(turn).sample(list(runs), len(runs)):
                print(f"[{turn + 1}/{turns}] {name}", flush=True)
                warmed(bench.corpus.root)
                try:
                    runs[name].append(latest := cases[name].run(bench))
                    figures = medians(runs[name])
                except BenchmarkError as error:
                    figures = latest = {"error": str(error)}
                    del runs[name]
                print(f"  {tables.summary(latest)}", flush=True)
                results.record(name, {"title": cases[name].title, **origin, **figures})


def report(results: Results, picture: Path) -> None:
    if not results.cases:
        raise BenchmarkError(f"{results.path} holds no figures. Run the benchmarks first.")
    text = results.path.with_suffix(".md")
    text.write_text(tables.markdown(results))
    chart.draw(results, picture)
    print(f"Wrote {text} and {picture}")


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(options.results or DATA / ("results-quick.json" if options.quick else "results.json"))
    try:
        if options.only or options.list or not options.report:
            measure(options, results)
        if not options.list:
            tables.show(results)
        if options.report:
            report(results, results.path.with_suffix(".png") if options.quick else CHART)
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"Stopped. The finished cases are in {results.path}.")


if __name__ == "__main__":
    main()
