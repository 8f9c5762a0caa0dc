"""What stores said while a source was listed, in a form that another rank can use in place of asking."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from streamdata.sources.stores.base import Entry, Store, digest

T = TypeVar("T")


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


class Answered(Store):
    """A store for listing with, which is asked only what `answers` does not hold."""

    def __init__(self, store: Store, answers: Answers) -> None:
        super().__init__(store.options)
        self._store, self._answers = store, answers

    def stat(self, path: str) -> Entry | None:
        def ask() -> tuple[int, str] | None:
            return (entry.size, entry.version) if (entry := self._store.stat(path)) else None

        found = self._answers.to((path,), ask, tuple[int, str] | None)
        return found and Entry(path, *found)

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        folder = prefix[: prefix.rfind("/")]

        def ask() -> list[tuple[str, int, str]]:
            return [
                (path.removeprefix(folder), size, version) for path, size, version in self._store.walk(prefix, depth)
            ]

        found = self._answers.to((prefix, depth), ask, list[tuple[str, int, str]])
        return (Entry(folder + name, size, version) for name, size, version in found)

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        return self._store.fetch(file, start, stop)

    def show(self, path: str) -> str:
        return self._store.show(path)

    def name(self, path: str) -> str:
        return self._store.name(path)
