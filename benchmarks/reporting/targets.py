"""What the figures are held to. It is printed after a run, and is no part of the docs."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.reporting.results import NotMeasuredError, Results

Value = Callable[[Results], float]

# Storage, accelerators and kept columns must not change a row. `Results` holds the runs of one corpus only.
SAME_ROWS = (
    (("long", "streamdata"), ("s3", "streamdata"), ("columns", "plain"), ("columns", "keep")),
    (("sentencepiece", "accelerated"), ("sentencepiece", "plain")),
)
TIMES, SHARE, SECONDS, MEGABYTES = "{:.2f} times", "{:.0%}", "{:.1f} s", "{:.0f} MB"
BOUNDS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    what: str
    bound: str
    limit: float
    form: str
    value: Value


def _against(case: str, peer: str) -> Value:
    return operator.methodcaller("ratio", case, "streamdata", peer)


def _ratio(case: str, contender: str, other: str, key: str = "rate") -> Value:
    return operator.methodcaller("ratio", case, contender, other, key)


def _figure(case: str, contender: str, key: str) -> Value:
    return operator.methodcaller("median", case, contender, key)


def _growth_of_memory(results: Results) -> float:
    return results.median("memory", "streamdata", "peak_mb") / results.median("memory", "streamdata", "early_peak_mb")


def _of_a_true_shuffle(layout: str) -> Value:
    return lambda results: (
        results.median("shuffling", layout, "sites") / results.median("shuffling", layout, "true_sites")
    )


# fmt: off
TARGETS = (
    *(Target(f"{case} against the floor", "at least", limit, SHARE, _against(case, "floor"))
      for case, limit in {"long": 0.6, "nested": 0.65, "short": 0.6}.items()),
    *(Target(f"{case} against datasets", "at least", limit, TIMES, _against(case, "datasets"))
      for case, limit in {"long": 1.15, "nested": 1.15, "short": 1.3, "s3": 1, "parquet": 1, "chats": 1.2}.items()),
    Target("tokens against LitData", "over", 1, TIMES, _against("tokens", "litdata")),
    Target("SentencePiece, accelerated", "at least", 5, TIMES, _ratio("sentencepiece", "accelerated", "plain")),
    Target("Counting epochs: bytes against one pass", "under", 2, TIMES, _ratio("epochs", "many", "one", "read_mb")),
    Target("Counting epochs: time against one pass", "under", 2, TIMES, _ratio("epochs", "many", "one", "total_s")),
    Target("Memory of the headline run", "under", 1000, MEGABYTES, _figure("memory", "streamdata", "early_peak_mb")),
    Target("Memory of a longer run against that", "at most", 1.1, TIMES, _growth_of_memory),
    Target("Rate with caps and ramps", "over", 0.95, SHARE, _ratio("budgets", "capped", "plain")),
    Target("Rate with attached scores", "at least", 0.7, SHARE, _ratio("columns", "attach", "plain")),
    Target("Rate with a kept column", "over", 0.9, SHARE, _ratio("columns", "keep", "plain")),
    *(Target(f"Capped sources, {lane}: {key}", "under", limit, form, _figure("capped-sources", lane, key))
      for lane in ("only-lane", "one-of-many")
      for key, limit, form in (("start_s", 15, SECONDS), ("peak_mb", 1000, MEGABYTES))),
    *(Target(f"Sites in a step, from {layout}", "at least", 0.65, SHARE, _of_a_true_shuffle(layout))
      for layout in ("jsonl", "parquet", "zstd")),
)
# fmt: on


def show(results: Results) -> None:
    print()
    for verdict, what, measured in _judged(results):
        print(f"{verdict:8}{what:42}{measured}")


def _judged(results: Results) -> Iterator[tuple[str, str, str]]:
    for what, bound, limit, form, value in TARGETS:
        try:
            measured = value(results)
        except NotMeasuredError as error:
            yield "-", what, str(error)
        else:
            verdict = "met" if BOUNDS[bound](measured, limit) else "MISSED"
            yield verdict, what, f"{form.format(measured)}, for {bound} {form.format(limit)}"
    for group in SAME_ROWS:
        digests = [(" ".join(name), run["digest"]) for name in group for run in results.runs(*name) if "digest" in run]
        if len(digests) > 1:
            verdict = "met" if len({digest for _, digest in digests}) == 1 else "MISSED"
            yield verdict, "The same first rows", ", ".join(dict(digests))
