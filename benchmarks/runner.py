"""Runs the cases one after another. One that fails is reported, and the others go on."""

import datetime
import time
import traceback
from collections.abc import Callable

import psutil

from benchmarks import environment
from benchmarks.bench import Bench
from benchmarks.cases.catalog import Case
from benchmarks.reporting.results import Results, summary
from benchmarks.settings import BenchmarkError, Figures


def prepare(cases: dict[str, Case], bench: Bench) -> list[str]:
    failed = []
    for name, case in cases.items():
        if error := _attempt(lambda case=case: {"inputs": case.inputs(bench)}).get("error"):
            print(f"{name}: FAILED: {error}", flush=True)
            failed.append(name)
    return failed


def run(cases: dict[str, Case], bench: Bench, results: Results, minutes: float) -> list[str]:
    sizes = [file.stat().st_size for file in bench.corpus.files()]
    corpus = {"identity": bench.corpus.identity(), "files": len(sizes), "mb": round(sum(sizes) / 1e6)}
    results.begin(corpus, environment.machine())
    origin = {"commit": environment.commit(), "date": datetime.date.today().isoformat()}
    failed, started = [], psutil.Process().create_time()
    for number, (name, case) in enumerate(cases.items(), 1):
        began = time.time()
        print(f"[{number}/{len(cases)} at {(began - started) / 60:.1f} min] {name}", flush=True)
        if began - started + case.expected_s * bench.scale > 60 * minutes:
            print("  left out: it would not end in time", flush=True)
            failed.append(name)
            continue
        figures = _attempt(lambda case=case: case.run(case.inputs(bench), bench))
        print(f"  {summary(figures)}", flush=True)
        results.record(name, origin | figures | {"case_s": time.time() - began})
        if "error" in figures:
            failed.append(name)
    return failed


def _attempt(work: Callable[[], Figures]) -> Figures:
    try:
        return work()
    except BenchmarkError as error:
        return {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}
