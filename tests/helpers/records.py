"""Records that can be told apart in any rows, and a tally of which of them some batches hold."""

import gzip
import json
import random
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq


def write_source(folder, sizes, seed=0, *, sort=False, longest=40, kind="jsonl"):
    """A file for each size. Every text is `<id>` and then filler; returns the ids in file order."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, ids = random.Random(seed), []
    lengths = [rng.choice([0, 1, 3, longest]) for _ in range(sum(sizes))]
    lengths = iter(sorted(lengths) if sort else lengths)
    for number, size in enumerate(sizes):
        names = [f"{folder.name}{len(ids) + i}" for i in range(size)]
        records = [{"id": name, "text": f"<{name}>" + "." * next(lengths)} for name in names]
        ids += names
        path, data = folder / f"part-{number:02}.{kind}", "".join(json.dumps(one) + "\n" for one in records).encode()
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
        else:
            path.write_bytes(gzip.compress(data) if kind.endswith(".gz") else data)
    return ids


def ids_in(batches):
    """Of records, or of rows that hold whole documents under the bytes tokenizer, in order."""
    found = []
    for batch in batches:
        if "id" in batch:
            found += batch["id"]
            continue
        for row in batch["input_ids"].tolist():
            found += re.findall(r"<(\w+)>", bytes(token % 256 for token in row).decode())
    return found


def lines_begun(loader, batches):
    """(source, file name, line) of each piece in so many of the loader's batches, and how many tokens each had."""
    tokens = Counter()
    for _ in zip(range(batches), loader, strict=False):
        for piece in loader.documents():
            tokens[piece["source"], piece["file"].rpartition("/")[2], piece["line"]] += piece["stop"] - piece["start"]
    return tokens
