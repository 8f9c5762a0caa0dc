"""The targets, and how each is worked out from the figures."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.settings import BenchmarkError, Figures

PEERS = ("datasets-tuned", "zephon-threads", "zephon-inline")
# Storage, workers, cores and accelerators must not change a row.
SAME_ROWS = (
    ("jsonl", "jsonl-threads", "dataloader", "one-core", "memory-corpus", "s3-jsonl", "s3-0ms", "s3-50ms"),
    ("zstd", "s3-zstd"),
    ("parquet", "s3-parquet"),
    ("tokens", "tokens-threads"),
    ("smollm2-fast", "smollm2-plain"),
)
TIMES, SHARE, SECONDS, MEGABYTES = "{:.3g}x", "{:.1%}", "{:.2f} s", "{:.0f} MB"
BOUNDS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


class Lookup:
    def __init__(self, cases: dict[str, Figures]) -> None:
        self._cases = cases

    def __call__(self, name: str, key: str) -> float:
        if key not in self._cases.get(name, {}):
            raise BenchmarkError(f"{name} {'failed' if name in self._cases else 'was not run'}")
        return float(self._cases[name][key])

    def rate(self, *names: str, key: str = "rate") -> float:
        """The best of these. A missing one makes the target unmeasured, never easier."""
        return max(self(name, key) for name in names)


class Target(NamedTuple):
    what: str
    bound: str
    limit: float
    form: str
    value: Callable[[Lookup], float]
    aside: tuple[str, Callable[[Lookup], float]] | None = None


def _ratio(ours: str, *others: str, key: str = "rate") -> Callable[[Lookup], float]:
    return lambda get: get.rate(ours) / get.rate(*others, key=key)


def _against_peers(what: str, limit: float, ours: str, *peers: str) -> Target:
    """Peers read less than we do, so their start-up weighs more. The aside shows the most that this could matter."""
    aside = "without the peer's start-up", _ratio(ours, *peers, key="rate_after_first")
    return Target(what, "at least", limit, TIMES, _ratio(ours, *peers), aside)


def _resume(layout: str, name: str) -> Iterator[Target]:
    yield Target(
        f"Resume on {layout}, after imports", "under", 2, SECONDS,
        lambda get: max(get(name, "at_10_s"), get(name, "at_90_s")),
    )  # fmt: skip
    yield Target(
        f"Resume on {layout}, at 90% against 10% of the run", "at most", 1.25, TIMES,
        lambda get: get(name, "at_90_s") / get(name, "at_10_s"),
    )  # fmt: skip


# fmt: off
TARGETS = (
    _against_peers("loader() against the faster of tuned datasets and Zephon", 30, "jsonl", *PEERS),
    Target("loader() against the floor", "at least", 0.6, SHARE, _ratio("jsonl", "floor-orjson"),
           ("against gigatoken's own reader", _ratio("jsonl", "floor-native"))),
    Target("loader() against datasets with gigatoken", "at least", 5, TIMES, _ratio("jsonl", "datasets-gigatoken")),
    Target("Two cores against one", "at least", 1.7, TIMES,
           lambda get: get.rate("jsonl", "jsonl-threads") / get.rate("one-core"),
           ("for the floor", _ratio("floor-orjson", "floor-one-core"))),
    _against_peers("A plain DataLoader against the peers", 15, "dataloader", *PEERS),
    Target("SmolLM2, not accelerated, against the reference's batch speed", "at least", 0.9, SHARE,
           _ratio("smollm2-plain", "smollm2-reference")),
    Target("SmolLM2 with fastokens against the reference's batch speed", "at least", 2, TIMES,
           _ratio("smollm2-fast", "smollm2-reference")),
    _against_peers("Chat data against datasets with apply_chat_template", 2, "chat-ours", "chat-datasets"),
    Target("Token shards against LitData, each at its best", "over", 1, TIMES,
           lambda get: get.rate("tokens", "tokens-threads") / get.rate("litdata", "litdata-workers")),
    Target("First batch from local files, after imports, with set-up", "under", 1, SECONDS,
           lambda get: get("jsonl", "setup_s") + get("jsonl", "first_batch_s"),
           ("from starting iteration", lambda get: get("jsonl", "first_batch_s"))),
    Target("Waiting for S3 at 2 M tokens/s, after the first batch", "under", 0.01, "{:.2%}",
           lambda get: get("s3-waiting", "waiting_share"),
           ("with the first", lambda get: get("s3-waiting", "waiting_share_with_first"))),
    Target("Peak memory above the imports, the largest of three corpora", "under", 1000, MEGABYTES,
           lambda get: max(get(name, "peak_mb") for name in ("memory-corpus", "memory-1x", "memory-10x"))),
    Target("Peak memory at ten times the data, with ever new words", "at most", 1.1, TIMES,
           lambda get: get("memory-10x", "peak_mb") / get("memory-1x", "peak_mb"),
           ("against a third of that run", lambda get: get("memory-10x", "peak_mb") / get("memory-3x", "peak_mb"))),
    *_resume("JSONL", "resume-jsonl"),
    *_resume("Parquet", "resume-parquet"),
    Target("Bytes read by 8 ranks against one process, 64 files", "at most", 1.2, TIMES,
           lambda get: get("ranks", "all_ranks_mb") / get("ranks", "one_process_mb")),
    Target("State of 8 lanes and 3 sources", "under", 64, "{:.1f} KB",
           lambda get: max(get("resume-jsonl", "state_kb"), get("resume-parquet", "state_kb"))),
    Target("Throughput with 50 ms added to each S3 request", "at least", 0.7, SHARE, _ratio("s3-50ms", "s3-0ms"),
           ("after the first batch",
            lambda get: get("s3-50ms", "rate_after_first") / get("s3-0ms", "rate_after_first"))),
    Target("First batch of 100,000 files, after their listing", "under", 5, SECONDS,
           lambda get: get("many-files", "after_listing_s")),
    Target("Planning 10 M insertions, time", "under", 10, SECONDS, lambda get: get("plan", "total_s")),
    Target("Planning 10 M insertions, memory", "under", 1000, MEGABYTES, lambda get: get("plan", "peak_mb")),
    Target("Throughput with 2% of the tokens rewritten", "over", 0.9, SHARE, _ratio("inject", "jsonl")),
    Target("Opening 1 M tool-calling conversations", "under", 200, MEGABYTES, lambda get: get("trm-open", "peak_mb")),
    Target("Encoding them in batches against SentencePiece's batch speed", "at least", 0.7, SHARE,
           lambda get: get("trm-encode", "sentencepiece_s") / get("trm-encode", "batched_s"),
           ("one by one", lambda get: get("trm-encode", "sentencepiece_s") / get("trm-encode", "one_by_one_s"))),
)
# fmt: on


def judged(cases: dict[str, Figures]) -> Iterator[list[str]]:
    """Rows of what, target, measured and met."""
    get = Lookup(cases)
    for target in TARGETS:
        wanted = f"{target.bound} {target.form.format(target.limit)}"
        try:
            value = target.value(get)
        except BenchmarkError as error:
            yield [target.what, wanted, str(error), "-"]
            continue
        met = BOUNDS[target.bound](value, target.limit)
        yield [target.what, wanted, target.form.format(value) + _aside(target, get), "yes" if met else "NO"]
    yield _same_rows(cases)


def _aside(target: Target, get: Lookup) -> str:
    try:
        return f" ({target.form.format(target.aside[1](get))} {target.aside[0]})" if target.aside else ""
    except BenchmarkError:
        return ""


def _same_rows(cases: dict[str, Figures]) -> list[str]:
    digests = {name: figures["digest"] for name, figures in cases.items() if "digest" in figures}
    faults = [f"{name} changed" for name, digest in digests.items() if digest != cases[name]["first_digest"]]
    for names in SAME_ROWS:
        if len({digests[name] for name in names if name in digests}) > 1:
            faults.append(f"{', '.join(name for name in names if name in digests)} differ")
    row = ["Rows across reruns, workers, storage and accelerators", "the same"]
    if not digests:
        return [*row, "no case of ours was run", "-"]
    return [*row, "; ".join(faults) or f"the same in {len(digests)} cases", "NO" if faults else "yes"]
