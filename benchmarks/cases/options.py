"""What an option costs or gains: the same run with it and without."""

from functools import partial
from pathlib import Path
from typing import Any

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, filtered, records
from benchmarks.inputs import derived, tokenizer_files
from benchmarks.measuring.timing import ours
from benchmarks.settings import SHORT_RUN_S, Contenders

BUDGET_TOKENS = 200_000_000
SMALL_SHARE, SMALL_CAP = 0.5, 1.5  # without the cap, the small input would make about two passes

_running = partial(ours, running=True)


def columns(bench: Bench) -> Contenders:
    work, scores = workloads.long(bench), bench.repeated(derived.scores).root / "jsonl"

    def attached() -> sd.Loader:
        """The filter drops nothing. It is there so that the scores must be read."""
        inputs = {name: filtered(work, name, attach={"quality": scores / name}) for name in work.corpus.sources}
        kept = {name: scored.filter(field="quality.attributes.score.0.2", ge=0) for name, scored in inputs.items()}
        return batches(sd.interleave(kept).shuffle().tokenize(work.tokenizer.folder))

    seconds = SHORT_RUN_S * bench.scale
    return {
        "plain": _running(lambda: batches(documents(work)), seconds),
        "keep": _running(lambda: batches(documents(work, keep=["id"])), seconds),
        "attach": _running(attached, seconds),
    }


def budgets(bench: Bench) -> Contenders:
    """The inputs are copies of one text, so that other shares do not make the tokens cheaper or dearer.

    A cap is spread over the length of the run, so these runs go to their end.
    """
    work, steps = workloads.long(bench), bench.steps(BUDGET_TOKENS)
    root = Path(work.folder("*"))
    patterns = {"small": "00-*.jsonl", "early": "0[1-4]-*.jsonl", "late": "0[5-8]-*.jsonl"}
    rest = 1 - SMALL_SHARE
    fixed = {"small": SMALL_SHARE, "early": rest / 2, "late": rest / 2}
    moving = fixed | {"early": {0: 0.9 * rest, steps: 0.1 * rest}, "late": {0: 0.1 * rest, steps: 0.9 * rest}}

    def build(**options: Any) -> sd.Loader:
        inputs = {name: sd.source(root / pattern) for name, pattern in patterns.items()}
        return batches(sd.interleave(inputs, by="tokens", **options).shuffle().tokenize(work.tokenizer.folder), steps)

    return {
        "plain": _running(lambda: build(weights=fixed)),
        "capped": _running(lambda: build(weights=moving, ramp=True, max_passes={"small": SMALL_CAP * bench.scale})),
    }


def sentencepiece(bench: Bench) -> Contenders:
    work = workloads.long(bench)
    model = bench.made("sentencepiece", tokenizer_files.train_sentencepiece, bench.corpus) / "bpe.model"
    seconds = SHORT_RUN_S * bench.scale
    return {
        "accelerated": _running(lambda: batches(records(work).tokenize(model)), seconds),
        "plain": _running(lambda: batches(records(work).tokenize(model, accelerate=False)), seconds),
    }
