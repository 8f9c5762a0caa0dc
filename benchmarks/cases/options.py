"""What an option costs or gains: the same tokens with it and without.

These runs go to their end. Stopped by the clock, two of them could differ by a whole refill of the shuffle window.
"""

from pathlib import Path
from typing import Any

import streamdata as sd
from benchmarks.bench import Bench, warmed
from benchmarks.cases import workloads
from benchmarks.cases.pipeline import batches, documents, filtered
from benchmarks.inputs import derived, tokenizer_files
from benchmarks.measuring.timing import ours
from benchmarks.settings import OPTION_TOKENS, SENTENCEPIECE_TOKENS, THINNED_BY, Contenders

SMALL_SHARE, SMALL_CAP = 0.5, 1  # without the cap, the small input would make over one and a half passes


def columns(bench: Bench) -> Contenders:
    work, scores = workloads.long(bench), bench.repeated(derived.scores).root / "jsonl"
    steps = bench.steps(OPTION_TOKENS)

    def attached() -> sd.Loader:
        """The filter drops nothing. It is there so that the scores must be read."""
        inputs = {name: filtered(work, name, attach={"quality": scores / name}) for name in work.corpus.sources}
        kept = {name: scored.filter(field="quality.attributes.score.0.2", ge=0) for name, scored in inputs.items()}
        return batches(sd.interleave(kept).shuffle().tokenize(work.tokenizer.folder), steps)

    return {
        "plain": ours(lambda: batches(documents(work), steps)),
        "keep": ours(lambda: batches(documents(work, keep=["id"]), steps)),
        "attach": ours(attached),
    }


def budgets(bench: Bench) -> Contenders:
    """The inputs are copies of one text, so that other shares do not make the tokens cheaper or dearer."""
    work, steps = workloads.long(bench), bench.steps(OPTION_TOKENS)
    root = Path(work.folder("*"))
    patterns = {"small": "00-*.jsonl", "early": "0[1-4]-*.jsonl", "late": "0[5-8]-*.jsonl"}
    rest = 1 - SMALL_SHARE
    fixed = {"small": SMALL_SHARE, "early": rest / 2, "late": rest / 2}
    moving = fixed | {"early": {0: 0.9 * rest, steps: 0.1 * rest}, "late": {0: 0.1 * rest, steps: 0.9 * rest}}

    def build(**options: Any) -> sd.Loader:
        inputs = {name: sd.source(root / pattern) for name, pattern in patterns.items()}
        return batches(sd.interleave(inputs, by="tokens", **options).shuffle().tokenize(work.tokenizer.folder), steps)

    return {
        "plain": ours(lambda: build(weights=fixed)),
        "capped": ours(lambda: build(weights=moving, ramp=True, max_passes={"small": SMALL_CAP * bench.scale})),
    }


def sentencepiece(bench: Bench) -> Contenders:
    """Less than one pass, so that the text is all new to the accelerator's word cache."""
    model = bench.made("sentencepiece", tokenizer_files.train_sentencepiece, bench.corpus) / "bpe.model"
    every = round(THINNED_BY / bench.scale)
    folder = warmed(bench.made(f"one-in-{every}", derived.thinned, bench.corpus, every)) / "jsonl"

    def build(accelerate: bool) -> sd.Loader:
        stream = sd.source(folder / "*/*.jsonl").tokenize(model, accelerate=accelerate)
        return batches(stream, bench.steps(SENTENCEPIECE_TOKENS))

    return {"accelerated": ours(lambda: build(True)), "plain": ours(lambda: build(False))}
