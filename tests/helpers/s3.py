"""A real S3 server on loopback: MinIO where it is on PATH, else moto's."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import botocore.session


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3:
    def __init__(self, endpoint, kind):
        self.endpoint, self.kind = endpoint, kind
        self.options = {"endpoint_url": endpoint}
        self.client = botocore.session.get_session().create_client("s3", endpoint_url=endpoint)

    def __reduce__(self):
        return _connected, (self.endpoint, self.kind)

    def bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name

    def upload(self, folder):
        """Copies a folder to a new bucket and returns its URL."""
        bucket = self.bucket()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.client.put_object(Bucket=bucket, Key=path.relative_to(folder).as_posix(), Body=path.read_bytes())
        return f"s3://{bucket}"


@cache
def _connected(endpoint, kind):
    return S3(endpoint, kind)


@contextmanager
def s3_server(folder):
    port = free_port()
    if minio := shutil.which("minio"):
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
        command += ["--console-address", f"127.0.0.1:{free_port()}"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        server = S3(f"http://127.0.0.1:{port}", "minio" if minio else "moto")
        _wait_until_ready(server, process)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_ready(server, process):
    deadline = time.monotonic() + 90
    while True:
        try:
            return server.client.list_buckets()
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
