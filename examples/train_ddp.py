"""Data-parallel training that resumes on any number of ranks. It uses NCCL on GPUs and gloo on CPUs.

torchrun --nproc-per-node 2 examples/train_ddp.py configs/pretrain.yaml --out runs/ddp
"""

import argparse
import os
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_model import GPT2_VOCAB_SIZE, tiny_model
from torch.nn.parallel import DistributedDataParallel

import streamdata as sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/ddp"), help="A folder that all nodes share.")
    parser.add_argument("--batch-size", type=int, default=2, help="Rows in one forward pass of one rank.")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--vocab-size", type=int, default=GPT2_VOCAB_SIZE)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(args, device)  # its model must go first: torch can hang if that outlives a gloo group
    dist.destroy_process_group()


def train(args: argparse.Namespace, device: torch.device) -> None:
    stream = sd.from_config(args.config, args.set)
    loader = stream.loader(args.batch_size, num_workers=1, pin_memory=True, audit=args.out / "audit")
    model = DistributedDataParallel(tiny_model(args.vocab_size).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader.follow(optimizer)  # so that a state fits the weights, whenever it is saved

    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])

    batches = iter(loader)
    while step_batches := list(islice(batches, loader.batches_per_step)):
        total = torch.zeros((), device=device)
        for batch in step_batches:
            with nullcontext() if batch is step_batches[-1] else model.no_sync():
                inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
                loss = model(**inputs).loss / len(step_batches)
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)

        if loader.step % args.save_every == 0:
            state = loader.gather_state()  # every rank takes part
            if dist.get_rank() == 0:
                partial = checkpoint.with_suffix(".partial")
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": state}, partial)
                partial.replace(checkpoint)
        if dist.get_rank() == 0:
            print(f"step {loader.step - 1} loss {total.item() / dist.get_world_size():.6f}", flush=True)


if __name__ == "__main__":
    main()
