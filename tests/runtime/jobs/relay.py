"""Under torchrun: each rank writes what it saw with `relay=True` to FOLDER/rank-N.json."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

import streamdata as sd

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
noted = []


def rows(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


def packed(name="web"):
    return (
        sd.source(folder / name).filter(lambda record: noted.append(1) or True).shuffle(64).tokenize("bytes").pack(32)
    )


seen = {}
for lanes in (1, 2, 3, 4, 8):
    loader = packed().epochs(1, global_batch_size=8, lanes=lanes).loader(2, relay=True)
    seen[f"lanes {lanes}"] = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        seen[f"lanes {lanes}"] += rows([batch])
    seen[f"stats {lanes}"] = loader.stats()["source"]["tokens"]
    seen[f"job stats {lanes}"] = loader.gather_stats()

halves = {name: sd.source(folder / "web" / f"part-00{n}.jsonl") for n, name in enumerate("ab")}
mix = sd.interleave(halves, weights={"a": 1, "b": {0: 1, 20: 5}}, by="tokens", max_passes={"b": 0.5}, ramp=True)
capped = mix.shuffle().tokenize("bytes").pack(32).steps(num_tokens=10_000, global_batch_size=8, lanes=2)
seen["capped"], seen["capped on one rank"] = rows(capped.loader(2, relay=True)), rows(capped.shard(0, 1).loader(8))

seen["chain"], state = [], None
for lanes, relay in [(8, False), (2, True), (4, False), (3, True)]:
    stream = packed().steps(99, global_batch_size=8, lanes=lanes)
    loader = (stream.continue_from(state) if state else stream).loader(2, relay=relay)
    list(islice(loader, 5))
    state, loader = loader.gather_state(), stream.loader(1, relay=relay, num_workers=int(lanes == 2))
    loader.load_state_dict(state)
    seen["chain"].append(loader.gather_stats()["source"]["tokens"])
    list(islice(loader, 4))
    seen["chain"].append(loader.gather_stats()["source"]["tokens"])
    state = loader.gather_state()
loader = packed().steps(99, global_batch_size=8).loader(2)
list(islice(loader, 1 + (rank == 2)))
try:
    loader.gather_stats()
except sd.StateError as error:
    seen["out of step"] = str(error)
loader.close()

held, validated = sd.source(folder / "web").filter(lambda record: validated.append(1) or True).holdout(0.1), []
loader = held.tokenize("bytes").pack(32).validation().loader(2, relay=True)
seen["validation"], seen["validation reads"] = [rows(loader), rows(loader)], len(validated)

stream, noted[:] = packed().steps(500, global_batch_size=8, lanes=2), []
loader = stream.loader(2, relay=True, audit=folder / "audit", source_ids=True)
seen["before"] = rows(islice(loader, 30))  # every rank leaves its loop
seen["runs a lane"] = bool(noted)
seen["documents"] = loader.documents()
seen["state"], seen["state at 0"] = loader.gather_state(), loader.gather_state(dst=0)
loader = stream.loader(1, relay=True, audit=folder / "audit", num_workers=1)
loader.load_state_dict(seen["state"])
seen["after"] = rows(loader)
loader.seek(400)
seen["sought state"], seen["sought"] = loader.gather_state(), rows(islice(loader, 2))
seen["finite"] = rows(packed().loader(3, relay=True))

pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
seen["group"] = rows(
    islice(packed().steps(99, global_batch_size=8, lanes=1).loader(4, relay=True, group=pairs[rank % 2]), 5)
)

try:
    rows(packed("bad").steps(9999, global_batch_size=8, lanes=2).loader(2, relay=True))
except sd.DataError as error:
    seen["bad"] = str(error)
try:
    rows(packed().with_seed(rank // 3).loader(2, relay=True))
except sd.StateError as error:
    seen["unlike"] = str(error)

usual, os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", ""), "nowhere0"
try:
    rows(packed().loader(2, relay=True))
except sd.ConfigError as error:
    seen["no gloo"] = str(error)
os.environ["GLOO_SOCKET_IFNAME"] = usual

result = folder / f"rank-{rank}.json"
try:
    for number, _ in enumerate(packed().steps(10**9, global_batch_size=8, lanes=2).loader(2, relay=True)):
        if (rank, number) == (1, 20):
            result.write_text(json.dumps(seen))
            os._exit(0)
except RuntimeError as error:
    result.write_text(json.dumps(seen | {"dead": str(error)}))
