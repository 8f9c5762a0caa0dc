"""The parts of the README and of docs/performance.md that hold figures, as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks import settings
from benchmarks.reporting.results import NotMeasuredError, Results
from benchmarks.settings import FLOOR_RUN_S, RUN_S, TURNS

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
LAYOUTS = {"jsonl": "JSONL", "parquet": "Parquet", "zstd": "JSONL in zstd"}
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


def _ratio(results: Results, case: str, contender: str, other: str, form: str) -> str:
    return _or_missing(lambda: form.format(results.ratio(case, contender, other)))


def _headline(results: Results) -> str:
    rows = []
    for case in HEADLINE:
        title, peers = CONTESTS[case]
        rates = (_rate(results, case, name) if name in peers else "" for name in ("datasets", "litdata"))
        rows.append([title, _rate(results, case, "streamdata"), *rates])
    return (
        f"Millions of tokens a second, shuffled and packed, on {settings.CORES} cores. Each figure is the median of "
        f"{TURNS} runs. `datasets` is tuned, and has\na fast tokenizer too.\n\n"
        + _table(["Data", *(CONTENDERS[name] for name in ("streamdata", "datasets", "litdata"))], rows)
    )


def _rate_and_range(results: Results, case: str, contender: str) -> str:
    if not (rates := [run["rate"] for run in results.runs(case, contender)]):
        return MISSING
    return f"{_rate(results, case, contender)} ({millions(min(rates))}-{millions(max(rates))})"


def _throughput(results: Results) -> str:
    rows = []
    for case, (title, (peer, *floor)) in CONTESTS.items():
        rates = (_rate_and_range(results, case, name) for name in ("streamdata", peer))
        share = _ratio(results, case, "streamdata", "floor", "{:.0%}") if floor else ""
        rows.append([title, *rates, _ratio(results, case, "streamdata", peer, "{:.2f}"), share])
    return _table(["Data", "streamdata", "Peer", "Ratio", "Of the floor"], rows)


def _options(results: Results) -> str:
    def row(title: str, case: str, contender: str) -> list[str]:
        rates = (_rate(results, case, name) for name in (contender, "plain"))
        return [title, *rates, _ratio(results, case, contender, "plain", "{:.2f}")]

    rows = [
        row("`keep` of one column", "columns", "keep"),
        row("`attach` of scores, and a filter on them", "columns", "attach"),
        row("`max_passes` and `ramp` in a weighted mix", "budgets", "capped"),
        row("The accelerator of a BPE SentencePiece `.model`, on new text", "sentencepiece", "accelerated"),
    ]
    return _table(["Option", "With", "Without", "Ratio"], rows)


def _starting(results: Results) -> str:
    def start(case: str, contender: str) -> str:
        return SECONDS.format(sum(results.median(case, contender, key) for key in ("setup_s", "first_batch_s")))

    def peak(case: str, contender: str, key: str = "peak_mb") -> str:
        return _figure(results, case, contender, key, MEGABYTES)

    def capped(title: str, contender: str) -> list[str]:
        seconds = _figure(results, "capped-sources", contender, "start_s", SECONDS)
        return [
            f"{settings.CAPPED_SOURCES} capped sources starting on {title}",
            seconds,
            peak("capped-sources", contender),
        ]

    headline_start = _or_missing(lambda: start("long", "streamdata"))
    rows = [
        [f"Long records, for {RUN_S} s", headline_start, peak("memory", "streamdata", "early_peak_mb")],
        [f"The same for {settings.LONGER * RUN_S} s", "", peak("memory", "streamdata")],
        capped("a run's only lane", "only-lane"),
        capped(f"one lane of {settings.JOB_LANES}", "one-of-many"),
    ]
    return _table(["Run", "First batch, with set-up", "Peak memory"], rows)


def _counting(results: Results) -> str:
    def row(contender: str, epochs: int) -> list[str]:
        passes = _or_missing(lambda: f"{results.ratio('epochs', contender, 'one', 'read_mb'):.1f}")
        return [f"`epochs({epochs})`", _figure(results, "epochs", contender, "total_s", SECONDS), passes]

    return _table(["Run", "Counting", "Passes, by bytes read"], [row("one", 1), row("many", settings.COUNTED_EPOCHS)])


def _shuffling(results: Results) -> str:
    columns = [*((layout, "sites") for layout in LAYOUTS), ("jsonl", "true_sites")]
    sites = [_figure(results, "shuffling", layout, key, "{:.0f}") for layout, key in columns]
    return (
        f"The table counts the sites in a step of {settings.STEP_RECORDS} records, when {settings.SITE_FILES} files "
        f"are sorted into sites of {settings.SITE_RECORDS} records.\n\n"
        + _table([*LAYOUTS.values(), "A true shuffle, worked out"], [sites])
    )


def _method(results: Results) -> str:
    machine, corpus = results.machine, results.corpus
    options = f"{settings.OPTION_TOKENS // 10**6} million tokens"
    rows = [
        ["Batches", f"{settings.BATCH_SIZE} rows of {settings.LENGTH:,} tokens, from {settings.CORES} workers"],
        ["streamdata", f"{settings.LANES} lanes and the default shuffle"],
        ["Runs", f"{TURNS} of {RUN_S} s; of {FLOOR_RUN_S} s for the floor; of {options} for options"],
    ]
    if results.cases:
        rows += [
            ["Corpus", f"{settings.COPIES} copies of {corpus['mb']} MB, with the digest `{corpus['identity']}`"],
            ["Machine", f"{machine['cores']} cores ({machine['cpu']}), {machine['memory_gb']} GB, Linux"],
            ["Versions", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())],
        ]
    return _table(["What", "Setting"], rows)


def blocks(results: Results) -> dict[str, str]:
    """By the name in their markers."""
    return {
        "headline": _headline(results),
        "throughput": _throughput(results),
        "options": _options(results),
        "starting": _starting(results),
        "counting": _counting(results),
        "shuffling": _shuffling(results),
        "method": _method(results),
    }
