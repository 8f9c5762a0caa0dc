"""`streamdata.trm`."""

import json
import os
from itertools import islice
from pathlib import Path
from time import perf_counter

from benchmarks.bench import Bench
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus, records
from benchmarks.measuring.isolation import with_memory
from benchmarks.settings import Figures

OPENED, ENCODED = 1_000_000, 20_000
VOCABULARY, TRAINING_LINES = 4000, 5000


def _train(out: Path, corpus: Corpus) -> None:
    from streamdata.trm import TRMTokenizer

    lines = [" ".join(text.split()) for text in derived.snippets(corpus, 150)]
    (out / "text.txt").write_text("\n".join(lines[:: max(1, len(lines) // TRAINING_LINES)]))
    TRMTokenizer.train(input_files=[str(out / "text.txt")], output_path=str(out / "trm"), vocab_size=VOCABULARY)


def _inputs(bench: Bench, count: int) -> tuple[Path, Path]:
    model = bench.made("trm-tokenizer", _train, bench.corpus) / "trm.model"
    return model, bench.made(f"tool-calls-{count}", derived.tool_calls, bench.corpus, count) / "conversations.jsonl"


def opening(bench: Bench) -> Figures:
    model, file = _inputs(bench, bench.scaled(OPENED))

    def run() -> Figures:
        from streamdata.trm import TRMTokenizer, TRMToolCallingDataset

        began = perf_counter()
        dataset = TRMToolCallingDataset(file, TRMTokenizer(model))
        dataset[len(dataset) - 1]
        return {"conversations": len(dataset), "total_s": perf_counter() - began}

    return bench.repeat(run, with_memory)


def encoding(bench: Bench) -> Figures:
    """SentencePiece gets every turn's text in one call, with objects already written as JSON."""
    model, file = _inputs(bench, bench.scaled(ENCODED))

    def run() -> Figures:
        from sentencepiece import SentencePieceProcessor

        from streamdata.trm import TRMTokenizer

        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        histories = [record["history"] for record in islice(records(file), ENCODED)]
        contents = (turn["content"] for history in histories for turn in history)
        texts = [text if isinstance(text, str) else json.dumps(text, ensure_ascii=False) for text in contents]
        reference, tokenizer = SentencePieceProcessor(model_file=str(model)), TRMTokenizer(model)

        began = perf_counter()
        reference.encode(texts, num_threads=1)
        between = perf_counter()
        for history in histories:
            tokenizer.encode_conversation(history)
        ended = perf_counter()
        return {"conversations": len(histories), "sentencepiece_s": between - began, "encode_s": ended - between}

    return bench.repeat(run)
