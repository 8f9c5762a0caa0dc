"""The parts of the README and of docs/performance.md that hold figures, as Markdown."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from benchmarks.reporting.results import NotMeasuredError, Results

LITDATA = "tokens-litdata", "tokens-litdata-workers"
WORKLOADS = {
    "jsonl": "JSONL",
    "parquet": "Parquet",
    "s3": "JSONL from S3",
    "llama3": "JSONL, Llama 3's tokenizer",
    "short": "Records of 150 characters",
    "chat": "Chats, SmolLM2's tokenizer",
    "tokens": "Token shards",
}
# For each contender and workload, the cases of which the best counts.
CONTENDERS = {
    "streamdata": {name: [name] for name in WORKLOADS},
    "`datasets`": {name: [f"{name}-datasets"] for name in WORKLOADS if name != "tokens"},
    "Zephon": {name: [f"{name}-zephon"] for name in WORKLOADS if name not in {"chat", "tokens"}},
    "LitData": {"tokens": LITDATA},
    "The floor": {name: [f"{name}-floor"] for name in ("jsonl", "llama3", "short")},
}
SETTINGS = {
    "two-workers": "Two workers",
    "no-workers": "No workers",
    "one-core": "No workers, on one core",
    "dataloader": "A plain `DataLoader`",
    "zstd": "JSONL compressed with zstd",
    "insertions": "2% of the tokens replaced by insertions",
    "smollm2": "SmolLM2's tokenizer, which runs on fastokens",
    "smollm2-plain": "The same with `accelerate=False`",
}
SLOWER_DATASETS = {
    "jsonl-interleaved": "Mixing with `interleave_datasets`",
    "jsonl-tokenizers": "With `tokenizers` in place of gigatoken",
}
HEADLINE = (
    ("Raw JSONL", "streamdata", ["jsonl"]),
    ("Raw JSONL", "`datasets`, tuned, with the same fast tokenizer", ["jsonl-datasets"]),
    ("Raw JSONL", "The same, mixing with `interleave_datasets`", ["jsonl-interleaved"]),
    ("Raw JSONL", "Zephon, tuned, with the same fast tokenizer", ["jsonl-zephon"]),
    ("Raw JSONL", "`datasets`, tuned, with its usual tokenizer", ["jsonl-tokenizers"]),
    ("Token shards", "streamdata", ["tokens"]),
    ("Token shards", "LitData", LITDATA),
)
# What was measured, the case, and how its figures are written.
# fmt: off
COSTS = {
    "starting": (
        ("Set-up, and then the first batch, from local JSONL", "jsonl", "{setup_s:.1f} s and {first_batch_s:.1f} s"),
        ("The same from S3", "s3", "{setup_s:.1f} s and {first_batch_s:.1f} s"),
        ("Listing 100,000 local files, and then the first batch, with set-up", "many-files",
         "{listing_s:.1f} s and {after_listing_s:.1f} s"),
        ("Planning 10 million insertions", "plan", "{total_s:.1f} s and {peak_mb:.0f} MB"),
        ("From a state to the first batch, with set-up, at 10% and at 90% of a run", "resume",
         "{resume_10_s:.1f} s and {resume_90_s:.1f} s"),
        ("The same by `continue_from`, with another seed and row length", "resume",
         "{continue_10_s:.1f} s and {continue_90_s:.1f} s"),
        ("The size of that state, for 8 lanes and 3 sources", "resume", "{state_kb:.0f} KB"),
        ("From a state to the first batch when a run is continued for the 1st and the 100th time in a pass", "chain",
         "{first_s:.1f} s and {last_s:.1f} s"),
        ("The state of the first of those runs, and the largest", "chain", "{first_kb:.0f} KB and {largest_kb:.0f} KB"),
    ),
    "mixing": (
        ("A true shuffle", "mixing", "{true_sites:.0f} sites"),
        *(
            (title, "mixing", "{X_sites:.0f} sites, {X_peak_mb:.0f} MB, {X_first_batch_s:.1f} s".replace("X", layout))
            for layout, title in {"jsonl": "JSONL", "parquet": "Parquet", "zst": "JSONL compressed with zstd"}.items()
        ),
    ),
    "counting": (
        ("`streamdata rehearse` of a run of a billion tokens", "rehearse", "{millions:.1f} M tokens/s"),
        ("The size of its bookmarks", "rehearse", "{bookmarks_mb:.1f} MB"),
        ("A seek in that run, and the first batch, after set-up", "rehearse", "{seek_s:.1f} s"),
        ("`epochs` with bookmarks, against `steps`", "epochs", "{kept:.0%} of the rate"),
        ("The longest wait for a batch, the change of epoch included", "epochs", "{longest_wait_s:.1f} s"),
        ("Counting 50,000 chats for three epochs, with set-up", "count-chats", "{total_s:.0f} s"),
    ),
    "cluster": (
        ("Read by 8 ranks on 2 lanes with `relay=True`, and by one process", "relay",
         "{ranks_mb:.0f} MB and {one_process_mb:.0f} MB"),
        ("JSONL from S3, with 50 ms added to each request", "s3-delayed", "{millions:.1f} M tokens/s"),
        ("S3 requests for each GB, read in order and shuffled", "requests",
         "{in_order_per_gb:.0f} and {shuffled_per_gb:.0f}"),
        ("One of 64 lanes of a 100-source mix on S3: set-up, first batch and memory", "hosted-lane",
         "{setup_s:.1f} s, {first_batch_s:.1f} s and {peak_mb:.0f} MB"),
        (
            "50 weighted, shuffled sources on 8 lanes in one process: first batch and memory",
            "wide-mix",
            "{first_batch_s:.1f} s and {peak_mb:.0f} MB",
        ),
    ),
    "options": (
        ("`source_ids=True`", "source-ids", "{kept:.0%} of the rate"),
        ("A source of 89 short records that gives 1% of the tokens", "tiny-source", "{kept:.0%} of the rate"),
    ),
    "contamination": (
        ("`decontaminate`", "decontaminate", "{millions:.1f} MB/s, in {peak_mb:.0f} MB"),
        ("Its set-up, which indexes the items", "decontaminate", "{setup_s:.1f} s"),
        ("datatrove's n-gram filter, with its index built beforehand", "decontaminate",
         "{datatrove_millions:.2f} MB/s, in {datatrove_peak_mb:.0f} MB"),
    ),
    "memory": (
        ("Peak memory in the first tenth of the run", "new-words", "{first_tenth_mb:.0f} MB"),
        ("In its first half", "new-words", "{first_half_mb:.0f} MB"),
        ("In all of it", "new-words", "{peak_mb:.0f} MB"),
        ("Its rate", "new-words", "{millions:.1f} M tokens/s"),
    ),
}
# fmt: on
MISSING = "not measured"


def millions(rate: float) -> str:
    return f"{rate / 1e6:.{1 if rate >= 1e6 else 2}f}"


def _or_missing(text: Callable[[], str]) -> str:
    try:
        return text()
    except NotMeasuredError:
        return MISSING


def _rate(results: Results, names: Sequence[str]) -> str:
    return _or_missing(lambda: millions(results.rate(*names))) if names else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cost(results: Results, name: str, form: str) -> str:
    results.get(name, "case_s")
    figures = dict(results.cases[name])
    if "error" in figures:
        return MISSING
    figures |= {key.replace("rate", "millions"): value / 1e6 for key, value in figures.items() if key.endswith("rate")}
    if "plain_rate" in figures:
        figures["kept"] = results.kept_share(name)
    return form.format_map(figures)


def _machine(results: Results) -> str:
    if not results.cases:
        return f"The figures are {MISSING} yet."
    machine, corpus = results.machine, results.corpus
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"The machine has {machine['cores']} cores ({machine['cpu']}), {machine['memory_gb']} GB and Linux. "
        f"The corpus is {corpus['mb']} MB of JSONL in {corpus['files']} files.\nThe versions are {versions}."
    )


def _profile(results: Results) -> str:
    shares = results.cases.get("profile", {}).get("shares")
    rows = [[part, f"{share:.0%}"] for part, share in shares.items() if share >= 0.005] if shares else [[MISSING, ""]]
    return _table(["Part", "Share of the time"], rows)


def blocks(results: Results) -> dict[str, str]:
    """By the name in their markers."""
    contest = [
        [title, *(_rate(results, cases.get(name, ())) for cases in CONTENDERS.values())]
        for name, title in WORKLOADS.items()
    ]
    costs = {
        block: [[what, _or_missing(partial(_cost, results, name, form))] for what, name, form in rows]
        for block, rows in COSTS.items()
    }
    return {
        "headline": _table(["From", "Loader", "M tokens/s"], [[*row[:2], _rate(results, row[2])] for row in HEADLINE]),
        "machine": _machine(results),
        "throughput": _table(["Data", *CONTENDERS], contest),
        "datasets": _rates("`datasets` on JSONL", results, SLOWER_DATASETS),
        "settings": _rates("Setting", results, SETTINGS),
        "profile": _profile(results),
        **{block: _table(["What", "Measured"], rows) for block, rows in costs.items()},
    }


def _rates(heading: str, results: Results, titles: dict[str, str]) -> str:
    return _table([heading, "M tokens/s"], [[title, _rate(results, [name])] for name, title in titles.items()])
