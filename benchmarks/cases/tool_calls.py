"""`streamdata.trm`."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.bench import Bench
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus, records
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.settings import Figures

OPENED, ENCODED, AT_ONCE = 1_000_000, 10_000, 256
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

    return with_memory(run)


def encoding(bench: Bench) -> Figures:
    """Lists of ids from conversations in memory. SentencePiece gets only the turns, with objects already as JSON."""
    model, file = _inputs(bench, bench.scaled(ENCODED))

    def run() -> Figures:
        from sentencepiece import SentencePieceProcessor

        from streamdata.trm import TRMTokenizer

        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        histories = [record["history"] for record in records(file)]
        batches = [histories[start : start + AT_ONCE] for start in range(0, len(histories), AT_ONCE)]
        texts = [[_text(turn["content"]) for history in batch for turn in history] for batch in batches]
        reference, tokenizer = SentencePieceProcessor(model_file=str(model)), TRMTokenizer(model)
        return {
            "conversations": len(histories),
            "sentencepiece_s": _seconds(partial(reference.encode, num_threads=1), texts),
            "batched_s": _seconds(tokenizer.encode_conversations, batches),
            "one_by_one_s": _seconds(tokenizer.encode_conversation, histories),
        }

    return isolated(run)


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _seconds(encode: Callable[[Any], Any], inputs: list[Any]) -> float:
    began = perf_counter()
    for one in inputs:
        encode(one)
    return perf_counter() - began
