"""A loopback proxy in front of the S3 server. It counts requests and bytes, and can delay each request."""

import fcntl
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

PIPE_BYTES = 1 << 20


class Proxy(NamedTuple):
    port: int
    requests: Any  # numbers in shared memory
    sent_bytes: Any


@contextmanager
def in_front_of(port: int, delay_ms: int = 0) -> Iterator[Proxy]:
    forking = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        proxy = Proxy(listener.getsockname()[1], forking.Value("q"), forking.Value("q"))
        process = forking.Process(target=_accept, args=(listener, proxy, port, delay_ms / 1000), daemon=True)
        process.start()
        try:
            yield proxy
        finally:
            process.kill()
            process.join()


def _accept(listener: socket.socket, *arguments: Any) -> None:
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], *arguments), daemon=True).start()


def _add(counter: Any, amount: int) -> None:
    with counter.get_lock():
        counter.value += amount


def _serve(client: socket.socket, proxy: Proxy, port: int, delay_s: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_pass_replies, args=(server, client, proxy), daemon=True)
        replies.start()
        with suppress(OSError):
            while data := client.recv(1 << 16):
                if data.startswith((b"GET ", b"HEAD ")):  # clients send a request only after the last one's reply
                    _add(proxy.requests, 1)
                    time.sleep(delay_s)
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        replies.join()


def _pass_replies(server: socket.socket, client: socket.socket, proxy: Proxy) -> None:
    """By splice: copying the bytes through Python would take CPU from the loader."""
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while waiting := os.splice(server.fileno(), inlet, PIPE_BYTES):
            _add(proxy.sent_bytes, waiting)
            while waiting:
                waiting -= os.splice(outlet, client.fileno(), waiting)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)
