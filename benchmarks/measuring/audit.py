"""A digest of our rows, and proof that no document came twice."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from benchmarks.settings import LANES, BenchmarkError, Figures

# Shorter spans between separators may repeat by right: a system prompt, an insertion.
LEAST_DOCUMENT_TOKENS = 100


def audit(batches: Iterable[Any], separator: int) -> Figures:
    digest, documents, rows = xxhash.xxh3_64(), array("Q"), 0
    unfinished = [b""] * LANES
    for batch in batches:
        for name in sorted(batch):
            digest.update(batch[name].contiguous().numpy())
        for row in batch["input_ids"].numpy():
            lane, start = rows % LANES, 0
            for stop in np.flatnonzero(row == separator).tolist():
                document = unfinished[lane] + row[start:stop].tobytes()
                if len(document) >= LEAST_DOCUMENT_TOKENS * row.itemsize:
                    documents.append(xxhash.xxh3_64_intdigest(document))
                unfinished[lane], start = b"", stop + 1
            unfinished[lane] += row[start:].tobytes()
            rows += 1
    if repeated := len(documents) - len(np.unique(documents)):
        raise BenchmarkError(f"{repeated} documents came twice: the corpus has copies, or a lane began a second pass")
    return {"digest": digest.hexdigest(), "rows": rows, "documents": len(documents)}
