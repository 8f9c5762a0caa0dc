"""Hugging Face `datasets`, streaming, in the fastest form that we found.

Each worker loads half of all the files as one data set, and takes its records in large batches. A list comprehension
filters them, and NumPy cuts whole batches of rows. A record's source is not known, so there is no filter for Korean.
"""

import logging
import os
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.cases.workloads import Workload
from benchmarks.settings import BATCH_SIZE, CORES, LENGTH, MIN_CHARS, PEER_BUFFER

Encode = Callable[[list[Any]], np.ndarray]

RECORDS_AT_ONCE, SHORT_RECORDS_AT_ONCE = 1024, 16_384


class _Packed(IterableDataset[torch.Tensor]):
    def __init__(self, work: Workload, column: str, encode: Encode, at_once: int) -> None:
        self._parts = [_part(work, worker, column) for worker in range(CORES)]
        self._column, self._encode, self._at_once = column, encode, at_once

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


def _part(work: Workload, worker: int, column: str) -> Any:
    records = datasets.load_dataset(
        "json" if work.layout == "jsonl" else work.layout,
        data_files=work.files()[worker::CORES],
        split="train",
        streaming=True,
        storage_options={"s3": work.storage_options} if work.port else None,
        **({"columns": [column]} if work.layout == "parquet" else {}),
    )
    return records.select_columns(column).shuffle(seed=42, buffer_size=PEER_BUFFER)


def _batches(packed: _Packed) -> Iterator[Any]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    logging.getLogger("asyncio").disabled = True  # s3fs complains in each worker about the parent's connections
    for batch in chain.from_iterable(DataLoader(packed, batch_size=None, num_workers=CORES, in_order=False)):
        yield {"input_ids": batch, "labels": batch}


def documents(work: Workload, at_once: int = RECORDS_AT_ONCE) -> Iterator[Any]:
    tokenizer, eos = work.tokenizer.gigatoken(), work.tokenizer.eos

    def encode(texts: list[str]) -> np.ndarray:
        layout = tokenizer.encode_batch([text for text in texts if len(text) >= MIN_CHARS], parallel=False).layout
        return np.insert(np.asarray(layout.content.data), np.asarray(layout.offsets.data)[1:], eos)

    return _batches(_Packed(work, "text", encode, at_once))


def chats(work: Workload) -> Iterator[Any]:
    """With fastokens, as gigatoken refuses this tokenizer. It labels no answers, and so does less than we do."""
    import fastokens

    reference = work.tokenizer.load()
    fast = fastokens.Tokenizer.from_json_str(reference.backend_tokenizer.to_str())

    def encode(conversations: list[Any]) -> np.ndarray:
        texts = reference.apply_chat_template(conversations, tokenize=False)
        return np.frombuffer(fast.encode_batch_flat(texts)[0], "i4")

    return _batches(_Packed(work, "messages", encode, RECORDS_AT_ONCE))
