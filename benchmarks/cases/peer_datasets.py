"""Hugging Face `datasets`, streaming. Every form reads its corpus once, to the end."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import default_data_collator

from benchmarks.bench import Bench
from benchmarks.inputs import derived
from benchmarks.inputs.corpus import Corpus, keeps
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, CORES, GPT2, LENGTH, SHUFFLE_BUFFER, SMOLLM2, Figures

SMALL_BUFFER = 1000
MAP_BATCH = 256


def _stream(corpus: Corpus, source: str) -> Any:
    files = [str(file) for file in corpus.files(source)]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)


def _mix(corpus: Corpus, streams: list[Any]) -> Any:
    """In proportion to size, and no record twice."""
    sizes = np.array([sum(file.stat().st_size for file in corpus.files(name)) for name in corpus.sources])
    shares = (sizes / sizes.sum()).tolist()
    return datasets.interleave_datasets(streams, shares, seed=42, stopping_strategy="all_exhausted_without_replacement")


def usual(bench: Bench) -> Figures:
    """As in the language-modelling examples of transformers."""
    gpt2, corpus = bench.tokenizer(GPT2), bench.thinned(16)

    def build() -> Iterable[Any]:
        tokenizer = gpt2.load()

        def tokenize(batch: Any) -> Any:
            return tokenizer([text + tokenizer.eos_token for text in batch["text"]])

        def group(batch: Any) -> Any:
            joined = {name: list(chain(*batch[name])) for name in ("input_ids", "attention_mask")}
            starts = range(0, len(joined["input_ids"]) - LENGTH + 1, LENGTH)
            grouped = {name: [values[start : start + LENGTH] for start in starts] for name, values in joined.items()}
            return grouped | {"labels": grouped["input_ids"].copy()}

        streams = [
            _stream(corpus, name).select_columns("text").filter(partial(keeps, name), input_columns="text")
            for name in corpus.sources
        ]
        mix = _mix(corpus, streams).shuffle(seed=42, buffer_size=SHUFFLE_BUFFER)
        packed = mix.map(tokenize, batched=True, remove_columns="text").map(group, batched=True)
        return DataLoader(packed, BATCH_SIZE, num_workers=CORES, collate_fn=default_data_collator)

    return isolated(lambda: timed(build))


def _kept(source: str, texts: list[str]) -> list[bool]:
    return [keeps(source, text) for text in texts]


def _texts(corpus: Corpus) -> list[Any]:
    return [
        _stream(corpus, name).select_columns("text").filter(partial(_kept, name), input_columns="text", batched=True)
        for name in corpus.sources
    ]


def _tuned(corpus: Corpus, streams: list[Any], column: str, encode: Callable[[list[Any]], Any]) -> Iterator[Any]:
    """A small buffer, the tokenizer's threads in place of workers, and whole batches cut by NumPy inside `map`."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    rest = np.empty(0, np.int64)

    def pack(batch: Any) -> Any:
        nonlocal rest
        ids = np.concatenate([rest, encode(batch[column])], dtype=np.int64)
        whole = len(ids) - len(ids) % (BATCH_SIZE * LENGTH)
        rest = ids[whole:]
        return {"input_ids": list(ids[:whole].reshape(-1, BATCH_SIZE, LENGTH))}

    mix = _mix(corpus, streams).shuffle(seed=42, buffer_size=SMALL_BUFFER)
    packed = mix.map(pack, batched=True, batch_size=MAP_BATCH, remove_columns=column)
    return (dict.fromkeys(("input_ids", "labels"), torch.as_tensor(batch["input_ids"])) for batch in packed)


def tuned(bench: Bench) -> Figures:
    gpt2, corpus = bench.tokenizer(GPT2), bench.thinned(6)

    def build() -> Iterator[Any]:
        backend, eos = gpt2.load().backend_tokenizer, [gpt2.eos]

        def encode(texts: list[str]) -> Any:
            return np.fromiter(chain.from_iterable(one.ids + eos for one in backend.encode_batch_fast(texts)), np.int64)

        return _tuned(corpus, _texts(corpus), "text", encode)

    return isolated(lambda: timed(build))


def with_gigatoken(bench: Bench) -> Figures:
    gpt2 = bench.tokenizer(GPT2)

    def build() -> Iterator[Any]:
        import gigatoken

        tokenizer, eos = gigatoken.Tokenizer(gpt2.folder / "tokenizer.json"), gpt2.eos

        def encode(texts: list[str]) -> Any:
            layout = tokenizer.encode_batch(texts, parallel=True).layout
            return np.insert(np.asarray(layout.content.data), np.asarray(layout.offsets.data)[1:], eos)

        return _tuned(bench.corpus, _texts(bench.corpus), "text", encode)

    return isolated(lambda: timed(build))


def chat(bench: Bench) -> Figures:
    """It masks nothing, since this template does not mark its answers, and so does less than we do."""
    smol = bench.tokenizer(SMOLLM2)
    corpus = Corpus(bench.made("chat-one-in-8", derived.conversations, bench.thinned(8)))

    def build() -> Iterator[Any]:
        tokenizer = smol.load()

        def encode(conversations: list[Any]) -> Any:
            return np.fromiter(chain(*tokenizer.apply_chat_template(conversations, return_dict=False)), np.int64)

        return _tuned(corpus, [_stream(corpus, name) for name in corpus.sources], "messages", encode)

    return isolated(lambda: timed(build))
