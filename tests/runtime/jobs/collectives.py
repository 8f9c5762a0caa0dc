"""Run under torchrun by test_torchrun.py. Each rank writes what it saw to OUT/rank-N.json."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.utils.data import DataLoader

import streamdata as sd

config, out, task = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo")
rank, stream, seen = dist.get_rank(), sd.from_config(config), {}


def rows(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


if task == "save":
    loader = stream.loader(2)
    list(islice(loader, 9))
    dcp.save({"loader": loader}, checkpoint_id=out / "dcp")

    five_rows = sd.source(Path(config).with_name("five.jsonl")).tokenize("bytes").pack(4)
    seen["steps"] = len([dist.all_reduce(torch.ones(1)) for _ in five_rows.loader(2)])

    seen["unsharded"] = rows(DataLoader(stream.shard(0, 1), batch_size=2))
    try:
        rows(DataLoader(stream, batch_size=2))
    except sd.ConfigError as error:
        seen["not sharded"] = str(error)

    groups = [dist.new_group([member]) for member in range(2)]  # as under tensor parallelism of 2
    peers = stream.loader(12, group=groups[rank])
    seen["peers"], seen["peer lanes"] = rows(peers), len(peers.gather_state()["lanes"])

    accelerator = Accelerator(cpu=True)
    for dispatch in (True, False):
        accelerator.dataloader_config.dispatch_batches = dispatch
        seen[f"accelerate {dispatch}"] = rows(accelerator.prepare(DataLoader(stream, batch_size=6)))
    isolated = sd.source(Path(config).with_name("five.jsonl")).tokenize("bytes").pack(5, isolate=True)
    seen["use_cache"] = [bool(batch["use_cache"]) for batch in accelerator.prepare(DataLoader(isolated, batch_size=2))]
    accelerator.dataloader_config.dispatch_batches = True
    try:
        rows(accelerator.prepare(DataLoader(isolated, batch_size=2)))
    except sd.ConfigError as error:
        seen["dispatched"] = str(error)
    accelerator.dataloader_config.dispatch_batches = False
    seen["prepared loader"] = rows(islice(accelerator.prepare(stream.loader(6)), 3))
    accelerator.save_state(out / "accelerate")
    for workers in (0, 1):
        try:
            rows(accelerator.prepare(DataLoader(stream.shard(), batch_size=6, num_workers=workers)))
        except sd.ConfigError as error:
            seen[f"twice {workers}"] = str(error)
else:
    loader = stream.loader(2)
    dcp.load({"loader": loader}, checkpoint_id=out / "dcp")
    seen["resumed"] = rows(loader)
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(stream.loader(2))
    accelerator.load_state(out / "accelerate")
    seen["resumed by accelerate"] = rows(loader)

(out / f"rank-{rank}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
