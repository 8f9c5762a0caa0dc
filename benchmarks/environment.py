"""The parent process: pinned to two cores, with every import done and nothing else."""

import importlib
import importlib.metadata
import os
import pkgutil
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.settings import CORES, DATA, HERE, BenchmarkError, Figures

# The only S3 here is our own server, so nothing may look for real credentials. Nothing reports usage either.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "bench-access-key",
    "AWS_SECRET_ACCESS_KEY": "bench-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_CACHE": str(DATA / "cache/datasets"),
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LITDATA_CACHE_DIR": str(DATA / "cache/litdata"),
    "DATA_OPTIMIZER_CACHE_FOLDER": str(DATA / "cache/litdata-chunks"),
    "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(DATA / "cache/litdata-inputs"),
}
IMPORTS = (
    "torch", "transformers.models.auto.tokenization_auto", "transformers.models.gpt2.tokenization_gpt2", "awkward",
    "gigatoken", "fastokens", "sentencepiece", "pyarrow.parquet", "pyarrow.compute", "datasets", "s3fs", "litdata",
)  # fmt: skip
PACKAGES = ("torch", "tokenizers", "gigatoken", "fastokens", "sentencepiece", "datasets", "litdata")


def prepare() -> None:
    if sys.platform != "linux":
        raise BenchmarkError("The benchmarks need Linux, for fork, CPU affinity and PSS. Use a container.")
    if len(cores := sorted(os.sched_getaffinity(0))) < CORES:
        raise BenchmarkError(f"The benchmarks need {CORES} cores.")
    os.sched_setaffinity(0, cores[:CORES])
    os.environ.update(VARIABLES)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    import streamdata

    ours = [module.name for module in pkgutil.walk_packages(streamdata.__path__, "streamdata.", lambda _: None)]
    for name in (*IMPORTS, *(name for name in ours if name.split(".")[1] not in {"cli", "integrations", "__main__"})):
        with suppress(ImportError):  # the case that needs it will say so
            importlib.import_module(name)


def machine() -> Figures:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    versions = {"Python": platform.python_version(), "streamdata": sys.modules["streamdata"].__version__}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()),
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "versions": versions,
    }


def commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
