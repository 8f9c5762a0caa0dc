"""What stores said while a source was listed, in a form that another rank can use in place of asking."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import xxhash

T = TypeVar("T")


def digest(*parts: object) -> str:
    return xxhash.xxh128_hexdigest(ascii(parts).encode())


class Answers:
    def __init__(self, known: dict[str, bytes] | None = None) -> None:
        self.known = known  # by the question's digest, as a URL may hold a secret; None if nothing is to be kept

    def to(self, question: tuple[object, ...], ask: Callable[[], T], kind: Any) -> T:
        if (known := self.known) is None:
            return ask()
        if (key := digest(*question)) not in known:
            known[key] = msgspec.msgpack.encode(ask())
        answer: T = msgspec.msgpack.decode(known[key], type=kind)
        return answer
