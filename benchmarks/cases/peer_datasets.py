"""Hugging Face `datasets`, streaming, in the fastest form that we found.

Each worker has half of the files. Records stay in Arrow until they are tokenized, and NumPy cuts whole batches.
"""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.cases.workloads import Workload
from benchmarks.inputs.corpus import keeps
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, CORES, LENGTH, PEER_BUFFER, Figures

Encode = Callable[[list[Any]], np.ndarray]

RECORDS_AT_ONCE = 1000
SLOW_RECORDS_AT_ONCE = 100  # or much of what a slow tokenizer has done would be undelivered when the clock stops


class _Packed(IterableDataset[torch.Tensor]):
    def __init__(self, parts: list[Any], column: str, encode: Encode, at_once: int) -> None:
        self._parts, self._column, self._encode, self._at_once = parts, column, encode, at_once

    def __iter__(self) -> Iterator[torch.Tensor]:
        part, rest = self._parts[get_worker_info().id], np.empty(0, np.int64)
        for epoch in count():
            part.set_epoch(epoch)
            for records in part.iter(self._at_once):  # unlike a plain loop, this does not shard the part again
                ids = np.concatenate([rest, self._encode(records[self._column])], dtype=np.int64)
                whole = len(ids) - len(ids) % (BATCH_SIZE * LENGTH)
                rest = ids[whole:]
                if whole:  # handing them over one by one would cost a piece of shared memory each
                    yield torch.from_numpy(ids[:whole].reshape(-1, BATCH_SIZE, LENGTH))


def _kept(source: str, table: pa.Table) -> pa.Array:
    return pa.array([keeps(source, text) for text in table["text"].to_pylist()], pa.bool_())


def _part(work: Workload, worker: int, column: str, interleaved: bool) -> Any:
    inputs = []
    for name in work.corpus.sources:
        records = datasets.load_dataset(
            "json" if work.layout == "jsonl" else work.layout,
            data_files=work.files(name)[worker::CORES],
            split="train",
            streaming=True,
            storage_options={"s3": work.storage_options} if work.port else None,
        ).select_columns(column)
        if column == "text":
            records = records.with_format("arrow").filter(partial(_kept, name), batched=True).with_format(None)
        inputs.append(records)
    if not interleaved:  # its shuffle then reads ten files side by side, of whichever sources
        return datasets.concatenate_datasets(inputs).shuffle(seed=42, buffer_size=PEER_BUFFER)
    shares = list(work.corpus.shares().values())
    mix = datasets.interleave_datasets(inputs, shares, seed=42, stopping_strategy="all_exhausted_without_replacement")
    return mix.shuffle(seed=42, buffer_size=PEER_BUFFER, max_buffer_input_shards=1)


def _measured(
    work: Workload,
    seconds: float,
    encoder: Callable[[], Encode],
    column: str = "text",
    interleaved: bool = False,
    at_once: int = RECORDS_AT_ONCE,
) -> Figures:
    def batches(packed: _Packed) -> Iterator[Any]:
        for batch in chain.from_iterable(DataLoader(packed, batch_size=None, num_workers=CORES, in_order=False)):
            yield {"input_ids": batch, "labels": batch}

    def build() -> Iterator[Any]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        logging.getLogger("asyncio").disabled = True  # s3fs complains in each worker about the parent's connections
        parts = [_part(work, worker, column, interleaved) for worker in range(CORES)]
        return batches(_Packed(parts, column, encoder(), at_once))

    return isolated(lambda: timed(build, seconds))


def with_gigatoken(work: Workload, seconds: float, interleaved: bool = False) -> Figures:
    def encoder() -> Encode:
        tokenizer, eos = work.tokenizer.gigatoken(), work.tokenizer.eos

        def encode(texts: list[str]) -> np.ndarray:
            layout = tokenizer.encode_batch(texts, parallel=False).layout
            return np.insert(np.asarray(layout.content.data), np.asarray(layout.offsets.data)[1:], eos)

        return encode

    return _measured(work, seconds, encoder, interleaved=interleaved)


def with_tokenizers(work: Workload, seconds: float) -> Figures:
    def encoder() -> Encode:
        backend, eos = work.tokenizer.load().backend_tokenizer, [work.tokenizer.eos]
        return lambda texts: np.fromiter(chain(*(one.ids + eos for one in backend.encode_batch_fast(texts))), np.int64)

    return _measured(work, seconds, encoder, at_once=SLOW_RECORDS_AT_ONCE)


def chat(work: Workload, seconds: float) -> Figures:
    """With fastokens, as gigatoken refuses this tokenizer. It labels no answers, and so does less than we do."""

    def encoder() -> Encode:
        import fastokens

        reference = work.tokenizer.load()
        fast = fastokens.Tokenizer.from_json_str(reference.backend_tokenizer.to_str())

        def encode(chats: list[Any]) -> np.ndarray:
            return np.frombuffer(fast.encode_batch_flat(reference.apply_chat_template(chats, tokenize=False))[0], "i4")

        return encode

    return _measured(work, seconds, encoder, "messages")
