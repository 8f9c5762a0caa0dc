"""The parts of the README and of docs/performance.md that hold figures, as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks import settings
from benchmarks.reporting.results import NotMeasuredError, Results
from benchmarks.settings import RUN_S, SHORT_RUN_S, TURNS

MISSING = "not measured"
CONTENDERS = {"streamdata": "streamdata", "datasets": "`datasets`", "litdata": "LitData", "floor": "The floor"}
# For each case, its title and its peers.
CONTESTS = {
    "long": ("Long records", ("datasets", "floor")),
    "nested": ("Long records with nested metadata", ("datasets", "floor")),
    "short": (f"Records of {settings.SHORT_RECORD_CHARS} characters", ("datasets", "floor")),
    "parquet": ("Long records in Parquet", ("datasets",)),
    "s3": ("Long records from S3", ("datasets",)),
    "chats": ("Chats", ("datasets",)),
    "tokens": ("Token shards", ("litdata",)),
}
HEADLINE = "long", "nested", "short", "chats", "tokens"
LAYOUTS = {"jsonl": "JSONL", "parquet": "Parquet", "zstd": "JSONL compressed with zstd"}
SECONDS, MEGABYTES = "{:.1f} s", "{:,.0f} MB"


def millions(rate: float) -> str:
    return f"{rate / 1e6:.{1 if rate >= 1e6 else 2}f}"


def _or_missing(text: Callable[[], str]) -> str:
    try:
        return text()
    except NotMeasuredError:
        return MISSING


def _figure(results: Results, case: str, contender: str, key: str, form: str) -> str:
    return _or_missing(lambda: form.format(results.median(case, contender, key)))


def _rate(results: Results, case: str, contender: str) -> str:
    return _or_missing(lambda: millions(results.median(case, contender)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _contests(results: Results, cases: Iterable[str], contenders: Sequence[str], cell: Callable[..., str]) -> str:
    rows = []
    for case in cases:
        title, peers = CONTESTS[case]
        rows.append(
            [title, *(cell(results, case, name) if name in {"streamdata", *peers} else "" for name in contenders)]
        )
    return _table(["Data", *(CONTENDERS[name] for name in contenders)], rows)


def _headline(results: Results) -> str:
    return (
        f"Millions of tokens a second, shuffled and packed, on {settings.CORES} cores. Each figure is the median of "
        f"{TURNS} runs. `datasets` is tuned, and has\nthe same fast tokenizer.\n\n"
        + _contests(results, HEADLINE, ("streamdata", "datasets", "litdata"), _rate)
    )


def _rate_and_range(results: Results, case: str, contender: str) -> str:
    if not (rates := [run["rate"] for run in results.runs(case, contender)]):
        return MISSING
    return f"{_rate(results, case, contender)} ({millions(min(rates))} to {millions(max(rates))})"


def _options(results: Results) -> str:
    def row(title: str, case: str, contender: str, form: str = "{:.0%}") -> list[str]:
        ratio = _or_missing(lambda: form.format(results.ratio(case, contender, "plain")))
        return [title, *(_rate(results, case, name) for name in (contender, "plain")), ratio]

    rows = [
        row("`keep` of one column", "columns", "keep"),
        row("`attach` of one file of scores, and a filter on them", "columns", "attach"),
        row("`max_passes` and `ramp=True` in a weighted mix", "budgets", "capped"),
        row("The accelerator of a BPE SentencePiece `.model`", "sentencepiece", "accelerated", "{:.1f} times"),
    ]
    return _table(["Option", "With it", "Without it", "Ratio"], rows)


def _starting(results: Results) -> str:
    def seconds(case: str, key: str, contender: str = "streamdata") -> str:
        return _figure(results, case, contender, key, SECONDS)

    def counting() -> str:
        passes = results.ratio("epochs", "many", "one", "total_s")
        return f"{seconds('epochs', 'total_s', 'many')}, the time of {passes:.1f} passes"

    def first_pass() -> str:
        tokens = results.median("epochs", "one", "epoch_tokens")
        return f"{seconds('epochs', 'total_s', 'one')} for {tokens / 1e6:.0f} million tokens"

    resumed = f"{settings.RESUMED_TOKENS // 10**6} million tokens into a run"
    rows = [
        ["Set-up, for long records", seconds("long", "setup_s")],
        ["The first batch after that", seconds("long", "first_batch_s")],
        [f"A resume {resumed}, with set-up and the first batch", seconds("resume", "resume_s")],
        ["The same by `continue_from`, with another seed and row length", seconds("resume", "continue_s")],
        ["The size of that state", _figure(results, "resume", "streamdata", "state_kb", "{:.0f} KB")],
        ["Counting for `epochs(1)`, which is one pass", _or_missing(first_pass)],
        [f"Counting for `epochs({settings.COUNTED_EPOCHS})`", _or_missing(counting)],
    ]
    return _table(["What", "Measured"], rows)


def _shuffling(results: Results) -> str:
    forms = {"sites": "{:.0f}", "start_s": SECONDS, "peak_mb": MEGABYTES}
    rows = [
        [title, *(_figure(results, "shuffling", layout, key, form) for key, form in forms.items())]
        for layout, title in LAYOUTS.items()
    ]
    true = ["A true shuffle, worked out", _figure(results, "shuffling", "jsonl", "true_sites", "{:.0f}"), "", ""]
    return (
        f"The corpus has {settings.SITE_FILES} files and sites of {settings.SITE_RECORDS} records. A step has "
        f"{settings.STEP_RECORDS} records, from {settings.LANES} lanes in one process.\n\n"
        + _table(["Files", "Sites in a step", "First batch", "Memory"], [*rows, true])
    )


def _memory(results: Results) -> str:
    lengths = {"headline": RUN_S, "longer": settings.LONGER * RUN_S}
    rows = [
        [f"Long records, for {seconds} seconds", _figure(results, "memory", name, "peak_mb", MEGABYTES)]
        for name, seconds in lengths.items()
    ]
    return _table(["Run", "Peak memory"], rows)


def _large_jobs(results: Results) -> str:
    def capped(title: str, contender: str) -> list[str]:
        forms = {"start_s": SECONDS, "peak_mb": MEGABYTES}
        figures = (_figure(results, "capped-sources", contender, key, form) for key, form in forms.items())
        return [f"{settings.CAPPED_SOURCES} capped sources on {title}, up to the first batch", *figures]

    def wide_start() -> str:
        return SECONDS.format(
            sum(results.median("wide-mix", "streamdata", key) for key in ("setup_s", "first_batch_s"))
        )

    wide = f"{settings.WIDE_SOURCES} sources on {settings.LANES} lanes, for {settings.WIDE_RUN_S} seconds"
    rows = [
        capped("a run's only lane", "only-lane"),
        capped(f"one lane of {settings.JOB_LANES}", "one-of-many"),
        [wide, _or_missing(wide_start), _figure(results, "wide-mix", "streamdata", "peak_mb", MEGABYTES)],
    ]
    return _table(["Mix", "First batch, with set-up", "Peak memory"], rows)


def _method(results: Results) -> str:
    machine, corpus = results.machine, results.corpus
    rows = [
        ["Batches", f"{settings.BATCH_SIZE} rows of {settings.LENGTH:,} tokens"],
        ["streamdata", f"{settings.LANES} lanes, {settings.CORES} workers and the default shuffle"],
        ["`datasets`", f"{settings.CORES} workers and a shuffle buffer of {settings.PEER_BUFFER:,} records"],
        ["Runs of a rate", f"{TURNS} of {RUN_S} s; of {SHORT_RUN_S} s for the floor, token shards and options"],
    ]
    if results.cases:
        size = f"{corpus['mb']} MB of JSONL in {corpus['files']} files"
        rows += [
            ["Corpus", f"{settings.COPIES} copies of {size}, with the digest `{corpus['identity']}`"],
            ["Machine", f"{machine['cores']} cores ({machine['cpu']}), {machine['memory_gb']} GB, Linux"],
            ["Versions", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())],
        ]
    return _table(["What", "Setting"], rows)


def blocks(results: Results) -> dict[str, str]:
    """By the name in their markers."""
    return {
        "headline": _headline(results),
        "throughput": _contests(results, CONTESTS, list(CONTENDERS), _rate_and_range),
        "options": _options(results),
        "starting": _starting(results),
        "shuffling": _shuffling(results),
        "memory": _memory(results),
        "large-jobs": _large_jobs(results),
        "method": _method(results),
    }
