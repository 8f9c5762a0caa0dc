"""A rank that reads a run to its end. Under torchrun: relayed.py CONFIG BATCH_SIZE."""

import sys

import torch.distributed as dist

import streamdata as sd

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for _ in sd.from_config(sys.argv[1]).loader(int(sys.argv[2]), relay=True):
        dist.barrier()  # ranks keep in step, as they do in training
    dist.destroy_process_group()
