"""Zephon with gigatoken, in the fastest form that we found: its inline runner in each worker, with large fetches."""

import logging
import os
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.cases.workloads import Workload
from benchmarks.inputs.corpus import keeps
from benchmarks.inputs.tokenizer_files import TokenizerFiles
from benchmarks.measuring.isolation import isolated
from benchmarks.measuring.timing import timed
from benchmarks.settings import BATCH_SIZE, CORES, DATA, LENGTH, PEER_BUFFER, Figures

CHUNK_RECORDS, FETCHED_RECORDS = 16_384, 1024


class _Gigatoken:
    """As Zephon calls a tokenizer. It gives arrays, which are faster than the lists of gigatoken's own adapter."""

    name_or_path = pad_token = eos_token = None

    def __init__(self, files: TokenizerFiles) -> None:
        self._tokenizer, self.eos_token_id = files.gigatoken(), files.eos

    def __call__(self, texts: list[str], **_: Any) -> dict[str, Any]:
        layout = self._tokenizer.encode_batch(texts, parallel=False).layout
        return {"input_ids": np.split(np.asarray(layout.content.data, np.int64), np.asarray(layout.offsets.data)[1:-1])}

    def __deepcopy__(self, _: Any) -> "_Gigatoken":
        return self


def _keep(record: Any) -> Any:
    # A transform is not told a record's source, so Zephon is spared the script filter.
    return record if keeps("", record["text"]) else None


class _Batches(IterableDataset[Any]):
    """The pipeline is built in each worker, as Zephon's S3 client hangs there if it was used before the fork."""

    def __init__(self, work: Workload, scratch: str) -> None:
        self._work, self._scratch, self._tokenizer = work, scratch, _Gigatoken(work.tokenizer)

    def __iter__(self) -> Iterator[Any]:
        import zephon

        logging.getLogger("zephon").setLevel(logging.ERROR)
        work = self._work
        if work.port:
            os.environ["S3_ENDPOINT_URL"] = work.storage_options["endpoint_url"]
        inputs = [zephon.Dataset.from_path(name, work.folder(name)) for name in work.corpus.sources]
        records = sum(map(len, inputs))
        shares = {dataset.name: len(dataset) / records for dataset in inputs}
        chunk = min(CHUNK_RECORDS, records // 2)
        pipeline = (
            zephon.Pipeline(zephon.StaticMixtureWorkSource(inputs, shares, chunk, seed=42, exhausted_policy="repeat"))
            .fetch(parallelism=1, max_batch=FETCHED_RECORDS)
            .map_transform(_keep)
            .shuffle(PEER_BUFFER, seed=42)
            .tokenize(
                self._tokenizer,
                field="text",
                add_attention_mask=False,
                special_tokens="eos",
                return_tensors="np",
                parallelism=1,
            )
            .pack_flat(LENGTH, algorithm="wrap", emit_positions=False)
            .batch(BATCH_SIZE)
            .options(
                runner="inline",
                auto_validation="off",
                canonical_replicas=CORES,  # one for each worker
                aggregate_dir=f"{self._scratch}/states",
                io_options={"cache": {"enabled": bool(work.port), "root": f"{self._scratch}/shards"}},
            )
        )
        return (batch.to_training() for batch in pipeline)


def with_gigatoken(work: Workload, seconds: float) -> Figures:
    def build() -> DataLoader[Any]:
        return DataLoader(_Batches(work, scratch), batch_size=None, num_workers=CORES, in_order=False)

    with TemporaryDirectory(dir=DATA) as scratch:  # it reads remote files by way of the disk
        return isolated(lambda: timed(build, seconds))
