"""What a large job asks of S3 and of its ranks."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import streamdata as sd
from benchmarks.bench import Bench
from benchmarks.cases.pipeline import batches, source, weighted, write_config
from benchmarks.cases.workloads import Workload
from benchmarks.inputs import proxy, s3
from benchmarks.measuring.isolation import isolated, with_memory
from benchmarks.measuring.timing import timed
from benchmarks.settings import DATA, HERE, LENGTH, BenchmarkError, Figures

RANKS, RELAYED_LANES, RELAYED_BATCH, RELAYED_BYTES = 8, 2, 256, 300_000_000
REQUESTED_BYTES = 500_000_000
HOSTED_SOURCES, HOSTED_LANES, HOSTED_BATCH = 100, 64, 2048
WIDE_SOURCES, WIDE_S = 50, 30  # long enough for every shuffle window to have been filled again


def _traffic(work: Workload, read: Callable[[Workload], Figures | None]) -> tuple[int, int]:
    """The requests and the bytes of a run, as a proxy counts them. The runs take bytes as tokens, to be quick."""
    with proxy.in_front_of(work.port) as counting:
        isolated(lambda: read(replace(work, port=counting.port)))
    return counting.requests.value, counting.sent_bytes.value


def relay(work: Workload, bench: Bench) -> Figures:
    steps = bench.scaled(RELAYED_BYTES // (RELAYED_BATCH * LENGTH))

    def config(work: Workload) -> Path:
        training = {"num_steps": steps, "global_batch_size": RELAYED_BATCH, "lanes": RELAYED_LANES}
        return write_config(Path(folder), work, "bytes", **training)

    def ranks(work: Workload) -> None:
        launch = [f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1", f"--master-port={s3.free_port()}"]
        program = [HERE / "programs/relayed.py", config(work), str(RELAYED_BATCH // RANKS)]
        command = [sys.executable, "-m", "torch.distributed.run", *launch, *program]
        if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
            of_ranks = [line for line in ended.stderr.splitlines() if line.startswith("[rank")]
            raise BenchmarkError(f"torchrun failed: {of_ranks[-1] if of_ranks else ended.stderr[-1000:]}")

    with TemporaryDirectory(dir=DATA) as folder:
        _, together = _traffic(work, ranks)
        _, alone = _traffic(work, lambda work: timed(lambda: sd.from_config(config(work)).loader(RELAYED_BATCH)))
    return {"ranks_mb": together / 1e6, "one_process_mb": alone / 1e6}


def requests(work: Workload, bench: Bench) -> Figures:
    def per_gb(shuffled: bool) -> float:
        def build(work: Workload) -> sd.Loader:
            mix = sd.interleave({name: source(work, name) for name in work.corpus.sources})
            records = mix.shuffle() if shuffled else mix
            return batches(records.tokenize("bytes"), bench.steps(REQUESTED_BYTES))

        count, size = _traffic(work, lambda work: timed(lambda: build(work)))
        return count / (size / 1e9)

    return {"in_order_per_gb": per_gb(shuffled=False), "shuffled_per_gb": per_gb(shuffled=True)}


def _wide_mix(work: Workload, sources: int) -> sd.Stream:
    """Weighted and shuffled. The sources have the same few folders, which each reads for itself in its own order."""
    folders = zip(range(sources), cycle(work.corpus.sources))
    inputs = {f"{name}-{number}": source(work, name) for number, name in folders}
    return weighted(work, inputs, {name: 1 + number % 5 for number, name in enumerate(inputs)})


def hosted_lane(work: Workload, _: Bench) -> Figures:
    """A rank of 64 runs one lane, as does the one of 2,048 that hosts it for the relay."""

    def build() -> sd.Loader:
        rows = _wide_mix(work, HOSTED_SOURCES).pack(LENGTH)
        run = rows.steps(100_000, global_batch_size=HOSTED_BATCH, lanes=HOSTED_LANES)
        return run.shard(HOSTED_LANES // 2, HOSTED_LANES).loader(HOSTED_BATCH // HOSTED_LANES)

    return with_memory(lambda: timed(build, seconds=0))


def wide_mix(work: Workload, bench: Bench) -> Figures:
    return with_memory(lambda: timed(lambda: batches(_wide_mix(work, WIDE_SOURCES), workers=0), WIDE_S * bench.scale))
