"""A run for the profiler to watch: profiled.py CONFIG BATCH_SIZE SECONDS."""

import sys
from time import perf_counter

import streamdata as sd


def train(loader: sd.Loader, seconds: float) -> None:
    end = perf_counter() + seconds
    for _ in loader:
        if perf_counter() > end:
            return


if __name__ == "__main__":
    train(sd.from_config(sys.argv[1]).loader(int(sys.argv[2]), num_workers=1), float(sys.argv[3]))
    print("finished")
