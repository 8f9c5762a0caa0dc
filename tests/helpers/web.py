"""HTTP servers on loopback: the base of the others, and one that serves files by ranges."""

import hashlib
import re
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit


class Reply(NamedTuple):
    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.serve(self)

    do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    def send(self, reply, only=None):
        """With `only`, the reply promises its whole body and delivers that many bytes."""
        self.send_response_only(reply.status)
        headers = {name.lower(): value for name, value in reply.headers.items()}
        for name, value in ({"content-length": len(reply.body)} | headers).items():
            if value is None:
                self.close_connection |= name == "content-length"
            else:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[:only])

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def serve(self, request):
        request.send(self.answer(request))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up when they have read enough
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def etag_of(data):
    return f'"{hashlib.sha1(data).hexdigest()}"'


def ranged(data, request, headers):
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if asked is None:
        return Reply(200, headers, data)
    start, stop = int(asked[1]), min(len(data), int(asked[2] or len(data)) + 1)
    if start >= len(data):
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"}, b"no such range")
    return Reply(206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop])


class FileServer(Server):
    """Serves a folder as it is at each request. `headers` are added to each reply; None removes one."""

    def __init__(self, folder, ranges=True, headers=None):
        self.folder, self.ranges, self.headers = Path(folder), ranges, headers or {}
        super().__init__()

    def urls(self, through=None):
        names = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        return [f"{(through or self).url}/{quote(name)}" for name in names]

    def answer(self, request):
        path = self.folder / unquote(urlsplit(request.path).path).lstrip("/")
        if not path.is_file():
            return Reply(404)
        data = path.read_bytes()
        headers = {"ETag": etag_of(data)} | self.headers
        return ranged(data, request, headers) if self.ranges else Reply(200, headers, data)


@contextmanager
def unused_url():
    """An address that refuses connections, held so that no other server can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
