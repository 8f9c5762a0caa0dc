"""S3 on loopback: MinIO where it is on PATH, else moto's server."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.settings import DATA, BenchmarkError

BUCKET = "corpus"


def endpoint(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def server_kind() -> str:
    if shutil.which("minio"):
        return "minio"
    if importlib.util.find_spec("moto"):
        return "moto"
    raise BenchmarkError("no S3 server: put minio on PATH, or install moto[server]")


@contextmanager
def server() -> Iterator[int]:
    port = _free_port()
    with tempfile.TemporaryDirectory(dir=DATA, prefix="s3-") as folder:
        if server_kind() == "minio":
            command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
            command += ["--console-address", f"127.0.0.1:{_free_port()}"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        variables = os.environ | {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        with _running(command, env=variables):
            yield port


@contextmanager
def delayed(port: int, delay_ms: int) -> Iterator[int]:
    """The port of a proxy that holds each request back."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        arguments = map(str, (Path(__file__).with_name("proxy.py"), listener.fileno(), port, delay_ms))
        with _running([sys.executable, "-I", *arguments], pass_fds=[listener.fileno()]):
            yield listener.getsockname()[1]


def upload(port: int, root: Path) -> None:
    import botocore.session

    client = botocore.session.get_session().create_client("s3", endpoint_url=endpoint(port))
    deadline = time.monotonic() + 60
    while True:
        try:
            client.list_buckets()
            break
        except Exception as error:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the S3 server did not start: {error}") from None
            time.sleep(0.2)
    client.create_bucket(Bucket=BUCKET)
    for file in root.glob("*/*/*"):
        client.put_object(Bucket=BUCKET, Key=file.relative_to(root).as_posix(), Body=file.read_bytes())


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _running(command: list[str], **options: Any) -> Iterator[None]:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield
    finally:
        process.kill()
        process.wait()
