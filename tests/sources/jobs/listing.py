"""Ranks that build sources in many orders. Each prints how many records it found in each."""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

import streamdata as sd
from streamdata.sources import job_listing
from streamdata.support import job_claims

settings = json.loads(sys.argv[1])
folder, rank, found = Path(settings["folder"]), int(os.environ["RANK"]), {}
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
job_claims.PART_BYTES = 40  # as if the listings were large


def count(name, data=None):
    source = sd.source(data or f"{settings['bucket']}/{name}/*.jsonl", storage_options=settings["options"])
    found.setdefault(name, []).append(len(list(source.shard(0, 1))))


def add_file(name):
    import s3fs

    s3fs.S3FileSystem(**settings["options"]).pipe(f"{settings['bucket']}/{name}/{time.time_ns()}.jsonl", b'{"n": 1}\n')


def meet(name, ranks):
    """Without a collective."""
    (folder / f"{name}.{rank}").touch()
    while len(list(folder.glob(f"{name}.*"))) < ranks:
        time.sleep(0.02)


def under_torchrun():
    count("retried")
    meet(f"attempt{attempt}", 3)
    if attempt == 0:
        if rank == 0:
            add_file("retried")
            sys.exit(1)
        time.sleep(600)
    if rank == 2:
        count("alone")
    for name in ("a", "b") if rank else ("b", "a"):
        count(name)
    count("urls", settings["urls"])
    count("hub", settings["hub"])
    try:
        count("absent")
    except sd.StorageError as error:
        found["absent"] = "no file matches" in str(error)
    count("twice")
    meet("listed", 3)
    if rank == 0:
        add_file("twice")
    meet("added", 3)
    count("twice")


def with_a_process_group():
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{settings['port']}", rank=rank, world_size=2)
    count("a")
    if rank == 1:
        count("twice")
        add_file("twice")
    dist.barrier()
    if rank == 0:
        count("twice")
    dist.barrier()
    if rank == 1:  # the server holds this request back, and the rank is gone before it has an answer
        count("abandoned")
    job_listing.FRESH_SECONDS = 0.5
    meet("asked", 2)
    count("abandoned")


{"torchrun": under_torchrun, "group": with_a_process_group}[settings["job"]]()
(folder / f"found{rank}.json").write_text(json.dumps(found))
os._exit(0)
