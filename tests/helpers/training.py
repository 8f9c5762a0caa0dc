"""A small run in a bucket, and reading what a training job received."""

import json
import re

from tests.helpers.data import write_jsonl, write_shards

RUN = """\
sources:
  web: {{path: "{url}/web", storage_options: {{endpoint_url: "{endpoint}"}}}}
  terms: {{path: "{url}/terms", storage_options: {{endpoint_url: "{endpoint}"}}, transforms: [multiply: 5]}}
transforms: [shuffle: 100, tokenize: bytes, pack: 32]
training: {{num_steps: {steps}, global_batch_size: 12}}
experiments:
  experiments: [{{type: add-texts-from-file, file: probes.jsonl, repetitions: 10}}]
"""


def run_in_bucket(folder, s3, steps):
    write_shards(folder / "data" / "web", 300, files=4)
    write_shards(folder / "data" / "terms", 9, tag="term")
    write_jsonl(folder / "probes.jsonl", [{"text": "probe"}])
    path = folder / "run.yaml"
    path.write_text(RUN.format(url=s3.upload(folder / "data"), endpoint=s3.endpoint, steps=steps))
    return path


def audited_rows(folder):
    """The hash of each row that a job handed out. A row that was redone must have been the same each time."""
    hashes = {}
    for path in folder.iterdir():
        for batch in map(json.loads, path.read_text().split("\n")[1:-1]):
            for row, digest in zip(batch["rows"], batch["hashes"], strict=True):
                assert hashes.setdefault(row, digest) == digest
    return hashes


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss ([\d.]+)", output)}
