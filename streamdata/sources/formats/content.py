"""A file's bytes from start to end, in blocks."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from streamdata.sources.files import HEAD_BYTES

T = TypeVar("T")
Opener = Callable[..., Any]  # gives a file object that can seek, from the ranges that `Seekable` takes


class Content:
    """Blocks of bytes with their first few at hand, and their total size: exact, or estimated from a prefix."""

    def __init__(self, blocks: Iterable[bytes], total: int) -> None:
        rest = iter(blocks)
        first = take(rest, HEAD_BYTES)
        self.head = first[:HEAD_BYTES]
        self.blocks: Iterator[bytes] = chain(releasing([first]) if first else [], rest)
        self.total = max(1, total if len(first) >= HEAD_BYTES else len(first))


def take(blocks: Iterator[bytes], size: int) -> bytes:
    taken: list[bytes] = []
    while size > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        size -= len(block)
    return b"".join(taken)


def releasing(held: list[T]) -> Iterator[T]:
    """Keeps no block that it has given."""
    while held:
        yield held.pop(0)


class Forward(io.RawIOBase):
    """Blocks as a file object that can only be read onwards."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._position = blocks, io.BytesIO(), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def at_end(self) -> bool:
        if self._block.read(1):
            self._block.seek(-1, io.SEEK_CUR)
            return False
        self._block = io.BytesIO(following := take(self._blocks, 1))
        return not following

    def skip_zeros(self) -> None:
        while not self.at_end():
            rest = self._block.read()
            self._block = io.BytesIO(filled := rest.lstrip(b"\0"))
            self._position += len(rest) - len(filled)
            if filled:
                return

    def read(self, size: int | None = -1) -> bytes:
        parts, left = [], sys.maxsize if size is None or size < 0 else size
        while left and not self.at_end():
            parts.append(self._block.read(left))
            left -= len(parts[-1])
            self._position += len(parts[-1])
        return b"".join(parts)
