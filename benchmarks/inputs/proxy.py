"""A loopback proxy that delays each request. Run as: proxy.py LISTENING_DESCRIPTOR SERVER_PORT DELAY_MS."""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress

PIPE_BYTES = 1 << 20


def serve(client: socket.socket, port: int, delay_s: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=pass_replies, args=(server, client), daemon=True)
        replies.start()
        with suppress(OSError):
            while data := client.recv(1 << 16):
                if data.startswith((b"GET ", b"HEAD ")):  # clients send a request only after the last one's reply
                    time.sleep(delay_s)
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        replies.join()


def pass_replies(server: socket.socket, client: socket.socket) -> None:
    """By splice: copying the bytes through Python would take CPU from the loader."""
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while waiting := os.splice(server.fileno(), inlet, PIPE_BYTES):
            while waiting:
                waiting -= os.splice(outlet, client.fileno(), waiting)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


def main() -> None:
    descriptor, port, delay_ms = map(int, sys.argv[1:])
    listener = socket.socket(fileno=descriptor)
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0], port, delay_ms / 1000), daemon=True).start()


if __name__ == "__main__":
    main()
