"""S3 on loopback: MinIO, with its objects in a folder that is kept between runs."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests

from benchmarks.inputs.corpus import Corpus
from benchmarks.settings import BenchmarkError

BUCKET = "corpus"
START_S = 30


def endpoint(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def server(folder: Path) -> Iterator[int]:
    if not shutil.which("minio"):
        raise BenchmarkError("minio is not on PATH. conda-forge has it as minio-server.")
    port = free_port()
    addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    variables = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    command = ["minio", "server", "--quiet", *addresses, str(folder)]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _wait_for(port)
            yield port
        finally:
            process.terminate()


def _wait_for(port: int) -> None:
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline:
        try:
            return requests.get(f"{endpoint(port)}/minio/health/cluster", timeout=START_S).raise_for_status()
        except requests.RequestException:
            time.sleep(0.1)
    raise BenchmarkError(f"MinIO did not start within {START_S} s")


def fill(out: Path, corpus: Corpus) -> None:
    """The JSONL files."""
    import botocore.session

    with server(out) as port:
        client = botocore.session.get_session().create_client("s3", endpoint_url=endpoint(port))
        client.create_bucket(Bucket=BUCKET)
        for file in corpus.files():
            client.put_object(Bucket=BUCKET, Key=file.relative_to(corpus.root).as_posix(), Body=file.read_bytes())
