"""Small data to test on, and the naive pipeline that the real one is compared with."""

import json
import random
from pathlib import Path

BYTES_EOS = 256
WORDS = "the river carried a lantern past eleven quiet mills while 강물 등불 naïve cafés counted 42 stars"


def sentences(count, seed=0, longest=30, tag="doc"):
    """Distinct texts of varied length."""
    rng = random.Random(seed)
    return [f"{tag}{i} " + " ".join(rng.choices(WORDS.split(), k=rng.randint(1, longest))) for i in range(count)]


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def write_shards(folder, count, files=1, seed=0, tag="doc", longest=30):
    """Writes `count` records with `id` and `text` over several files, and returns them in file order."""
    records = [{"id": f"{tag}{i}", "text": text} for i, text in enumerate(sentences(count, seed, longest, tag))]
    for number in range(files):
        part = records[count * number // files : count * (number + 1) // files]
        write_jsonl(Path(folder) / f"part-{number:03}.jsonl", part)
    return records


def byte_ids(text):
    return [*text.encode(), BYTES_EOS]


def naive_rows(documents, length, padding=BYTES_EOS):
    flat = [token for document in documents for token in document]
    flat += [padding] * (-len(flat) % length)
    return [flat[start : start + length] for start in range(0, len(flat), length)]


def rows_of(stream, field="input_ids"):
    return [row[field].tolist() for row in stream]


def batch_rows(batches, field="input_ids"):
    return [row for batch in batches for row in batch[field].tolist()]
