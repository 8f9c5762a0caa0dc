"""Pickled values down a socket. Large arrays go as they lie in memory, and arrive without another copy."""

import pickle
import socket
from typing import Any

import numpy as np

_LEAST_APART_BYTES = 1 << 14


def packed(value: object) -> list[memoryview]:
    """The bytes to send, in parts. Packing comes first, so that a value that cannot be pickled sends nothing."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _LEAST_APART_BYTES):
            apart.append(buffer.raw())
        return small

    parts = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=stays_inside)), *apart]
    return [np.array([len(parts), *map(len, parts)], dtype=np.int64).data, *parts]


def receive(link: socket.socket) -> Any:
    """The next value. Raises EOFError if the other end has gone."""
    count = int(_read(link, 8).view(np.int64)[0])
    pickled, *buffers = (_read(link, size) for size in _read(link, 8 * count).view(np.int64).tolist())
    return pickle.loads(pickled.data, buffers=buffers)


def _read(link: socket.socket, size: int) -> np.ndarray:
    data, done = np.empty(size, dtype=np.uint8), 0
    while done < size:
        if not (count := link.recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return data
