"""What the figures are held to. It is printed after a run, and is no part of the docs."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.reporting.results import NotMeasuredError, Results
from benchmarks.reporting.tables import LITDATA, millions

Value = Callable[[Results], float]

# Storage, workers, cores and accelerators must not change a row.
SAME_ROWS = (
    ("jsonl", "s3", "s3-delayed", "two-workers", "no-workers", "one-core", "dataloader"),
    ("smollm2", "smollm2-plain"),
)
TIMES, SHARE, SECONDS, MEGABYTES = "{:.2f} times", "{:.0%}", "{:.2f} s", "{:.0f} MB"
BOUNDS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    what: str
    bound: str
    limit: float
    form: str
    value: Value


def _against(ours: str, *others: str) -> Value:
    return lambda results: results.rate(ours) / results.rate(*others)


def _sum(name: str, *keys: str) -> Value:
    return lambda results: sum(results.get(name, key) for key in keys)


def _ratio(name: str, above: str, below: str) -> Value:
    return lambda results: results.get(name, above) / results.get(name, below)


def _kept(name: str) -> Value:
    return lambda results: results.kept_share(name)


# fmt: off
TARGETS = (
    Target("Documents against the floor", "at least", 0.6, SHARE, _against("jsonl", "jsonl-floor")),
    Target("Short records against their floor", "at least", 0.45, SHARE, _against("short", "short-floor")),
    Target("Against the best live peer with gigatoken", "at least", 6, TIMES,
           _against("jsonl", "jsonl-datasets", "jsonl-interleaved", "jsonl-zephon")),
    Target("Against the best of them that interleaves", "at least", 6, TIMES,
           _against("jsonl", "jsonl-interleaved", "jsonl-zephon")),
    Target("Token shards against LitData", "over", 1, TIMES, _against("tokens", *LITDATA)),
    Target("Rate with a source of 89 short records", "over", 0.8, SHARE, _kept("tiny-source")),
    Target("Memory with ever new words", "under", 1000, MEGABYTES, _sum("new-words", "peak_mb")),
    Target("The same against the run's first half", "at most", 1.1, TIMES,
           _ratio("new-words", "peak_mb", "first_half_mb")),
    Target("A rehearsal against the loader", "at least", 1, TIMES, _against("rehearse", "jsonl")),
    Target("A seek in a billion tokens", "under", 2, SECONDS, _sum("rehearse", "seek_s")),
    Target("Their bookmarks", "under", 20, MEGABYTES, _sum("rehearse", "bookmarks_mb")),
    Target("Epochs against steps", "at least", 0.9, SHARE, _kept("epochs")),
    Target("The pause between epochs", "under", 1, SECONDS, _sum("epochs", "longest_wait_s")),
    Target("Counting 50,000 chats for three epochs", "under", 30, SECONDS, _sum("count-chats", "total_s")),
    Target("Continuing against a resume at 10%", "at most", 2, TIMES, _ratio("resume", "continue_10_s", "resume_10_s")),
    Target("Continuing against a resume at 90%", "at most", 2, TIMES, _ratio("resume", "continue_90_s", "resume_90_s")),
    Target("The state of 8 lanes and 3 sources", "under", 64, "{:.0f} KB", _sum("resume", "state_kb")),
    Target("The 100th continuation against the first", "at most", 3, TIMES, _ratio("chain", "last_s", "first_s")),
    *(Target(f"Sites in a step, from {kind}", "at least", 0.65, SHARE, _ratio("mixing", f"{kind}_sites", "true_sites"))
      for kind in ("jsonl", "parquet", "zst")),
    Target("Bytes read by 8 relayed ranks", "at most", 1.2, TIMES, _ratio("relay", "ranks_mb", "one_process_mb")),
    Target("A hosted lane's first batch, with set-up", "under", 10, SECONDS,
           _sum("hosted-lane", "setup_s", "first_batch_s")),
    Target("Its memory", "under", 600, MEGABYTES, _sum("hosted-lane", "peak_mb")),
    Target("Memory of 50 sources on 8 lanes", "under", 1500, MEGABYTES, _sum("wide-mix", "peak_mb")),
    Target("S3 against the disk", "at least", 0.8, SHARE, _against("s3", "jsonl")),
    Target("Requests for each GB read in order", "at most", 250, "{:.0f}", _sum("requests", "in_order_per_gb")),
    Target("Rate with source_ids", "over", 0.9, SHARE, _kept("source-ids")),
    Target("decontaminate against datatrove", "at least", 10, TIMES, _ratio("decontaminate", "rate", "datatrove_rate")),
    Target("Its memory", "under", 500, MEGABYTES, _sum("decontaminate", "peak_mb")),
    Target("First batch of 100,000 files", "under", 5, SECONDS, _sum("many-files", "after_listing_s")),
    Target("Planning 10 M insertions", "under", 10, SECONDS, _sum("plan", "total_s")),
    Target("Its memory", "under", 1000, MEGABYTES, _sum("plan", "peak_mb")),
)
# fmt: on


def show(results: Results) -> None:
    print()
    for verdict, what, measured in _judged(results):
        print(f"{verdict:8}{what:48}{measured}")


def _judged(results: Results) -> Iterator[tuple[str, str, str]]:
    for what, bound, limit, form, value in TARGETS:
        try:
            found = value(results)
        except NotMeasuredError as error:
            yield "-", what, str(error)
        else:
            verdict = "met" if BOUNDS[bound](found, limit) else "MISSED"
            yield verdict, what, f"{form.format(found)}, for {bound} {form.format(limit)}"
    for names in SAME_ROWS:
        digests = {name: digest for name in names if (digest := results.cases.get(name, {}).get("digest"))}
        if len(digests) > 1:
            yield "met" if len(set(digests.values())) == 1 else "MISSED", "The same first rows", ", ".join(digests)


def show_change(other: Results, published: Results) -> None:
    print(f"\nM tokens/s of that package, and of this one in {published.path}:")
    for name, before in other.cases.items():
        if "rate" in before and "rate" in (after := published.cases.get(name, {})):
            rows = "" if before.get("digest") == after.get("digest") else ", and OTHER ROWS"
            change = after["rate"] / before["rate"] - 1
            print(f"{name:24}{millions(before['rate'])} and {millions(after['rate'])}: {change:+.0%}{rows}")
