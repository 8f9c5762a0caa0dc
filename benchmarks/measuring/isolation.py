"""Each run is a fork of a parent that has only imported, so that its word caches are cold."""

import gc
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from benchmarks.settings import BenchmarkError, Figures

T = TypeVar("T")

TIMEOUT_S = 90
SAMPLE_S = 0.1


def isolated(work: Callable[[], T], timeout_s: float = TIMEOUT_S) -> T:
    return _run(work, timeout_s, lambda _: None)


def with_memory(work: Callable[[], Figures], timeout_s: float = TIMEOUT_S, early_s: float | None = None) -> Figures:
    """Adds the peak PSS of the run and its workers, in MB above what they held after the imports.

    With `early_s`, it also adds the peak up to that many seconds after the set-up.
    """
    samples: list[tuple[float, int]] = []
    figures = _run(work, timeout_s, lambda pid: samples.append((time.monotonic(), _pss(pid))))
    began, imports = samples[0]

    def peak_mb(until_s: float) -> float:
        return (max(pss for moment, pss in samples if moment - began <= until_s) - imports) / 1e6

    early = {} if early_s is None else {"early_peak_mb": peak_mb(figures["setup_s"] + early_s)}
    return figures | early | {"peak_mb": peak_mb(math.inf)}


def _pss(pid: int) -> int:
    # This process counts too: it holds a share of the imports' pages, which would otherwise move with each fork.
    total = 0
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        for process in (psutil.Process(), child, *child.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def _run(work: Callable[[], T], timeout_s: float, watch: Callable[[int], None]) -> T:
    near, far = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_child, args=(work, far))
    child.start()
    far.close()
    assert child.pid is not None
    try:
        near.recv()
        watch(child.pid)
        near.send("go")
        deadline = time.monotonic() + timeout_s
        while not near.poll(SAMPLE_S):
            if not child.is_alive():
                raise EOFError
            if time.monotonic() > deadline:
                raise BenchmarkError(f"no result after {timeout_s:.0f} s")
            watch(child.pid)
        watch(child.pid)
        failure, value = near.recv()
    except EOFError:
        raise BenchmarkError("the process died") from None
    finally:
        _kill_with_workers(child.pid)
        child.join()
        near.close()
    if failure:
        raise BenchmarkError(failure)
    result: T = value
    return result


def _kill_with_workers(pid: int) -> None:
    """They would slow the next run. Orphans are known only by their group."""
    with suppress(psutil.Error):
        run = psutil.Process(pid)
        for process in (*run.children(recursive=True), run):
            with suppress(psutil.Error):
                process.kill()
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _child(work: Callable[[], Any], pipe: Connection) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)
    gc.collect()  # copies the parent's objects now, and not in the middle of the measurement
    pipe.send("ready")
    pipe.recv()
    try:
        pipe.send((None, work()))
    except BenchmarkError as error:
        pipe.send((str(error), None))
    except ModuleNotFoundError as error:
        pipe.send((f"{error.name} is not installed", None))
    except BaseException as error:  # a panic in Rust is not an Exception
        traceback.print_exc()
        pipe.send((f"{type(error).__name__}: {str(error).strip()[-300:]}", None))
    pipe.poll(10)  # stays for the last sample of memory
