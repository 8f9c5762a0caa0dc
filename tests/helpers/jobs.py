"""Real child processes: scripts, and jobs under torchrun."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers.s3 import free_port

ROOT = Path(__file__).parents[2]
PATIENCE = 240


def run_script(*arguments):
    with started([sys.executable, *arguments]) as process:
        return finished(process)


def torchrun(ranks, *arguments, nodes=1, node=0, port=None):
    layout = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", "--local-addr=127.0.0.1"]
    return started([sys.executable, "-m", "torch.distributed.run", *layout, *rendezvous, *arguments])


@contextmanager
def started(command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    try:
        yield process
    finally:
        kill(process)
        process.stdout.close()


def finished(process):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0, output
    return output


def read_until(process, text):
    output = ""
    while text not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


def kill(process):
    """The process and all that it started, as a preemption does."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def all_gone(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(running, processes))
