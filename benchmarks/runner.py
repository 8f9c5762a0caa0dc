"""Runs the cases one after another. A case or a contender that fails is reported, and the others go on."""

import datetime
import time
import traceback
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks import environment
from benchmarks.bench import Bench
from benchmarks.cases.catalog import Case
from benchmarks.reporting.results import Results, summary
from benchmarks.settings import BenchmarkError, Figures


def prepare(cases: dict[str, Case], bench: Bench) -> list[str]:
    failed = []
    for name, case in cases.items():
        outcome = _attempt(lambda case=case: {"contenders": " ".join(case.contenders(bench))})
        print(f"{name}: {summary(outcome)}", flush=True)
        if "error" in outcome:
            failed.append(name)
    return failed


def once(case: Case, contender: str, bench: Bench) -> Figures:
    contenders = case.contenders(bench)
    if contender not in contenders:
        raise BenchmarkError(f"This case has no contender called {contender}. It has: {', '.join(contenders)}.")
    return contenders[contender]()


def run(cases: dict[str, Case], bench: Bench, results: Results, minutes: float) -> list[str]:
    origin = {"commit": environment.commit(), "date": datetime.date.today().isoformat()}
    failed, started = [], psutil.Process().create_time()
    for number, (name, case) in enumerate(cases.items(), 1):
        began = time.time()
        print(f"[{number}/{len(cases)} at {(began - started) / 60:.1f} min] {name}", flush=True)
        if began - started + case.expected_s * bench.scale > 60 * minutes:
            print("  left out: it would not end in time", flush=True)
            failed.append(name)
            continue
        with bench.servers:
            outcome = _attempt(partial(_in_turns, case, bench))
        results.record(name, origin | {"case_s": time.time() - began} | outcome)
        if "error" in outcome:
            print(f"  {summary(outcome)}", flush=True)
            failed.append(name)
    return failed


def _in_turns(case: Case, bench: Bench) -> Figures:
    """Each turn begins with another contender, so that a machine whose speed drifts treats all alike."""
    contenders = case.contenders(bench)
    names = list(contenders)
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    errors = []
    for turn in range(bench.scaled(case.turns)):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if name not in runs:
                continue
            figures = _attempt(contenders[name])
            print(f"  {name}: {summary(figures)}", flush=True)
            runs[name].append(figures)
            if "error" in figures:
                del runs[name]  # what is left would not be the median that the pages speak of
                errors.append(f"{name}: {figures['error']}")
    return {"runs": runs} | ({"error": "; ".join(errors)} if errors else {})


def _attempt(work: Callable[[], Figures]) -> Figures:
    try:
        return work()
    except BenchmarkError as error:
        return {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}
