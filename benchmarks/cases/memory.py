"""Memory over a long run whose words are ever new, which is the worst case for an accelerator's word cache."""

from benchmarks.bench import Bench, warmed
from benchmarks.cases.pipeline import batches, documents
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import derived
from benchmarks.measuring.isolation import with_memory_samples
from benchmarks.measuring.timing import timed
from benchmarks.settings import GPT2, Figures

TOKENS = 920_000_000  # twenty times the corpus's, and less than one pass
COPIES = 12  # words with their letters swapped make more tokens
LIMIT_S = 300


def inputs(bench: Bench) -> Workload:
    corpus = bench.derived("new-words", derived.with_new_words, COPIES)
    warmed(corpus.root)
    return Workload(corpus, bench.tokenizer(GPT2))


def new_words(work: Workload, bench: Bench) -> Figures:
    steps = bench.steps(TOKENS)
    figures, samples = with_memory_samples(lambda: timed(lambda: batches(documents(work), steps)), LIMIT_S)
    peaks = {"first_tenth_mb": len(samples) // 10, "first_half_mb": len(samples) // 2, "peak_mb": len(samples)}
    return figures | {name: max(samples[: stop + 1]) for name, stop in peaks.items()}
