"""Where the time goes, by py-spy's samples of the threads that are running, in the training process and its worker."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cases.pipeline import write_config
from benchmarks.cases.workloads import Workload
from benchmarks.measuring.isolation import isolated
from benchmarks.settings import BATCH_SIZE, DATA, HERE, BenchmarkError, Figures

SAMPLES_PER_S = 200
# A sample belongs to the innermost frame that is in one of these places; for a frame, the first that matches counts.
PARTS = {
    "/gigatoken/": "gigatoken",
    "/streamdata/tokenization/": "Checking the accelerator's input and output, and adding separators",
    "/streamdata/sources/": "Reading files and parsing JSON",
    "/streamdata/transforms/": "Filtering, mixing, shuffling and packing",
    "/streamdata/core/": "Slicing and joining records, and keeping their places",
    "/streamdata/runtime/": "Sending rows to the training process",
}
TRAINING, OTHER = "The training process: receiving rows and making tensors", "Everything else"


def sampled(work: Workload, seconds: float) -> Figures:
    """With one worker, so that no process waits for a core."""

    def run() -> list[str]:
        samples = Path(folder, "samples.txt")
        options = ["--subprocesses", "--nonblocking", "--full-filenames", "--format=raw", f"--rate={SAMPLES_PER_S}"]
        program = [sys.executable, HERE / "programs/profiled.py", write_config(Path(folder), work), str(BATCH_SIZE)]
        command = [Path(sys.executable).with_name("py-spy"), "record", *options, f"--output={samples}", "--", *program]
        ended = subprocess.run([*command, str(seconds)], capture_output=True, text=True)
        if "finished" not in ended.stdout:  # py-spy's status does not tell how the program ended
            raise BenchmarkError(f"the profiled run failed: {ended.stderr.strip()[-300:]}")
        return samples.read_text().splitlines()

    counts: Counter[str] = Counter()
    with TemporaryDirectory(dir=DATA) as folder:
        for line in isolated(run):
            stack, _, count = line.rpartition(" ")
            if part := _part(stack.split(";")):
                counts[part] += int(count)
    return {"samples": counts.total(), "shares": {part: count / counts.total() for part, count in counts.most_common()}}


def _part(frames: list[str]) -> str | None:
    if sum(frame.startswith("process ") for frame in frames) == 1:
        in_loop = any(frame.startswith(("train ", "_bootstrap ")) for frame in frames)  # or on one of its threads
        return TRAINING if in_loop else None
    return next((part for frame in reversed(frames) for place, part in PARTS.items() if place in frame), OTHER)
